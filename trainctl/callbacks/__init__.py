"""Observers of a run."""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "EarlyStopping": "early_stopping",
    },
)
