"""The parts that plug into a run. One that has `state_dict` and `load_state_dict` is saved with every checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.clock import Clock
from trainctl.core.draws import Draws
from trainctl.core.task import Loss

if TYPE_CHECKING:
    from PIL.Image import Image

    from trainctl.core.state import State


class Algorithm:
    """Changes the numbers. Algorithms run by `rank`, then by class name, so the order typed does not matter."""

    rank: int = 500
    partial_gradients: bool = False
    """It leaves some parameters without a gradient in some steps, which DDP has to be told."""
    shardable: bool = True
    """It works when FSDP has spread the parameters over the ranks."""
    needs_decomposing_loss: bool = False
    """Its `loss` must follow each forward pass, which a loss that is taken once for the whole step does not."""
    varies_shapes: bool = False
    """It gives batches so many shapes that `compile` should make one graph for all, and not one for each."""

    def modify_model(self, model: nn.Module) -> None:
        """Surgery, in place and on the CPU. It is done again whenever a checkpoint is opened."""

    def initialise(self, model: nn.Module, samples: Callable[[int], Iterable[Batch]]) -> None:
        """Set starting weights, on the CPU: after surgery, before `load_weights`, and never for a checkpoint.

        `samples(count)` gives batches of that many training samples, without augmentation and the same on every rank.
        """

    def start(self, state: State) -> None:
        """Runs before saved state is restored. Raise `InputError` here if the algorithm cannot apply to this job."""

    def before_step(self, state: State) -> None:
        """The learning rates are set, and the model is in training mode."""

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        """Gets this rank's whole batch on the device; or, if the batch is not stacked, each microbatch in turn."""
        return batch

    def loss(self, compute: Callable[[Any, Batch], Loss], outputs: Any, batch: Batch) -> Loss:
        """Wraps the task's loss in training."""
        return compute(outputs, batch)

    def gradients(self, state: State, compute: Callable[[], None]) -> None:
        """`compute()` replaces the gradients with those of the whole step, over all ranks; fp16 leaves them scaled."""
        compute()

    def after_step(self, state: State) -> None:
        """The weights and the clock have moved."""

    def eval_weights(self) -> dict[str, torch.Tensor] | None:
        """Entries of the model's state dict to evaluate and publish in place of the trained ones."""
        return None

    def cost(self, progress: float) -> float:
        """The relative cost of a step at that share of the run, for the estimate of the time left."""
        return 1.0


class Callback:
    """Observes a run, on every rank. It may call `state.request_stop` and `state.request_save`."""

    def on_fit_start(self, state: State) -> None:
        """Saved state has been restored."""

    def on_step_start(self, state: State) -> None:
        """The batch has been loaded."""

    def on_gradients(self, state: State) -> None:
        """The gradients are unscaled and not yet clipped."""

    def on_step_end(self, state: State) -> None: ...

    def on_epoch_end(self, state: State) -> None:
        """Runs before the epoch's evaluation."""

    def on_eval_start(self, state: State) -> None: ...

    def on_eval_batch(self, state: State, split: str, batch: Batch, outputs: Any) -> None: ...

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        """`state.best` is up to date."""

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        """What is added to `metrics` is logged too."""

    def on_save(self, state: State) -> None:
        """The state is about to be copied for a checkpoint."""

    def on_fit_end(self, state: State) -> None:
        """Runs however the run ended; `state.status` says how."""


class Logger:
    """Records metrics, on rank 0 only."""

    def start(self, folder: Path, config: dict[str, Any], step: int) -> None:
        """What an earlier process logged after `step` is about to be logged again."""

    def log(self, metrics: dict[str, float], step: int) -> None:
        """The last step may come twice, the second time with the test split's scores."""

    def log_images(self, name: str, images: Sequence[Image], captions: Sequence[str], step: int) -> None:
        """There is a caption for each image, which may be empty."""

    def log_text(self, name: str, text: str, step: int) -> None:
        """`text` is plain text, not markup."""

    def flush(self) -> None:
        """Make what was logged durable. Runs before every checkpoint."""

    def close(self, status: str) -> None: ...


class Schedule:
    """A multiplier on a parameter group's learning rate."""

    def __call__(self, clock: Clock) -> float:
        return 1.0

    def start(self, state: State) -> None:
        """Raise `InputError` here if the schedule does not fit the job."""

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        """For a schedule that follows a score."""


def overriding(parts: Iterable[Any], base: type, hook: str) -> list[Callable[..., Any]]:
    """The bound `hook` of each part that has its own, so that unused hooks cost nothing per step."""
    return [getattr(part, hook) for part in parts if getattr(type(part), hook, None) not in (None, getattr(base, hook))]
