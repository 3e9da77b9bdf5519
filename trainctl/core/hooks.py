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

    from trainctl.core.resources import Resources
    from trainctl.core.state import State


class Algorithm:
    """A change to how a model is trained, such as an augmentation, model surgery or weight averaging.

    Override the hooks that you need. They run on every rank. Algorithms run in order of `rank`, then of class name, so
    their order in the config does not matter.
    """

    rank: int = 500
    """Its position among the algorithms, lowest first. This is unrelated to a process's rank."""
    partial_gradients: bool = False
    """Whether it leaves some parameters without a gradient in some steps, which DDP has to be told."""
    shardable: bool = True
    """Whether it works on parameters that FSDP has sharded."""
    needs_decomposing_loss: bool = False
    """Whether its `loss` must run after each forward pass, which rules out a loss computed once for the step."""
    varies_shapes: bool = False
    """Whether it gives batches so many shapes that `compile` should make one graph for all, and not one for each."""
    drops_samples: bool = False
    """Whether its `transform_batch` leaves samples out, so that `draws.indices` no longer describes the batch."""
    spoils_pretrained: str | None = None
    """What it does to weights that were trained without it, such as "rescales every filter". A job that starts from
    such weights is then refused, and told to set the algorithm's `allow_pretrained`, which should make this None."""

    def connect(self, resources: Resources) -> None:
        """Take what it needs of the job's data or of other runs. Called first, and only for training and `check`.

        Args:
            resources: The data module, the job's algorithms, and a function that loads a run.

        Raises:
            InputError: If the algorithm cannot apply to this data.
        """

    def modify_model(self, model: nn.Module) -> None:
        """Change the model's structure in place.

        Called before the model gets its starting weights, and again whenever a checkpoint is opened.

        Args:
            model: The model, on the CPU.
        """

    def undo_surgery(self, model: nn.Module) -> None:
        """Give a trained model its original structure back, with weights that compute the same.

        Called by `export --format hf`, last algorithm first, since `transformers` builds the model without surgery.

        Args:
            model: The trained model, as `modify_model` changed it.

        Raises:
            InputError: If the original structure cannot compute the same.
        """

    def initialise(self, model: nn.Module, samples: Callable[[int], Iterable[Batch]]) -> None:
        """Set the model's starting weights.

        Called after `modify_model` and before `load_weights`, and never when a checkpoint supplies the weights.

        Args:
            model: The model, on the CPU.
            samples: `samples(count)` yields batches with up to `count` training samples in all. They are transformed
                without augmentation, and are the same on every rank.
        """

    def start(self, state: State) -> None:
        """Prepare for training. Called once the optimizers exist, and before saved state is restored.

        Args:
            state: The run, with the model on its device.

        Raises:
            InputError: If the algorithm cannot apply to this job.
        """

    def before_step(self, state: State) -> None:
        """Act before each step, once the learning rates are set and before the batch is transformed.

        Args:
            state: The run, with the model in training mode. `state.clock` does not count this step yet.
        """

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        """Change a training batch. Called after the data module's `transform`, before the forward pass.

        Args:
            state: The run.
            batch: This rank's part of the step's batch, on the device: for image classification, images of shape
                (samples, channels, height, width) and labels of shape (samples,). A batch that is not stacked arrives
                one microbatch at a time.
            draws: Random numbers for these samples, which do not depend on microbatches or ranks.

        Returns:
            The batch to train on.
        """
        return batch

    def before_pass(self, state: State, first: int) -> None:
        """Act before each forward pass of training, outside any compiled graph.

        It is not called for the passes of a coupled loss, which `needs_decomposing_loss` rules out.

        Args:
            state: The run.
            first: The place of the pass's first sample in the step's batch, over all microbatches and ranks.
        """

    def loss(self, compute: Callable[[Any, Batch], Loss], outputs: Any, batch: Batch) -> Loss:
        """Wrap the task's loss. Called after each forward pass of training, and not in evaluation.

        Args:
            compute: `compute(outputs, batch)` returns the task's loss, wrapped by the algorithms that run earlier.
            outputs: What the task's `forward` returned, such as logits of shape (samples, classes).
            batch: The microbatch that they belong to.

        Returns:
            `Loss(sum, count)`: a scalar tensor, and the number of samples or tokens that it sums.
        """
        return compute(outputs, batch)

    def gradients(self, state: State, compute: Callable[[], None]) -> None:
        """Wrap the forward and backward passes of an update. Called before clipping and the optimizer.

        Args:
            state: The run.
            compute: Replaces each parameter's `grad` with the gradient of the whole step, over all microbatches and
                ranks. With fp16 it is still multiplied by the loss scale. Call this at least once; only the first call
                is logged.
        """
        compute()

    def after_step(self, state: State) -> None:
        """Act after each step, before the callbacks' `on_step_end`.

        Args:
            state: The run, with updated weights. `state.clock` counts this step.
        """

    def eval_weights(self) -> dict[str, torch.Tensor] | None:
        """Return weights to evaluate and publish in place of the trained ones.

        Called for each evaluation and each checkpoint.

        Returns:
            Some or all entries of the model's state dict, with the same shapes, or None to use the trained weights.
        """
        return None

    def cost(self, progress: float) -> float:
        """Return the relative cost of a step. Called to estimate the time left.

        Args:
            progress: The fraction of the run at which the step is taken, from 0 to 1.

        Returns:
            A factor on the step's duration, where 1 is a step without this algorithm.
        """
        return 1.0


class Callback:
    """An observer of a run. It may call `state.request_stop` and `state.request_save`.

    Override the hooks that you need. They run on every rank, each gets the run's `State`, and their results are
    ignored.
    """

    def on_fit_start(self, state: State) -> None:
        """Called once before the first step, after saved state is restored and before the loggers start."""

    def on_step_start(self, state: State) -> None:
        """Called before each step, once its batch is loaded. `state.clock` does not count the step yet."""

    def on_gradients(self, state: State) -> None:
        """Called before each optimizer update, when the gradients are all-reduced and unscaled but not clipped."""

    def on_step_end(self, state: State) -> None:
        """Called after each step, before it is evaluated, logged or saved. `state.clock` counts the step."""

    def on_epoch_end(self, state: State) -> None:
        """Called after `on_step_end` of an epoch's last step, before the epoch's evaluation."""

    def on_eval_start(self, state: State) -> None:
        """Called before each validation during training, while the model still has its trained weights."""

    def on_eval_batch(self, state: State, split: str, batch: Batch, outputs: Any) -> None:
        """Called after each forward pass on a validation or test split, in evaluation mode and without gradients.

        Args:
            state: The run.
            split: The split's name, such as `val` or `test`.
            batch: Samples of this rank, transformed and on the device.
            outputs: What the task's `forward` returned for them, such as logits of shape (samples, classes).
        """

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        """Called after each validation during training, before its metrics are logged.

        Args:
            state: The run. `state.best` is up to date.
            metrics: The values about to be logged, such as `train/loss` and `val/loss`, over all ranks.
        """

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        """Called before each row of metrics goes to the loggers.

        Args:
            state: The run.
            metrics: The row, by name. Entries that are added to it are logged too.
        """

    def on_save(self, state: State) -> None:
        """Called before the run's state, including each `state_dict`, is copied for a checkpoint."""

    def on_fit_end(self, state: State) -> None:
        """Called once however the run ended, before the loggers close. `state.status` says how it ended."""


class Logger:
    """A destination for metrics, images and text. It runs on rank 0 only, and its hooks' results are ignored."""

    def start(self, folder: Path, config: dict[str, Any], step: int) -> None:
        """Open the log. Called once before the first step, after the callbacks' `on_fit_start`.

        Args:
            folder: The run folder.
            config: The run's whole config, as plain values.
            step: 0 for a new run. After a resume, whatever was logged after this step will be logged again.
        """

    def log(self, metrics: dict[str, float], step: int) -> None:
        """Record a row of metrics. Called at each `log_interval` and after each evaluation.

        Args:
            metrics: Values by name, such as `train/loss`.
            step: The number of completed steps. The last step may come twice, the second time with test metrics.
        """

    def log_images(self, name: str, images: Sequence[Image], captions: Sequence[str], step: int) -> None:
        """Record images. Called by `State.log_images`.

        Args:
            name: The tag to show them under.
            images: PIL images.
            captions: One for each image, which may be empty.
            step: The number of completed steps.
        """

    def log_text(self, name: str, text: str, step: int) -> None:
        """Record text. Called by `State.log_text`.

        Args:
            name: The tag to show it under.
            text: Plain text, not markup.
            step: The number of completed steps.
        """

    def flush(self) -> None:
        """Make everything logged so far durable. Called before every checkpoint, and after the test metrics."""

    def close(self, status: str) -> None:
        """Close the log. Called once however the run ended, after the callbacks' `on_fit_end`.

        Args:
            status: `finished`, `stopped` or `failed`.
        """


class Schedule:
    """A multiplier on a parameter group's learning rate."""

    def __call__(self, clock: Clock) -> float:
        """Return the multiplier for the next step. Called before each step, for each group that uses it.

        Args:
            clock: The work completed so far. `clock.progress` runs from 0 to 1.

        Returns:
            The factor by which the group's `initial_lr` is multiplied.
        """
        return 1.0

    def start(self, state: State) -> None:
        """Check the schedule against the job. Called once before training, and before saved state is restored.

        Args:
            state: The run.

        Raises:
            InputError: If the schedule does not fit the job.
        """

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        """React to a metric. Called after each validation, before the callbacks' `on_eval_end`.

        Args:
            state: The run. `state.best` is up to date.
            metrics: The values about to be logged, such as `val/loss`, over all ranks.
        """


def overriding(parts: Iterable[Any], base: type, hook: str) -> list[Callable[..., Any]]:
    """Return the bound method `hook` of each part that overrides it, so that unused hooks cost nothing per step."""
    return [getattr(part, hook) for part in parts if getattr(type(part), hook, None) not in (None, getattr(base, hook))]
