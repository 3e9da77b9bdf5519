"""Methods that change how a model trains."""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "LabelSmoothing": "label_smoothing",
        "MixUp": "mixup",
        "ProgressiveResizing": "progressive_resizing",
    },
)
