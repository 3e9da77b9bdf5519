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

if TYPE_CHECKING:
    from torchmetrics import Metric

    from trainctl.core.hooks import Callback


IGNORE_INDEX = -100
"""The target that losses and metrics leave out, as in torch."""


class Loss(NamedTuple):
    """A loss summed over `count` samples or tokens.

    The engine divides once, by the count of the whole step, so every split into microbatches and ranks gives the
    same update.
    """

    sum: torch.Tensor
    count: Number  # type: ignore[assignment]


class Stepper(Protocol):
    draws: Draws
    """This step's random numbers, the same however the batch is spread over ranks."""

    def optimize(self, batch: Batch, loss: Callable[[Batch], Loss] | None = None, optimizer: str = "") -> None:
        """One update, with microbatches, mixed precision and clipping. `loss` defaults to `forward`, then `loss`."""

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over ranks of something counted on this step's batch. A rank without samples adds nothing."""


class Task(nn.Module):
    """A model and how it is trained. A subclass needs `forward` and `loss`."""

    monitor: tuple[str, str] = ("val/loss", "min")
    """What "best" means unless the config says otherwise."""
    train_metrics: bool = False
    """Whether `measure` runs on training batches too."""
    predicts: ClassVar[bool] = True
    """False where `trainctl predict` has no meaning."""
    label_type: ClassVar[str | None] = None
    """How a table's labels should be read for this task, if not as one class each: "multi" or "number"."""
    loss_decomposes: bool | None = None
    """Whether `loss` is a sum of terms that each depend on one sample. None has the engine test that at the start."""
    compiles_with_loss: bool = False
    """Whether `forward` and `loss` change nothing and log nothing, so that `compile` can make one graph of both."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "loss" in vars(cls) and "loss_decomposes" not in vars(cls):  # what a base declared was about another loss
            cls.loss_decomposes = None
        if vars(cls).keys() & {"forward", "loss"} and "compiles_with_loss" not in vars(cls):
            cls.compiles_with_loss = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.averages = Averages()

    def setup(self, info: DataInfo, outputs: Any) -> None:
        """Check and size things. `outputs` is the `forward` of two samples, or None when there is no data at hand."""

    def check_model(self, example: Batch, forward: Callable[[Batch], Any]) -> None:
        """Raise `InputError` if the model cannot do this task. It runs after `setup`.

        Args:
            example: A few samples on the device.
            forward: Gives the outputs of a batch in evaluation mode, without autocast, and leaves no trace.
        """

    def forward(self, batch: Batch) -> Any:
        raise NotImplementedError

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        raise NotImplementedError

    def vary_targets(self, batch: Batch) -> Batch:
        """Return the stacked batch with targets drawn at random, so that the test of `loss` meets rare ones too."""
        return batch

    def metrics(self) -> Mapping[str, Metric]:
        """New torchmetrics by name. Each split gets its own."""
        return {}

    def measure(self, outputs: Any, batch: Batch, metrics: Mapping[str, Metric]) -> None:
        """Update `metrics` and `log` what else is worth knowing."""

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        """Further values to report, computed from the logged ones, as perplexity is from the loss."""
        return {}

    def answer(self, inputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """What `trainctl predict` gives for a batch of inputs. Override it where that takes more than one pass."""
        return self.predict(self((inputs, None)), top_k)

    def predict(self, outputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """One row per sample, with `prediction` and, where it has a meaning, `confidence`."""
        return [{"prediction": row} for row in outputs.tolist()]

    def count_tokens(self, batch: Batch) -> int:
        """For durations in `tok`. It sees the batch as loaded, before it is on the device."""
        return 0

    def parameter_sets(self) -> dict[str, nn.Module]:
        """The modules that get an optimizer each, by the name that `step.optimize` takes."""
        return {"": self}

    def networks(self) -> list[nn.Module]:
        """The modules that a training pass calls, for `compile`."""
        return [self.model]

    def train_step(self, step: Stepper, batch: Batch) -> None:
        """Override to make several updates from one batch."""
        step.optimize(batch)

    def callbacks(self) -> dict[str, Callback]:
        """Callbacks that the task brings along, such as one that draws samples. They run before the job's own."""
        return {}

    def log(self, name: str, total: Number, count: Number = 1) -> None:
        """Report `train/NAME` or `val/NAME`: the sum of the totals over the sum of the counts."""
        self.averages.add(name, total, count)

    def parameter_names(self) -> dict[nn.Parameter, str]:
        """The model's own names; a parameter that the task itself holds is `task.NAME`."""
        return {
            parameter: name.removeprefix("model.") if name.startswith("model.") else f"task.{name}"
            for name, parameter in self.named_parameters()
        }
