"""A run in progress, as algorithms and callbacks see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.core.info import DataInfo
from trainctl.core.modes import evaluation_mode
from trainctl.core.ranking import Ranking, Score
from trainctl.core.settings import Settings
from trainctl.core.task import Task
from trainctl.utils.errors import InputError, suggest

if TYPE_CHECKING:
    from PIL.Image import Image

    from trainctl.core.hooks import Logger


class Ranks(Protocol):
    """The processes of a run. Every rank must make the same calls in the same order."""

    rank: int
    size: int
    sharded: bool

    def gather(self, value: Any) -> list[Any]:
        """Each rank's picklable `value`, on every rank."""

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over ranks of a tensor on the device, without waiting for it."""

    def forward(self, compute: Callable[[], Any]) -> Any:
        """Run a pass without gradients, with a sharded model's parameters gathered."""


@dataclass
class State:
    settings: Settings
    task: Task
    info: DataInfo
    clock: Clock
    ranks: Ranks
    device: torch.device
    precision: str
    autocast: Callable[[], Any]
    """Makes the context in which a forward pass runs at the job's precision."""
    example: Batch
    """A few training samples on the device, without augmentation."""
    ranking: Ranking
    example_size: int = 2
    """The number of samples in `example`."""
    stacked_batches: bool = True
    """Whether every entry of a batch has one row for each sample, so that `core.batch.rows` may cut it."""
    folder: Path | None = None
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    """Each parameter group also has a `name`, an `initial_lr` and a `schedule`."""
    cost: Callable[[float], float] = lambda progress: 1.0
    """The relative cost of a step at a share of the run."""
    loggers: list[Logger] = field(default_factory=list)
    """Those that are open: on rank 0, from after `on_fit_start` until after `on_fit_end`."""

    loss: float | None = None
    """The newest training loss that has been read from the device."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest logged value of each."""
    data_seconds: float = 0.0
    """How long this process has waited for training batches."""
    reader: str = "samples"
    """How training batches are read: from tensors in "memory", by "samples", from a "stream" or a "dataloader"."""
    workers: int = 0
    """The processes that read them for this rank."""
    phase: Callable[[str], None] | None = None
    """A profiler sets this, to be told what the engine turns to next."""
    microbatch_size: int | None = None
    skipped_steps: int = 0
    status: str = "running"
    stop_reason: str | None = None
    """Set once all ranks know of a `request_stop`."""
    stop_request: str | None = None
    save_requested: bool = False

    @property
    def model(self) -> nn.Module:
        return self.task.model

    @property
    def best(self) -> Score | None:
        return self.ranking.best

    @property
    def picks_best(self) -> bool:
        """Whether the best score chooses the run's checkpoint. One from a published test split does not."""
        return not (self.info.val_is_test and str(self.ranking.metric).startswith("val"))

    def metric(self, metrics: dict[str, float], name: str, key: str) -> float:
        """`metrics[name]`, or an error that blames the config key `key`."""
        if name not in metrics:
            raise InputError(f"'{key}': this job has no metric '{name}'. {suggest(name, metrics)}")
        return metrics[name]

    def log_images(self, name: str, images: Sequence[Image], captions: Sequence[str] | None = None) -> None:
        """Hand pictures to the loggers that take them. On other ranks than 0 it does nothing."""
        for logger in self.loggers:
            logger.log_images(name, images, captions or [""] * len(images), self.clock.step)

    def log_text(self, name: str, text: str) -> None:
        for logger in self.loggers:
            logger.log_text(name, text, self.clock.step)

    def try_forward(self, batch: Batch) -> Any:
        """The task's outputs in evaluation mode, leaving no trace. With a sharded model every rank must ask."""
        with evaluation_mode(self.task), self.task.averages.discarding(), torch.no_grad(), self.autocast():
            return self.ranks.forward(lambda: self.task(batch))

    def cannot_count(self, duration: Duration) -> str | None:
        """Why this job's clock could not follow `duration`, if it could not."""
        if duration.value and duration.unit == "tok" and not self.task.count_tokens(self.example):
            return "this task counts no tokens. Use ep, ba or sp"
        if duration.value and duration.unit == "ep" and self.clock.epoch_size is None:
            return "the training data has no length. Use ba, sp or dur"
        return None

    def request_stop(self, reason: str) -> bool:
        """Finish after this step; or after the next, once this one is being logged without a score or saved.

        Before `min_duration` the request is declined, and the answer is False.
        """
        least = self.settings.min_duration
        if least is not None and not self.clock.reached(least):
            return False
        self.stop_request = reason
        return True

    def request_save(self) -> None:
        self.save_requested = True
