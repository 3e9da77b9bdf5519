"""Classification with one class per sample."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.info import DataInfo
from trainctl.core.outputs import EvalReport, OutputSpec
from trainctl.core.schema import Fraction
from trainctl.core.task import IGNORE_INDEX, Loss
from trainctl.distributed.shards import is_sharded
from trainctl.runtime.precision import at_least_float32
from trainctl.tasks.supervised.base import Constant, Supervised, require_labels, require_outputs, top_k_rows
from trainctl.tasks.supervised.binary_cross_entropy import BinaryCrossEntropy
from trainctl.tasks.supervised.class_weights import ClassWeights, refuse_weights_with_custom_loss, resolve_class_weights
from trainctl.tasks.supervised.tta import Views, average_over_views
from trainctl.utils.calling import Deferred
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.tree import map_leaves


class Classification(Supervised):
    """Single-label classification, with cross-entropy and accuracy.

    Targets are class indices, or probabilities once an algorithm has mixed them. Logits of shape
    (batch, classes, ...) are evaluated position by position, and a target of -100 is ignored.

    Args:
        model: Maps inputs to logits of shape (batch, classes, ...).
        loss: Replaces cross-entropy. It is called as `loss(logits, targets)`. A `BinaryCrossEntropy` is given
            probabilities, and any other the targets as they are.
        metrics: Metrics besides accuracy: short names from `named_metrics`, or a dict of torchmetrics by name.
        train_metrics: Whether to compute the metrics on training batches too.
        class_weights: Weights in the default loss: a list by class index, a dict by class name, or "balanced".
        tta: Test-time augmentation of images: "mirror" (2 forward passes) or "mirror_shift" (6).
        tta_below: Augment only the images whose top probability without augmentation is below this.
    """

    monitor = ("val/accuracy", "max")
    loss_decomposes = True
    compiles_with_loss = True
    predict_options: ClassVar[tuple[str, ...]] = ("tta", "tta_below")
    named_metrics: ClassVar = {
        "accuracy": ("Accuracy", {}),
        "top5": ("Accuracy", {"top_k": 5}),
        "balanced_accuracy": ("Accuracy", {"average": "macro"}),
        "f1": ("F1Score", {"average": "macro"}),
        "precision": ("Precision", {"average": "macro"}),
        "recall": ("Recall", {"average": "macro"}),
        "auroc": ("AUROC", {}),
    }
    check_config = staticmethod(refuse_weights_with_custom_loss)

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., torch.Tensor] | None = None,
        metrics: Deferred = None,
        train_metrics: bool = False,
        class_weights: ClassWeights = None,
        tta: Views | None = None,
        tta_below: Fraction | None = None,
    ) -> None:
        refuse_weights_with_custom_loss(loss=loss, class_weights=class_weights)
        super().__init__(model, loss, metrics, train_metrics)
        if loss is not None or class_weights is not None:
            self.compiles_with_loss = False
        if isinstance(loss, BinaryCrossEntropy) and type(self).loss_decomposes:
            self.loss_decomposes = True
        self.class_weights = class_weights
        self.balances_classes = class_weights == "balanced"
        self.tta = tta
        self.tta_below = tta_below
        self._weights: Constant | None = None
        self.num_classes = 0  # the width of the logits
        self.classes: list[str] = []
        self._logits_ndim = 2
        self._checked_soft_loss = False

    def check_data(self, info: DataInfo) -> None:
        require_labels(info, "single")

    def setup(self, info: DataInfo, outputs: Any) -> None:
        """Check the logits against the data's classes, and set the class names and weights."""
        if outputs is not None:
            require_outputs(outputs, "logits of shape (batch, classes)")
            self._logits_ndim = outputs.ndim
            width = outputs.shape[1]
            wanted = len(info.classes or ()) or info.num_classes or 0
            if width < max(wanted, 2):
                raise InputError(f"The model has {width} outputs, but the data has {max(wanted, 2)} classes.")
            if width > wanted > 0 and info.num_classes != width:
                log.warning(f"The model has {width} outputs, but the data has only {wanted} classes.")
            info.num_classes = width
            info.classes = info.classes or [str(index) for index in range(width)]
        self.num_classes = info.num_classes or 0
        names = info.classes or []
        self.classes = [*names, *(f"unused_{index}" for index in range(len(names), self.num_classes))]
        if self.class_weights is not None:
            counts = [count for count in info.extra.get("class_counts", ()) if count]
            self._weights = resolve_class_weights(
                self.class_weights, self.classes, info, lambda count: sum(counts) / (len(counts) * count)
            )

    @property
    def weighs_classes(self) -> bool:
        """Whether the loss has class weights, from `class_weights` or from the `weight` of `task.loss`."""
        return self._weights is not None or self._loss_weights() is not None

    @property
    def differs_from_format_1(self) -> str | None:
        if self.loss_option("ignore_index") in (None, IGNORE_INDEX):
            return super().differs_from_format_1
        return "Its metrics counted the labels that its loss ignores. They are now left out."

    def forward(self, batch: Batch) -> Any:
        """Compute the logits, with test-time augmentation outside training.

        Evaluation, prediction and export all call this, so they agree on the augmentation.

        Args:
            batch: `(inputs, targets)`, with inputs of shape (batch, ...). `tta` needs (batch, channels, height, width).

        Returns:
            Logits of shape (batch, classes, ...).
        """
        outputs = super().forward(batch)
        if self.tta is None or self.training:
            return outputs
        plain_forward = super().forward
        may_skip = self.tta_below is not None and not any(map(is_sharded, self.parameters()))
        return average_over_views(
            self.tta, batch[0], outputs, lambda view: plain_forward((view, None)), self.tta_below, may_skip
        )

    def loss(self, outputs: torch.Tensor, batch: Batch) -> Loss:
        """Compute the cross-entropy, or `task.loss`.

        Args:
            outputs: Logits of shape (batch, classes, ...).
            batch: Its targets are class indices of shape (batch, ...), or probabilities of the logits' shape.

        Returns:
            The summed loss. With the default loss, the count is the number or total weight of the targets not ignored.
        """
        targets = _prepare_targets(outputs, batch[1])
        hard = not targets.is_floating_point()
        if self.label_smoothing and not hard:
            targets = self._smoothed(targets)
        if isinstance(self.criterion, BinaryCrossEntropy):
            probabilities = self.soft_targets(targets)
            kept = probabilities.sum(1) > 0
            return Loss((self.criterion(outputs.float(), probabilities) * kept).sum(), kept.sum())
        try:
            if self.criterion is not None:
                return self.custom_loss(outputs, targets, self._mean_count(targets) if hard else None)
            if self._weights is not None:
                return _weighted_loss(outputs, targets, self._weights.like(outputs))
            total = F.cross_entropy(at_least_float32(outputs), targets, reduction="sum")
        except IndexError:
            if hard:
                self._require_known_classes(targets)
            raise
        return Loss(total, _count_targets(targets) if hard else targets.sum().round())

    def sample_losses(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor | None:
        """Return each sample's cross-entropy, or None for a custom loss, soft targets or targets by position."""
        if self.criterion is not None or outputs.ndim != 2 or batch[1].ndim != 1:
            return None
        return F.cross_entropy(outputs.float(), batch[1].long(), reduction="none")

    def sample_weights(self, batch: Batch) -> torch.Tensor | None:
        targets = batch[1]
        if self._weights is not None:
            weights = self._weights.like(targets)
            return self.soft_targets(targets) @ weights
        is_mean_of_indices = getattr(self.criterion, "reduction", None) == "mean" and not targets.is_floating_point()
        if is_mean_of_indices and isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss) and self.weighs_classes:
            kept = targets != self.criterion.ignore_index
            return (self.loss_option("weight")[targets * kept] * kept).flatten()
        return None

    def soft_targets(self, targets: torch.Tensor) -> torch.Tensor:
        """Return probabilities of the logits' shape. An ignored target becomes all zeros."""
        if not self._checked_soft_loss:
            self._refuse_hard_loss()
            self._checked_soft_loss = True
        has_class_axis = targets.ndim == self._logits_ndim
        if has_class_axis and targets.shape[1] == self.num_classes:
            return targets.float()
        indices = targets.long() if has_class_axis else targets.long().unsqueeze(1)
        if indices.is_cpu:
            self._require_known_classes(indices)
        kept = indices != IGNORE_INDEX
        shape = (len(indices), self.num_classes, *indices.shape[2:])
        # Unlike one_hot, scatter checks the indices without reading them from the device.
        return torch.zeros(shape, device=targets.device).scatter_(1, indices * kept, kept.float())

    def vary_targets(self, batch: Batch) -> Batch:
        """Return the batch with random class indices as its targets. Other kinds of target are left unchanged."""
        targets = batch[1]
        if not isinstance(targets, torch.Tensor) or targets.is_floating_point() or not self.num_classes:
            return batch
        return batch[0], torch.randint(self.num_classes, targets.shape, device=targets.device)

    def scored_targets(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the class of each sample or position, with `IGNORE_INDEX` wherever the loss ignores one."""
        targets = _prepare_targets(outputs, batch[1])
        if targets.is_floating_point():
            return targets.argmax(1).masked_fill(targets.sum(1) == 0, IGNORE_INDEX)
        if self.criterion is None:
            return targets
        # A label outside the range of classes can only be one that the loss ignores.
        ignored = (targets < 0) | (targets >= outputs.shape[1])
        ignore_index = self.loss_option("ignore_index")
        if isinstance(ignore_index, int):
            ignored |= targets == ignore_index
        return targets.masked_fill(ignored, IGNORE_INDEX)

    def measure(self, outputs: torch.Tensor, batch: Batch, metrics: Mapping[str, Any]) -> None:
        """Log the accuracy, and update the metrics with the class probabilities."""
        targets = self.scored_targets(outputs, batch)
        if "accuracy" not in metrics:
            self.log("accuracy", (outputs.argmax(1) == targets).sum(), (targets != IGNORE_INDEX).sum())
        # torchmetrics guesses batch by batch whether it got logits, so it is given probabilities.
        probabilities = outputs.float().softmax(1) if metrics else outputs
        for metric in metrics.values():
            _update_metric(metric, probabilities, targets)

    def labels(self, batch: Batch) -> list[Any] | None:
        """Return each sample's class, or the classes of its positions. One that is ignored is None."""
        targets = batch[1]
        if targets.ndim == self._logits_ndim:
            targets = targets.argmax(1) if targets.shape[1] > 1 else targets.squeeze(1)
        names = dict(enumerate(self.classes))
        names.pop(self.loss_option("ignore_index"), None)
        return map_leaves(names.get, targets.long().tolist())

    def metric_offers(self) -> dict[str, Any]:
        return {
            "task": "multiclass",
            "num_classes": self.num_classes,
            "ignore_index": IGNORE_INDEX,
            "validate_args": False,
        }

    def predict(self, outputs: torch.Tensor, top_k: int = 1) -> list[dict[str, Any]]:
        """Return each sample's `top_k` likeliest classes, as `prediction`, `confidence`, `prediction_2` and so on."""
        top = outputs.float().softmax(1).topk(min(top_k, outputs.shape[1]), dim=1)
        return top_k_rows(top.values, top.indices, self._class_names)

    def output_spec(self) -> OutputSpec:
        return OutputSpec("classes", self.classes, "softmax", problem_type="single_label_classification")

    def eval_report(self) -> EvalReport:
        from trainctl.tasks.supervised.confusion import ConfusionCounter  # training does not need it

        return ConfusionCounter(self.classes, self.scored_targets)

    def _require_known_classes(self, indices: torch.Tensor) -> None:
        invalid = indices[(indices >= self.num_classes) | ((indices < 0) & (indices != IGNORE_INDEX))]
        if len(invalid):
            raise InputError(
                f"A sample has the label {int(invalid[0])}, but the {self.num_classes} classes are numbered from 0."
            ) from None

    def _class_names(self, index: int | list[Any]) -> str | list[Any]:
        """Return the name of a class index, or the names of a nested list of them."""
        return self.classes[index] if isinstance(index, int) else [self._class_names(item) for item in index]

    def _loss_weights(self) -> torch.Tensor | None:
        """Return the class weights of `task.loss`, if it has any."""
        weights = self.loss_option("weight")
        return weights if isinstance(weights, torch.Tensor) and weights.shape == (self.num_classes,) else None

    def _smoothed(self, targets: torch.Tensor) -> torch.Tensor:
        """Apply label smoothing such that a class-weighted loss still weights each sample by its own class."""
        weights = self._loss_weights() if self._weights is None else self._weights.like(targets)
        assert weights is not None
        weights = weights.view(-1, *[1] * (targets.ndim - 2))
        sample_weights = (targets * weights).sum(1, keepdim=True)
        counted = weights > 0
        even = torch.where(counted, sample_weights / (counted.sum() * weights), 0)
        return (1 - self.label_smoothing) * targets + self.label_smoothing * even

    def _mean_count(self, targets: torch.Tensor) -> torch.Tensor | None:
        """Return what the mean of torch's own losses divides by: the total weight of the targets not ignored."""
        if not isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss):
            return None
        kept = targets != self.criterion.ignore_index
        weight = self.criterion.weight
        return kept.sum() if weight is None else (weight[targets * kept] * kept).sum()


def _update_metric(metric: Any, probabilities: torch.Tensor, targets: torch.Tensor) -> None:
    """Update a metric, translating ignored targets for it.

    A user's metric may have another `ignore_index`, or none.
    """
    ignore_index = getattr(metric, "ignore_index", None)
    if ignore_index is None and not targets.is_meta and (targets == IGNORE_INDEX).any():
        kept = targets != IGNORE_INDEX
        if not kept.any():
            return
        probabilities = probabilities.movedim(1, -1)[kept]
        targets = targets[kept]
    elif ignore_index not in (None, IGNORE_INDEX):
        targets = targets.masked_fill(targets == IGNORE_INDEX, ignore_index)
    metric.update(probabilities[:, 1] if type(metric).__name__.startswith("Binary") else probabilities, targets)


def _count_targets(targets: torch.Tensor) -> torch.Tensor | int:
    """Count the targets that are not ignored."""
    if targets.is_cpu and targets.ndim == 1 and not torch.compiler.is_compiling():
        size = len(targets)
        if size <= 1024:  # Python counts a short list in less time than two kernels take to launch
            return size - targets.tolist().count(IGNORE_INDEX)
    return (targets != IGNORE_INDEX).sum()


def _weighted_loss(outputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> Loss:
    """Compute class-weighted cross-entropy. The count is the targets' total weight, as in torch's weighted mean."""
    total = F.cross_entropy(outputs.float(), targets, weights, reduction="sum")
    if targets.is_floating_point():
        return Loss(total, (targets.movedim(1, -1) * weights).sum())
    kept = targets != IGNORE_INDEX
    return Loss(total, (weights[targets * kept] * kept).sum())


def _prepare_targets(outputs: torch.Tensor, targets: Any) -> torch.Tensor:
    """Return probabilities as floats and class indices as int64, whatever dtype the dataset gave them."""
    if not isinstance(targets, torch.Tensor):
        raise InputError(f"Labels must be class numbers, not {targets[0]!r}. Name the classes in 'data.classes'.")
    if targets.shape == outputs.shape:
        return targets if targets.is_floating_point() else targets.float()
    if targets.ndim == outputs.ndim and targets.shape[1] == 1:
        targets = targets.squeeze(1)
    return targets if targets.dtype is torch.int64 else targets.long()
