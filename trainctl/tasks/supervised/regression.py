"""One or several numbers per sample."""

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
    """Mean squared error, and the mean absolute error as the score.

    Where the data gives its targets' mean and deviation, the model learns standardised values, so that one learning
    rate suits prices and fractions alike. `forward`, the metrics and the predictions are in the labels' own units.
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
        self._mean, self._std = Constant(target_mean or [0.0]), Constant(target_std or [1.0])
        self._width = len(target_mean or ())
        self._is_standardised = bool(target_std)
        self._target_names: list[str] | None = None

    def setup(self, info: DataInfo, outputs: Any) -> None:
        require_labels(info, self.label_type)
        self._target_names = info.extra.get("targets")
        if outputs is not None:
            self._width = info.num_classes or outputs.shape[1]
            self._require_width(outputs)
            info.num_classes = self._width
        self._width = info.num_classes or 1

    def forward(self, batch: Batch) -> torch.Tensor:
        outputs = super().forward(batch)
        require_outputs(outputs, "numbers of shape (batch, targets)", 1)
        outputs = (outputs[:, None] if outputs.ndim == 1 else outputs).float()
        self._require_width(outputs)
        return outputs * self._std.like(outputs) + self._mean.like(outputs)

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        mean, std = self._mean.like(outputs), self._std.like(outputs)
        outputs, targets = (outputs - mean) / std, (_targets(outputs, batch[1]) - mean) / std
        if self.criterion is not None:
            return self.custom_loss(outputs, targets)
        return Loss((outputs - targets).square().flatten(1).mean(1).sum(), len(outputs))

    def measure(self, outputs: torch.Tensor, batch: Batch, metrics: Mapping[str, Any]) -> None:
        targets = _targets(outputs, batch[1])
        self.log("mae", (outputs - targets).abs().sum(), targets.numel())
        for metric in metrics.values():
            metric.update(outputs.squeeze(1), targets.squeeze(1))

    def metric_offers(self) -> dict[str, Any]:
        return {"num_outputs": self._width}

    def predict(self, outputs: torch.Tensor, top_k: int = 1) -> list[dict[str, Any]]:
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


def _targets(outputs: torch.Tensor, targets: Any) -> torch.Tensor:
    """In the outputs' shape. Broadcasting would compare every output with every target."""
    if not isinstance(targets, torch.Tensor) or targets.numel() != outputs.numel():
        raise InputError(f"The task is regression, so each label must be {outputs[0].numel()} numbers, as the outputs.")
    return targets.reshape(outputs.shape).float()
