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
from trainctl.core.modes import isolated_evaluation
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
    """This process's index, from 0."""
    size: int
    """The number of processes."""
    sharded: bool

    def gather(self, value: Any) -> list[Any]:
        """All-gather a picklable `value`: return every rank's, in rank order."""

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-reduce a tensor on the device: return its sum over ranks, of the same shape, without waiting."""

    def sum_over_shards(self, tensor: torch.Tensor) -> torch.Tensor:
        """Like `sum`, but over the ranks that together hold one copy of a sharded model's parameters."""

    def forward(self, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, a forward pass that needs no gradients, with sharded parameters gathered for it."""


@dataclass
class State:
    """What every hook is given: the task, the clock, the latest metrics, and ways to log, save and stop.

    Each rank has its own. Only the engine creates one.
    """

    settings: Settings
    """The top-level config keys, as in `settings.seed`."""
    task: Task
    """The task that is being trained."""
    info: DataInfo
    """What the data module says about the data, such as its classes."""
    clock: Clock
    """The steps, epochs, samples, tokens and seconds completed so far."""
    ranks: Ranks
    """The processes of the run."""
    device: torch.device
    """This rank's device."""
    precision: str
    """One of `fp32`, `amp_bf16` and `amp_fp16`."""
    autocast: Callable[[], Any]
    """Makes the context in which a forward pass runs at the job's precision."""
    example: Batch
    """A few training samples on the device, without augmentation."""
    ranking: Ranking
    """The monitored metric, and its best values so far."""
    example_size: int = 2
    """The number of samples in `example`."""
    stacked_batches: bool = True
    """Whether every entry of a batch has one row for each sample, so that `core.batch.rows` may cut it."""
    folder: Path | None = None
    """The run folder, during `fit`."""
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    """By the name of their parameter set, or `""`. Each group also has a `name`, an `initial_lr` and a `schedule`."""
    cost: Callable[[float], float] = lambda progress: 1.0
    """The relative cost of a step at a given fraction of the run."""
    loggers: list[Logger] = field(default_factory=list)
    """The loggers that are open: on rank 0, from after `on_fit_start` until after `on_fit_end`."""

    loss: float | None = None
    """The newest training loss that has been read from the device."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest logged value of each metric, by name."""
    data_seconds: float = 0.0
    """How long this process has waited for training batches."""
    reader: str = "samples"
    """How training batches are read: from tensors in "memory", by "samples", from a "stream" or a "dataloader"."""
    workers: int = 0
    """The number of worker processes that read them for this rank."""
    phase: Callable[[str], None] | None = None
    """A profiler sets this, and the engine then calls it with the name of each phase that begins."""
    microbatch_size: int | None = None
    """The size in use, which `microbatch_size=auto` may lower during the run. None if batches are not split."""
    skipped_steps: int = 0
    """The updates skipped for a non-finite loss or gradient, including fp16 overflows."""
    status: str = "running"
    """In `on_fit_end` it is `finished`, `stopped` or `failed`."""
    stop_reason: str | None = None
    """Set once all ranks know of a `request_stop`."""
    stop_request: str | None = None
    """The reason that this rank gave to `request_stop`."""
    save_requested: bool = False

    @property
    def model(self) -> nn.Module:
        """The model, without a DDP wrapper."""
        return self.task.model

    @property
    def best(self) -> Score | None:
        """The best `value` of the monitored metric and its `step`, or None before there is one."""
        return self.ranking.best

    @property
    def picks_best(self) -> bool:
        """Whether the best score chooses the run's checkpoint. One from a published test split does not."""
        return not (self.info.val_is_test and str(self.ranking.metric).startswith("val"))

    def metric(self, metrics: dict[str, float], name: str, key: str) -> float:
        """Return `metrics[name]`, or raise an `InputError` that names the config key `key`."""
        if name not in metrics:
            raise InputError(f"'{key}': this job has no metric '{name}'. {suggest(name, metrics)}")
        return metrics[name]

    def log_images(self, name: str, images: Sequence[Image], captions: Sequence[str] | None = None) -> None:
        """Send images to the loggers that take them, at the current step. Only rank 0 has loggers.

        Args:
            name: The tag to show them under.
            images: PIL images.
            captions: One for each image.
        """
        for logger in self.loggers:
            logger.log_images(name, images, captions or [""] * len(images), self.clock.step)

    def log_text(self, name: str, text: str) -> None:
        """Send plain text to the loggers that take it, under the tag `name`. Only rank 0 has loggers."""
        for logger in self.loggers:
            logger.log_text(name, text, self.clock.step)

    def try_forward(self, batch: Batch) -> Any:
        """Run the task's `forward` in evaluation mode, without gradients and without affecting training.

        With a sharded model, every rank must call this.

        Args:
            batch: A transformed batch on the device, such as `example`.

        Returns:
            The task's outputs.
        """
        with isolated_evaluation(self.task, self.device, self.autocast):
            return self.ranks.forward(lambda: self.task(batch))

    def cannot_count(self, duration: Duration) -> str | None:
        """Return the reason why this job's clock cannot count `duration`, or None if it can."""
        if duration.value and duration.unit == "tok" and not self.task.count_tokens(self.example):
            return "this task counts no tokens. Use ep, ba or sp"
        if duration.value and duration.unit == "ep" and self.clock.epoch_size is None:
            return "the training data has no length. Use ba, sp or dur"
        return None

    def request_stop(self, reason: str) -> bool:
        """Ask all ranks to finish the run after this step.

        If this step is already being saved, or logged without an evaluation, the run finishes after the next one.

        Args:
            reason: Shown to the user, and stored in the run's summary.

        Returns:
            Whether the request was accepted. Before `min_duration` it is not.
        """
        min_duration = self.settings.min_duration
        if min_duration is not None and not self.clock.reached(min_duration):
            return False
        self.stop_request = reason
        return True

    def request_save(self) -> None:
        """Ask all ranks to save a checkpoint at the end of this step."""
        self.save_requested = True
