"""Any number of classes per sample."""

from collections.abc import Callable, Mapping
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
from trainctl.tasks.supervised.class_weights import ClassWeights, refuse_with_own_loss, resolve
from trainctl.utils.calling import Deferred
from trainctl.utils.errors import InputError


class MultiLabel(Supervised):
    """Binary cross-entropy on each class, and F1. A target has a 0 or a 1 for each class."""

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
    check_config = staticmethod(refuse_with_own_loss)

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., torch.Tensor] | None = None,
        metrics: Deferred = None,
        train_metrics: bool = False,
        class_weights: ClassWeights = None,
        threshold: Fraction = 0.5,
    ) -> None:
        refuse_with_own_loss(loss=loss, class_weights=class_weights)
        super().__init__(model, loss, metrics, train_metrics)
        self._metrics = {"f1": "f1", "f1_micro": "f1_micro"} | self._metrics
        self.class_weights, self.threshold = class_weights, threshold
        self.classes: list[str] = []
        self._weights: Constant | None = None

    def setup(self, info: DataInfo, outputs: Any) -> None:
        require_labels(info, self.label_type)
        if outputs is not None:
            require_outputs(outputs, "logits of shape (batch, classes)")
            width, wanted = outputs.shape[1], len(info.classes or ()) or info.num_classes
            if wanted not in (None, width):
                raise InputError(f"The model has {width} outputs, but the data has {wanted} classes.")
            info.num_classes, info.classes = width, info.classes or [str(index) for index in range(width)]
        self.classes = info.classes or []
        if self.class_weights is not None:
            samples = info.extra.get("counted_samples", 0)
            self._weights = resolve(self.class_weights, self.classes, info, lambda n: max(1, samples - n) / n)

    @property
    def weighs_classes(self) -> bool:
        """Whether a label's yes counts for more than its no, by `class_weights` or the `pos_weight` of `task.loss`."""
        return self._weights is not None or self.loss_option("pos_weight") is not None

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        targets = _targets(outputs, batch[1])
        plain = self._weighted_loss(outputs, targets)
        if not self.label_smoothing:
            return plain
        # Negated logits give the loss of the opposite answer, with the weight of the true one.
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

    def _spread(self, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        return (1 - smoothing) * targets + smoothing * 0.5

    def output_spec(self) -> OutputSpec:
        return OutputSpec("labels", self.classes, "sigmoid", self.threshold, "multi_label_classification")

    def eval_report(self) -> EvalReport:
        from trainctl.tasks.supervised.confusion import LabelCounter  # training does not need it

        return LabelCounter(self.classes, self.threshold)

    def vary_targets(self, batch: Batch) -> Batch:
        targets = batch[1]
        return batch[0], torch.randint(2, targets.shape, device=targets.device).to(targets.dtype)

    def measure(self, outputs: torch.Tensor, batch: Batch, metrics: Mapping[str, Any]) -> None:
        probabilities, targets = outputs.float().sigmoid(), _targets(outputs, batch[1]) > 0.5
        self.log("exact_match", ((probabilities > self.threshold) == targets).flatten(1).all(1).sum(), len(outputs))
        for metric in metrics.values():
            metric.update(probabilities, targets.long())

    def metric_offers(self) -> dict[str, Any]:
        offers = {"num_labels": len(self.classes), "threshold": self.threshold, "validate_args": False}
        return {"task": "multilabel", **offers}

    def predict(self, outputs: torch.Tensor, top_k: int = 1) -> list[dict[str, Any]]:
        """The classes above the threshold, likeliest first; or the `top_k` likeliest, if that is more than 1."""
        ranked, rows = outputs.float().sigmoid().sort(dim=1, descending=True, stable=True), []
        for confidences, indices in zip(ranked.values.tolist(), ranked.indices.tolist(), strict=True):
            # A NaN is kept, so that it cannot pass for a sample without labels.
            count = top_k if top_k > 1 else sum(not confidence <= self.threshold for confidence in confidences)
            rows.append({"prediction": [self.classes[i] for i in indices[:count]], "confidence": confidences[:count]})
        return rows


def _targets(outputs: torch.Tensor, targets: Any) -> torch.Tensor:
    if not isinstance(targets, torch.Tensor) or targets.shape != outputs.shape:
        raise InputError(
            f"The task is multilabel, so each label must have a 0 or a 1 for each of the {outputs.shape[1]} outputs. "
            "For one class per sample, use task=classification."
        )
    return targets.float()
