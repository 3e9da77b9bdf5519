"""Train PyTorch models from YAML, with runs that resume bit for bit."""

from trainctl.utils.lazy import exports

__version__ = "0.1.0"

__getattr__, __all__ = exports(
    __name__,
    {
        "Algorithm": "core.hooks",
        "Callback": "core.hooks",
        "DataInfo": "core.info",
        "DataModule": "core.data",
        "Duration": "core.duration",
        "ExportSpec": "core.outputs",
        "GenerativeTask": "core.generative",
        "InputError": "utils.errors",
        "InputField": "core.preprocessor",
        "Logger": "core.hooks",
        "Loss": "core.task",
        "Origin": "core.outputs",
        "OutputSpec": "core.outputs",
        "Preprocessor": "core.preprocessor",
        "RunError": "utils.errors",
        "Schedule": "core.hooks",
        "State": "core.state",
        "Task": "core.task",
        "Trainer": "api.trainer",
        "load": "runner.restore",
        "one_row_per_sample": "core.batch",
    },
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
