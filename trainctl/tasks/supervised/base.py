"""The base class and helpers of the tasks with one input and one target."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.batch import Batch, length
from trainctl.core.info import DataInfo
from trainctl.core.task import IGNORE_INDEX, Loss, Task
from trainctl.runtime.precision import at_least_float32
from trainctl.utils.calling import Deferred, call_with_offers
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.tree import map_tensors

_MAX_LABEL_VALUES = 100
_BROADCASTING = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_BROADCASTING_FUNCTIONS = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)


class Supervised(Task):
    """A task whose batch is `(inputs, targets)`.

    Used directly, it takes any `loss`, assumes nothing about shapes, and predicts the model's raw outputs.

    Args:
        model: The network. Inputs in a dict reach it as keyword arguments.
        loss: Called as `loss(outputs, targets)`, with any reduction. Required, unless a subclass has a default.
        metrics: Short names from `named_metrics`, or a dict from a name to a short name, a torchmetric or its factory.
        train_metrics: Whether to compute the metrics on training batches too.
    """

    takes_bare_inputs = True
    named_metrics: ClassVar[dict[str, tuple[str, dict[str, Any]]]] = {}
    """Short names for `task.metrics`: the torchmetrics class and its arguments."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., torch.Tensor] | None = None,
        metrics: Deferred = None,
        train_metrics: bool = False,
    ) -> None:
        super().__init__(model)
        if loss is not None and not callable(loss):
            raise InputError("'task.loss' needs a _target_, such as torch.nn.CrossEntropyLoss.")
        self.criterion = loss
        self.train_metrics = train_metrics
        if loss is not None and self.loss_decomposes:  # the class declares it only for its default loss
            self.loss_decomposes = None
        self._loss_smoothing = 0.0
        if isinstance(metrics, str):
            metrics = [metrics]
        if not isinstance(metrics, Mapping):
            metrics = {name: name for name in metrics or ()}
        self._metrics: dict[str, Any] = dict(metrics)
        for spec in self._metrics.values():
            if isinstance(spec, str) and spec not in self.named_metrics:
                raise InputError(f"'task.metrics' has no short name '{spec}'. {suggest(spec, self.named_metrics)}")

    def forward(self, batch: Batch) -> Any:
        """Run the model on the batch's inputs.

        Args:
            batch: `(inputs, targets)`. The inputs are a tensor of shape (batch, ...), or a dict of them.

        Returns:
            The model's outputs, usually of shape (batch, ...), or their `logits` attribute if they have one.
        """
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(f"{type(self).__name__} needs each sample to be a pair (input, label).")
        inputs = batch[0]
        outputs = self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)
        return getattr(outputs, "logits", outputs)  # as Hugging Face models and torchvision's Inception return them

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        """Apply `task.loss` to the outputs and the batch's targets."""
        if self.criterion is None:
            raise InputError("'task.loss' is required. Give the _target_ of one, such as torch.nn.MSELoss.")
        return self.custom_loss(outputs, self._match_shape(outputs, batch[1]))

    def measure(self, outputs: Any, batch: Batch, metrics: Mapping[str, Any]) -> None:
        for metric in metrics.values():
            metric.update(outputs, self._match_shape(outputs, batch[1]))

    def labels(self, batch: Batch) -> list[Any] | None:
        """Return each target as a number or a short list of them."""
        targets = batch[1]
        if not isinstance(targets, torch.Tensor) or targets[0].numel() > _MAX_LABEL_VALUES:
            return None
        return targets.reshape(len(targets), -1).squeeze(1).tolist()

    def count_tokens(self, batch: Batch) -> int:
        """Count the tokens under `attention_mask`, or return 0 for inputs without one."""
        inputs = batch[0]
        return int(inputs["attention_mask"].sum()) if isinstance(inputs, Mapping) and "attention_mask" in inputs else 0

    @property
    def weighs_classes(self) -> bool:
        """Whether the loss has class weights."""
        return False

    @property
    def label_smoothing(self) -> float:
        """The label smoothing that the loss itself must apply. It is 0 except in training with class weights."""
        return self._loss_smoothing if self.training else 0.0

    @property
    def differs_from_format_1(self) -> str | None:
        """How this task's results differ from those of a run in format 1, or None if they do not."""
        if self._loss_smoothing:
            return "Smoothing gave every sample a share of each class's weight. It now counts by its own class."
        return None

    def smooth_targets(self, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        """Apply label smoothing to soft targets of shape (batch, classes, ...).

        With class weights the targets are returned unchanged and the loss smooths instead. Otherwise every sample
        would take on part of a rare class's weight.
        """
        if not self.weighs_classes:
            return self._smooth_evenly(targets, smoothing)
        self._loss_smoothing = smoothing
        return targets

    def _smooth_evenly(self, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
        return super().smooth_targets(targets, smoothing)

    def _refuse_hard_loss(self) -> None:
        """Raise if `task.loss` is known to take only class indices."""
        takes_indices = isinstance(self.criterion, nn.NLLLoss | nn.MultiMarginLoss | nn.MultiLabelMarginLoss)
        if takes_indices or self.loss_option("ignore_index") not in (None, IGNORE_INDEX):
            raise InputError(
                f"It needs a 'task.loss' that takes probabilities as targets, which {self.criterion} cannot."
            )

    def custom_loss(self, outputs: torch.Tensor, targets: torch.Tensor, count: Any = None) -> Loss:
        """Call `task.loss` and convert its result to a sum, whichever reduction it has.

        Args:
            outputs: The model's outputs, of shape (batch, ...).
            targets: The targets, as `task.loss` takes them.
            count: What the loss's mean divides by. The default is the number of samples.

        Returns:
            The summed loss and its count.
        """
        assert self.criterion is not None
        value = self.criterion(map_tensors(at_least_float32, outputs), targets)
        samples = len(outputs) if isinstance(outputs, torch.Tensor) else length(targets)
        count = samples if count is None else count
        if value.ndim:
            return Loss(value.sum() / (value.numel() / max(1, samples) or 1), samples)
        if getattr(self.criterion, "reduction", "mean") == "sum":
            return Loss(value, samples)
        if isinstance(count, torch.Tensor):  # the mean over nothing is NaN
            return Loss(torch.where(count > 0, value, 0) * count, count)
        return Loss(value * count if count else outputs.sum(), count)

    def loss_option(self, name: str) -> Any:
        """Look up an option of `task.loss`, such as `ignore_index`, on the loss itself or on a loss that it holds."""
        criterion = self.criterion
        if isinstance(criterion, partial):
            return criterion.keywords.get(name)
        holders = criterion.modules() if isinstance(criterion, nn.Module) else [criterion]
        for holder in holders:
            value = getattr(holder, name, None)
            if value is not None:
                return value
        return None

    def metric_offers(self) -> dict[str, Any]:
        """Return arguments for the torchmetrics that accept them, such as `task` and `num_classes`."""
        return {}

    def metrics(self) -> dict[str, Any]:
        return {name: self._build_metric(spec) for name, spec in self._metrics.items() if spec is not None}

    def _match_shape(self, outputs: Any, labels: Any) -> Any:
        """Reshape the labels like the outputs, if `task.loss` would broadcast them.

        Broadcasting (batch,) against (batch, 1) would compare every output with every label.
        """
        loss = getattr(self.criterion, "func", self.criterion)
        broadcasts = isinstance(loss, _BROADCASTING) or loss in _BROADCASTING_FUNCTIONS
        if broadcasts and torch.is_tensor(outputs) and torch.is_tensor(labels) and labels.numel() == outputs.numel():
            return labels.reshape(outputs.shape) if labels.ndim != outputs.ndim else labels
        return labels

    def _build_metric(self, spec: Any) -> Any:
        import torchmetrics  # takes two seconds, so it is imported only when a job names a metric

        if isinstance(spec, str):
            name, arguments = self.named_metrics[spec]
            spec = partial(getattr(torchmetrics, name), **arguments)
        if isinstance(spec, torchmetrics.Metric):
            return spec
        if not callable(spec):
            raise InputError("Each of 'task.metrics' needs a _target_, such as torchmetrics.F1Score, or a short name.")
        return call_with_offers(spec, **self.metric_offers())


_LABELS_AND_TASK = {
    "single": ("one class per sample", "classification"),
    "multi": ("any number of classes per sample", "multilabel"),
    "number": ("numbers", "regression"),
    "none": ("left out", "pretraining"),
    "answers": ("answers to questions", "question_answering"),
    "captions": ("captions", "retrieval"),
    "masks": ("masks", "segmentation"),
    "boxes": ("boxes", "detection"),
}


def require_labels(info: DataInfo, wanted: str) -> None:
    """Raise `InputError` if the data declares a label type other than `wanted`."""
    label_type = info.extra.get("label_type", wanted)
    if label_type != wanted:
        _, current_task = _LABELS_AND_TASK[wanted]
        labels, matching_task = _LABELS_AND_TASK[label_type]
        raise InputError(f"The task is {current_task}, but the data's labels are {labels}. Use task={matching_task}.")


def require_outputs(outputs: Any, what: str, dimensions: int = 2) -> None:
    """Raise `InputError` unless `outputs` is a tensor with at least `dimensions` dimensions, as `what` describes."""
    if not isinstance(outputs, torch.Tensor) or outputs.ndim < dimensions:
        got = f"shape {list(outputs.shape)}" if isinstance(outputs, torch.Tensor) else f"a {type(outputs).__name__}"
        raise InputError(f"The model must return {what}, but returned {got}.")


def top_k_rows(confidences: torch.Tensor, indices: torch.Tensor, name: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """Return rows with `prediction`, `confidence`, `prediction_2` and so on, from tensors of shape (batch, k, ...)."""
    rows = []
    for sample_confidences, sample_indices in zip(confidences.tolist(), indices.tolist(), strict=True):
        row: dict[str, Any] = {}
        for place, (confidence, index) in enumerate(zip(sample_confidences, sample_indices, strict=True), start=1):
            suffix = "" if place == 1 else f"_{place}"
            row |= {f"prediction{suffix}": name(index), f"confidence{suffix}": confidence}
        rows.append(row)
    return rows


class Constant:
    """A float32 vector with a cached copy on each device.

    Its values follow from the config and the data, so it is not a buffer and no checkpoint holds it.
    """

    def __init__(self, values: list[float]) -> None:
        self._values = values
        self._copies: dict[torch.device, torch.Tensor] = {}

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the values on the device of `tensor`."""
        if tensor.device not in self._copies:
            with torch.inference_mode(False):
                self._copies[tensor.device] = torch.tensor(self._values, dtype=torch.float32, device=tensor.device)
        return self._copies[tensor.device]
