"""Everything that the engine needs to train, as built objects."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainctl.core.data import DataModule
from trainctl.core.hooks import Algorithm, Callback, Logger
from trainctl.core.info import DataInfo
from trainctl.core.parts import warn_of_idle_methods
from trainctl.core.settings import Settings
from trainctl.core.task import Task


@dataclass
class Job:
    """The built task, data and other parts of one config."""

    settings: Settings
    task: Task
    data: DataModule
    """Already set up."""
    optimizers: Callable[[Task], dict[str, Optimizer]] = lambda task: {}
    """Called once the task is on its device. Each group needs a `name`, an `initial_lr` and a `schedule`."""
    algorithms: dict[str, Algorithm] = field(default_factory=dict)
    callbacks: dict[str, Callback] = field(default_factory=dict)
    loggers: dict[str, Logger] = field(default_factory=dict)
    load_weights: Callable[[nn.Module, DataInfo], None] | None = None
    """Loads starting weights, after model surgery. Not called when a checkpoint supplies them."""
    config: dict[str, Any] = field(default_factory=dict)
    """Stored with the run and with every checkpoint."""

    def __post_init__(self) -> None:
        warn_of_idle_methods(Algorithm, self.algorithms)
        warn_of_idle_methods(Callback, self.callbacks)
        warn_of_idle_methods(Logger, self.loggers)
        self.algorithms = in_rank_order(self.algorithms)
        self.callbacks = {f"task.{name}": callback for name, callback in self.task.callbacks().items()} | self.callbacks


def in_rank_order(algorithms: dict[str, Algorithm]) -> dict[str, Algorithm]:
    """Sort algorithms into the order in which they run: by `rank`, then class name, then config name."""
    return dict(sorted(algorithms.items(), key=lambda item: (item[1].rank, type(item[1]).__name__, item[0])))
