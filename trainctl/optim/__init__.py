"""Optimizers and learning-rate schedules."""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "ConstantSchedule": "schedules",
        "CosineSchedule": "schedules",
        "DecoupledSGDW": "decoupled",
        "LinearSchedule": "schedules",
    },
)
