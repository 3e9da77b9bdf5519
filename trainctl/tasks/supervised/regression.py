"""Regression on one or several numbers per sample."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.info import DataInfo
from trainctl.core.outputs import OutputSpec
from trainctl.core.task import Loss
from trainctl.tasks.supervised.base import Constant, Supervised, require_labels, require_outputs
from trainctl.utils.calling import Deferred
from trainctl.utils.errors import InputError


class Regression(Supervised):
    """Regression with the mean squared error as the loss and the mean absolute error as the metric.

    Given the targets' mean and standard deviation, the model learns standardised values, so that one learning rate
    suits targets of any scale. `forward`, the metrics and the predictions are in the labels' own units.

    Args:
        model: Maps inputs to values of shape (batch, targets), or (batch,) for one target.
        loss: Replaces the mean squared error. It is called as `loss(outputs, targets)` on standardised values.
        metrics: Metrics besides `mae`: short names from `named_metrics`, or a dict of torchmetrics by name.
        train_metrics: Whether to compute the metrics on training batches too.
        target_mean: Each target's mean. The data supplies it where it can.
        target_std: Each target's standard deviation, supplied likewise.
    """

    label_type = "number"
    loss_decomposes = True
    monitor = ("val/mae", "min")
    named_metrics: ClassVar = {
        "mse": ("MeanSquaredError", {}),
        "rmse": ("MeanSquaredError", {"squared": False}),
        "r2": ("R2Score", {}),
        "pearson": ("PearsonCorrCoef", {}),
        "spearman": ("SpearmanCorrCoef", {}),
    }

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., torch.Tensor] | None = None,
        metrics: Deferred = None,
        train_metrics: bool = False,
        target_mean: list[float] | None = None,
        target_std: list[float] | None = None,
    ) -> None:
        super().__init__(model, loss, metrics, train_metrics)
        self._mean = Constant(target_mean or [0.0])
        self._std = Constant(target_std or [1.0])
        self._width = len(target_mean or ())
        self._is_standardised = bool(target_std)
        self._target_names: list[str] | None = None

    def check_data(self, info: DataInfo) -> None:
        require_labels(info, self.label_type)

    def setup(self, info: DataInfo, outputs: Any) -> None:
        """Check that the model has one output for each target."""
        self._target_names = info.extra.get("targets")
        if outputs is not None:
            self._width = info.num_classes or outputs.shape[1]
            self._require_width(outputs)
            info.num_classes = self._width
        self._width = info.num_classes or 1

    def forward(self, batch: Batch) -> torch.Tensor:
        """Run the model and undo the standardisation.

        Args:
            batch: `(inputs, targets)`, with inputs of shape (batch, ...).

        Returns:
            Float32 values of shape (batch, targets), in the labels' units.
        """
        outputs = super().forward(batch)
        require_outputs(outputs, "numbers of shape (batch, targets)", 1)
        outputs = (outputs[:, None] if outputs.ndim == 1 else outputs).float()
        self._require_width(outputs)
        return outputs * self._std.like(outputs) + self._mean.like(outputs)

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        """Compute the mean squared error, or `task.loss`, on standardised values of shape (batch, targets)."""
        mean = self._mean.like(outputs)
        std = self._std.like(outputs)
        outputs = (outputs - mean) / std
        targets = (_prepare_targets(outputs, batch[1]) - mean) / std
        if self.criterion is not None:
            return self.custom_loss(outputs, targets)
        return Loss((outputs - targets).square().flatten(1).mean(1).sum(), len(outputs))

    def measure(self, outputs: torch.Tensor, batch: Batch, metrics: Mapping[str, Any]) -> None:
        """Log the mean absolute error, and update the metrics."""
        targets = _prepare_targets(outputs, batch[1])
        self.log("mae", (outputs - targets).abs().sum(), targets.numel())
        for metric in metrics.values():
            metric.update(outputs.squeeze(1), targets.squeeze(1))

    def metric_offers(self) -> dict[str, Any]:
        return {"num_outputs": self._width}

    def predict(self, outputs: torch.Tensor, top_k: int = 1) -> list[dict[str, Any]]:
        """Return each sample's `prediction`: a number for one target, else a list."""
        return super().predict(outputs.squeeze(1))

    def output_spec(self) -> OutputSpec:
        note = "A prediction is the output times target_std plus target_mean, in the description."
        return OutputSpec(
            "values",
            self._target_names,
            problem_type="regression",
            weights_note=note if self._is_standardised else None,
        )

    def _require_width(self, outputs: torch.Tensor) -> None:
        if self._width and outputs.shape[1] != self._width:
            raise InputError(f"The model has {outputs.shape[1]} outputs, but a label has {self._width} numbers.")


def _prepare_targets(outputs: torch.Tensor, targets: Any) -> torch.Tensor:
    """Return the targets as floats of the outputs' shape. Broadcasting would compare every output with every target."""
    if not isinstance(targets, torch.Tensor) or targets.numel() != outputs.numel():
        raise InputError(f"The task is regression, so each label must be {outputs[0].numel()} numbers, as the outputs.")
    return targets.reshape(outputs.shape).float()
