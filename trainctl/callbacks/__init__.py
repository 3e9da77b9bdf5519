"""Observers of a run."""

from trainctl.core.lazy import exports

__getattr__, __all__ = exports(
    __name__,
    {
        "CPUMemoryMonitor": "memory",
        "DiskMonitor": "traffic",
        "EarlyStopping": "early_stopping",
        "GPUMemoryMonitor": "memory",
        "GradNormMonitor": "grad_norm",
        "LearningRateMonitor": "learning_rate",
        "ModelSummary": "model_summary",
        "NetworkMonitor": "traffic",
        "Predictions": "predictions",
        "Profiler": "profiler",
        "SpeedMonitor": "speed",
    },
)
