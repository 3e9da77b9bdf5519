"""Callbacks, which observe a run without changing its results."""

from trainctl.utils.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "CPUMemoryMonitor": "monitors.memory",
        "DiskMonitor": "monitors.io",
        "EarlyStopping": "early_stopping",
        "GPUMemoryMonitor": "monitors.memory",
        "GradNormMonitor": "monitors.grad_norm",
        "LearningRateMonitor": "monitors.learning_rate",
        "ModelSummary": "monitors.model_summary",
        "NetworkMonitor": "monitors.io",
        "Predictions": "predictions",
        "Profiler": "profiler.callback",
        "SpeedMonitor": "monitors.speed",
    },
)
