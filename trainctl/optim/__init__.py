"""Optimizers and learning-rate schedules."""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "ConstantSchedule": "schedules",
        "CosineSchedule": "schedules",
        "DecoupledAdamW": "decoupled",
        "DecoupledSGDW": "decoupled",
        "ExponentialSchedule": "schedules",
        "LAMB": "lamb",
        "LinearSchedule": "schedules",
        "MultiStepSchedule": "schedules",
        "Muon": "muon",
        "OneCycleSchedule": "one_cycle",
        "ParamGroup": "param_group",
        "PlateauSchedule": "plateau",
        "PolynomialSchedule": "schedules",
        "StepSchedule": "schedules",
        "WarmRestartsSchedule": "schedules",
    },
)
