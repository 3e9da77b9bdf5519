"""The interface between a model and the engine: what to compute from a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import torch
from torch import nn

from trainctl.core.averages import Averages, Number
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.core.names import named_tensors
from trainctl.core.outputs import EvalReport, ExportSpec, OutputSpec
from trainctl.utils.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from torchmetrics import Metric

    from trainctl.core.data import DataModule
    from trainctl.core.hooks import Callback


IGNORE_INDEX = -100
"""The target that losses and metrics leave out, as in torch."""


class Loss(NamedTuple):
    """A loss summed over `count` samples or tokens.

    The engine divides once, by the count of the whole step, so every split into microbatches and ranks gives the
    same update.

    Attributes:
        sum: A scalar tensor.
        count: The number of samples or tokens that it sums over.
    """

    sum: torch.Tensor
    count: Number  # type: ignore[assignment]


class Stepper(Protocol):
    """What `Task.train_step` is given to update the weights with."""

    draws: Draws
    """This step's random numbers, the same however the batch is spread over ranks."""

    def optimize(self, batch: Batch, loss: Callable[[Batch], Loss] | None = None, optimizer: str = "") -> None:
        """Make one update, with microbatches, mixed precision and clipping.

        Args:
            batch: This rank's samples, on the device.
            loss: Computes the loss of a microbatch. The default is the task's `forward` and then its `loss`.
            optimizer: The name of one of the task's `parameter_sets`.
        """

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-reduce something that was counted on this step's batch. A rank without samples adds nothing."""


class Passes(Protocol):
    """What `Task.precompute` is given to run the model on the job's data with. Every rank must make the same calls."""

    data: DataModule
    used: Mapping[str, np.ndarray]
    """By split, the indices of the samples that the job will read, as far as that is known."""

    def map(
        self,
        compute: Callable[[Batch], Any],
        split: str,
        indices: np.ndarray,
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> list[Any]:
        """Return `compute` of each microbatch of some samples, from all ranks. It runs in evaluation mode.

        Args:
            compute: Takes a microbatch on the device. Its tensors are returned on the CPU.
            split: The split's name.
            indices: The samples to take.
            weights: Entries of the model's state dict, to use for now in place of its own.
        """


class Task(nn.Module):
    """A model and how it is trained. A subclass needs `forward` and `loss`.

    State that is carried between steps is saved if `get_extra_state` returns it and `set_extra_state` takes it back.
    The model trains in training mode, but a module that the task holds in evaluation mode, such as a teacher, stays in
    it. So does a part of the model that is in evaluation mode and wholly frozen.

    Args:
        model: The network. Checkpoints hold its weights under its own names.
    """

    monitor: tuple[str, str] = ("val/loss", "min")
    """The metric that picks the best checkpoint, and `min` or `max`, unless the config says otherwise."""
    train_metrics: bool = False
    """Whether `measure` runs on training batches too."""
    predicts: ClassVar[bool] = True
    """False where `trainctl predict` and the page have no meaning."""
    instead_of_predicting: ClassVar[str] = ""
    """What to tell a user who asks such a task for predictions."""
    takes_bare_inputs: ClassVar[bool] = False
    """Whether calling a loaded model goes through `forward`, with None for the targets, and not straight to `model`."""
    measures_samples_apart: ClassVar[bool] = True
    """False if what `measure` finds of a sample depends on the others of its split, which rules out resampling."""
    predict_options: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments that `trainctl predict` may replace, such as a threshold."""
    loss_options: ClassVar[tuple[str, ...]] = ()
    """The constructor's arguments that set the loss's scale, and so may not change while a run ranks checkpoints."""
    label_type: ClassVar[str | None] = None
    """How a table's labels should be read for this task, if not as one class each: "multi" or "number"."""
    loss_decomposes: bool | None = None
    """Whether `loss` is a sum of terms that each depend on one sample. None has the engine test that at the start."""
    balances_classes: bool = False
    """Whether `loss` makes up for rare classes by their counts, which `loader.balance_classes` would do again."""
    compiles_with_loss: bool = False
    """Whether `forward` and `loss` change nothing and log nothing, so that `compile` can make one graph of both."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Forget what a base class declared about methods that this one replaces."""
        super().__init_subclass__(**options)
        if "loss" in vars(cls) and "loss_decomposes" not in vars(cls):
            cls.loss_decomposes = None
        if "loss" in vars(cls) and "sample_losses" not in vars(cls):
            cls.sample_losses = Task.sample_losses  # type: ignore[method-assign]
        if vars(cls).keys() & {"forward", "loss"} and "compiles_with_loss" not in vars(cls):
            cls.compiles_with_loss = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.averages = Averages()

    # Setting up

    def check_data(self, info: DataInfo) -> None:
        """Raise `InputError` if this task cannot take such data. It runs before the first `forward`."""

    def setup(self, info: DataInfo, outputs: Any) -> None:
        """Check the model against the data, and size anything that depends on them.

        Args:
            info: The data's description, such as its classes.
            outputs: The `forward` of two samples, or None when a checkpoint is opened without data.
        """

    def check_model(self, example: Batch, forward: Callable[[Batch], Any]) -> None:
        """Raise `InputError` if the model cannot do this task. It runs after `setup`.

        Args:
            example: A few samples on the device.
            forward: Gives the outputs of a batch in evaluation mode, without autocast, and leaves no trace.
        """

    def precompute(self, passes: Passes) -> None:
        """Compute what the loss needs to know of each sample, such as a reference model's outputs.

        It runs before training or evaluation, once the model has its weights and the task any saved state.
        """

    def parameter_sets(self) -> dict[str, nn.Module]:
        """Return the modules that get an optimizer each, by the name that `step.optimize` takes."""
        return {"": self}

    def networks(self) -> list[nn.Module]:
        """Return the modules that a training pass calls, for `compile`."""
        return [self.model]

    def callbacks(self) -> dict[str, Callback]:
        """Return callbacks that belong to the task, such as one that logs samples. They run before the job's own."""
        return {}

    # Training

    def forward(self, batch: Batch) -> Any:
        """Run the model.

        Args:
            batch: A microbatch on the device, usually `(inputs, targets)`. In prediction the targets are None.

        Returns:
            The outputs that `loss`, `measure` and `predict` take: a tensor of shape (batch, ...), or a nest of them.
        """
        raise NotImplementedError

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        """Compute the loss.

        Args:
            outputs: What `forward` returned.
            batch: What `forward` got.

        Returns:
            A scalar tensor that is a sum, and the number of samples or tokens that it sums over.
        """
        raise NotImplementedError

    def train_step(self, step: Stepper, batch: Batch) -> None:
        """Train on one batch. Override it to make several updates.

        Args:
            step: Makes an update for each call of `optimize`.
            batch: This rank's whole batch, on the device.
        """
        step.optimize(batch)

    def sample_losses(self, outputs: Any, batch: Batch) -> torch.Tensor | None:
        """Return each sample's loss, of shape (batch,), where that is quicker than a call of `loss` for each."""
        return None

    def sample_weights(self, batch: Batch) -> torch.Tensor | None:
        """Return what each sample adds to the count of `loss`, of shape (batch,), if class weights make that differ."""
        return None

    def soft_targets(self, targets: torch.Tensor) -> torch.Tensor:
        """Turn targets into values that can be blended, for MixUp, CutMix and label smoothing.

        `loss` must then take both forms, since validation keeps the plain one. The default refuses.

        Args:
            targets: The second part of a batch. They may be soft already.

        Returns:
            Floats, such as probabilities of shape (batch, classes).
        """
        raise InputError(
            f"It needs a classification or multi-label task, or a task with soft_targets(), not {type(self).__name__}"
        )

    def smooth_targets(self, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        """Spread `smoothing` of each soft target evenly over the classes, which are along dimension 1."""
        # The mean is 1/K, except for an ignored target, which stays all zeros.
        return (1 - smoothing) * targets + smoothing * targets.mean(1, keepdim=True)

    def vary_targets(self, batch: Batch) -> Batch:
        """Return the stacked batch with targets drawn at random, so that the test of `loss` meets rare ones too."""
        return batch

    def count_tokens(self, batch: Batch) -> int:
        """Count a batch's tokens, for durations in `tok`. It gets the batch as loaded, before it is on the device."""
        return 0

    # Measuring

    def log(self, name: str, total: Number, count: Number = 1) -> None:
        """Report `train/NAME` or `val/NAME`: the sum of the totals over the sum of the counts.

        Args:
            name: The metric's name, without the split.
            total: A number or a scalar tensor, summed over this batch.
            count: How many samples or tokens it sums over.
        """
        self.averages.add(name, total, count)

    def metrics(self) -> Mapping[str, Metric]:
        """Return new torchmetrics by name. It is called for each split.

        One that computes a dict is logged as `NAME_KEY`, or as `KEY` alone if it lists its keys in `value_names`.
        """
        return {}

    def measure(self, outputs: Any, batch: Batch, metrics: Mapping[str, Metric]) -> None:
        """Update the metrics with a batch, and `log` anything else.

        Args:
            outputs: What `forward` returned, without gradients.
            batch: What `forward` got.
            metrics: What `metrics` returned for this split.
        """

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        """Compute further metrics from the logged means, by name, as perplexity follows from the loss."""
        return {}

    def eval_report(self) -> EvalReport | None:
        """Return a new report for `trainctl eval` to fill with one split, such as a confusion matrix."""
        return None

    def labels(self, batch: Batch) -> list[Any] | None:
        """Return each sample's label as a person would write it, for `eval --samples`. None leaves it out."""
        return None

    # Predicting and exporting

    def answer(self, inputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """Compute the rows of `trainctl predict`. Override it where that takes more than one forward pass.

        Args:
            inputs: The first part of a batch, on the device.
            top_k: How many answers to give for each sample.

        Returns:
            A row for each sample, as from `predict`.
        """
        return self.predict(self((inputs, None)), top_k)

    def predict(self, outputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """Turn outputs into rows.

        Args:
            outputs: What `forward` returned.
            top_k: How many answers to give for each sample.

        Returns:
            A row for each sample, with `prediction` and, where it has a meaning, `confidence`. By default a tensor is
            the `prediction`, and a dict's tensors are columns under their own names.
        """
        columns = {
            name: tensor.tolist() for name, tensor in named_tensors(outputs, "prediction").items() if tensor.ndim
        }
        if len({len(column) for column in columns.values()}) != 1:
            raise InputError(
                f"The outputs of {type(self).__name__} do not have one row for each sample. Give it a predict()."
            )
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def output_spec(self) -> OutputSpec:
        """Describe the outputs for `predict`, `export` and `serve`. The default says nothing about them."""
        return OutputSpec()

    def export_spec(self) -> ExportSpec | None:
        """Return what to export in place of `forward` on the data's inputs. Raise `InputError` if nothing can be."""
        return None

    def require_predictions(self) -> None:
        """Raise `InputError` unless the task `predicts`."""
        if not self.predicts:
            raise InputError(f"The task {type(self).__name__} predicts nothing. {self.instead_of_predicting}".strip())

    def parameter_names(self) -> dict[nn.Parameter, str]:
        """Name each parameter as the model does. One that the task itself holds is `task.NAME`."""
        return {
            parameter: name.removeprefix("model.") if name.startswith("model.") else f"task.{name}"
            for name, parameter in self.named_parameters()
        }
