"""Classification with any number of classes per sample."""

import math
from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.info import DataInfo
from trainctl.core.outputs import EvalReport, OutputSpec
from trainctl.core.schema import Fraction
from trainctl.core.task import Loss
from trainctl.tasks.supervised.base import Constant, Supervised, require_labels, require_outputs
from trainctl.tasks.supervised.class_weights import ClassWeights, refuse_weights_with_custom_loss, resolve_class_weights
from trainctl.utils.calling import Deferred
from trainctl.utils.errors import InputError


class MultiLabel(Supervised):
    """Multi-label classification, with binary cross-entropy on each class and F1.

    A target has a 0 or a 1 for each class.

    Args:
        model: Maps inputs to logits of shape (batch, classes).
        loss: Replaces binary cross-entropy. It is called as `loss(logits, targets)`.
        metrics: Metrics besides `f1` and `f1_micro`: short names from `named_metrics`, or a dict of torchmetrics.
        train_metrics: Whether to compute the metrics on training batches too.
        class_weights: The weight of each class's positive samples in the default loss: a list by class index, a dict
            by class name, or "balanced".
        threshold: The probability above which a class is predicted.
    """

    label_type = "multi"
    loss_decomposes = True
    predict_options = ("threshold",)
    monitor = ("val/f1", "max")
    named_metrics: ClassVar = {
        "f1": ("F1Score", {"average": "macro"}),
        "f1_micro": ("F1Score", {"average": "micro"}),
        "f1_weighted": ("F1Score", {"average": "weighted"}),
        "precision": ("Precision", {"average": "macro"}),
        "recall": ("Recall", {"average": "macro"}),
        "auroc": ("AUROC", {}),
        "map": ("AveragePrecision", {}),
    }
    check_config = staticmethod(refuse_weights_with_custom_loss)

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., torch.Tensor] | None = None,
        metrics: Deferred = None,
        train_metrics: bool = False,
        class_weights: ClassWeights = None,
        threshold: Fraction = 0.5,
    ) -> None:
        refuse_weights_with_custom_loss(loss=loss, class_weights=class_weights)
        super().__init__(model, loss, metrics, train_metrics)
        self._metrics = {"f1": "f1", "f1_micro": "f1_micro"} | self._metrics
        self.class_weights = class_weights
        self.balances_classes = class_weights == "balanced"
        self.threshold = threshold
        self.classes: list[str] = []
        self._weights: Constant | None = None

    def check_data(self, info: DataInfo) -> None:
        require_labels(info, self.label_type)

    def setup(self, info: DataInfo, outputs: Any) -> None:
        """Check the logits against the data's classes, and set the class names and weights."""
        if outputs is not None:
            require_outputs(outputs, "logits of shape (batch, classes)")
            width = outputs.shape[1]
            wanted = len(info.classes or ()) or info.num_classes
            if wanted not in (None, width):
                raise InputError(f"The model has {width} outputs, but the data has {wanted} classes.")
            info.num_classes = width
            info.classes = info.classes or [str(index) for index in range(width)]
        self.classes = info.classes or []
        if self.class_weights is not None:
            samples = info.extra.get("counted_samples", 0)
            self._weights = resolve_class_weights(
                self.class_weights, self.classes, info, lambda count: max(1, samples - count) / count
            )

    @property
    def weighs_classes(self) -> bool:
        """Whether positive labels have weights, from `class_weights` or from the `pos_weight` of `task.loss`."""
        return self._weights is not None or self.loss_option("pos_weight") is not None

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        """Compute the binary cross-entropy, or `task.loss`.

        Args:
            outputs: Logits of shape (batch, classes).
            batch: Its targets have the same shape, with values from 0 to 1.

        Returns:
            The loss summed over the samples. The default loss is averaged over the classes.
        """
        targets = _prepare_targets(outputs, batch[1])
        plain = self._weighted_loss(outputs, targets)
        if not self.label_smoothing:
            return plain
        # Negated logits give the loss of the opposite label, with the weight of the true one.
        opposite = self._weighted_loss(-outputs, targets)
        return Loss(plain.sum.lerp(opposite.sum, self.label_smoothing / 2), plain.count)

    def _weighted_loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> Loss:
        if self.criterion is not None:
            return self.custom_loss(outputs, targets)
        weights = None if self._weights is None else self._weights.like(outputs)
        losses = F.binary_cross_entropy_with_logits(outputs.float(), targets, pos_weight=weights, reduction="none")
        return Loss(losses.flatten(1).mean(1).sum(), len(outputs))

    def soft_targets(self, targets: torch.Tensor) -> torch.Tensor:
        self._refuse_hard_loss()
        return targets.float()

    def _smooth_evenly(self, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        return (1 - smoothing) * targets + smoothing * 0.5

    def output_spec(self) -> OutputSpec:
        return OutputSpec("labels", self.classes, "sigmoid", self.threshold, "multi_label_classification")

    def eval_report(self) -> EvalReport:
        from trainctl.tasks.supervised.confusion import LabelCounter  # training does not need it

        return LabelCounter(self.classes, self.threshold)

    def vary_targets(self, batch: Batch) -> Batch:
        """Return the batch with random 0/1 targets."""
        targets = batch[1]
        return batch[0], torch.randint(2, targets.shape, device=targets.device).to(targets.dtype)

    def measure(self, outputs: torch.Tensor, batch: Batch, metrics: Mapping[str, Any]) -> None:
        """Log the fraction of samples whose labels are all correct, and update the metrics."""
        probabilities = outputs.float().sigmoid()
        targets = _prepare_targets(outputs, batch[1]) > 0.5
        self.log("exact_match", ((probabilities > self.threshold) == targets).flatten(1).all(1).sum(), len(outputs))
        for metric in metrics.values():
            metric.update(probabilities, targets.long())

    def labels(self, batch: Batch) -> list[Any]:
        return [list(compress(self.classes, flags)) for flags in (batch[1] > 0.5).tolist()]

    def metric_offers(self) -> dict[str, Any]:
        offers = {"num_labels": len(self.classes), "threshold": self.threshold, "validate_args": False}
        return {"task": "multilabel", **offers}

    def predict(self, outputs: torch.Tensor, top_k: int = 1) -> list[dict[str, Any]]:
        """Return each sample's classes above the threshold, likeliest first, or its `top_k` likeliest if above 1."""
        ranked = outputs.float().sigmoid().sort(dim=1, descending=True, stable=True)
        rows = []
        for confidences, indices in zip(ranked.values.tolist(), ranked.indices.tolist(), strict=True):
            if top_k > 1:
                count = top_k
            else:
                # A NaN is kept, so that it is not mistaken for a sample without labels.
                count = len([value for value in confidences if value > self.threshold or math.isnan(value)])
            rows.append({"prediction": [self.classes[i] for i in indices[:count]], "confidence": confidences[:count]})
        return rows


def _prepare_targets(outputs: torch.Tensor, targets: Any) -> torch.Tensor:
    """Return the targets as floats, after checking that they have the outputs' shape."""
    if not isinstance(targets, torch.Tensor) or targets.shape != outputs.shape:
        raise InputError(
            f"The task is multilabel, so each label must have a 0 or a 1 for each of the {outputs.shape[1]} outputs. "
            "For one class per sample, use task=classification."
        )
    return targets.float()
