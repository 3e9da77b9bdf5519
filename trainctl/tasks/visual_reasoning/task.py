"""The task of classifying a sentence about two images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from trainctl.core.batch import Batch
from trainctl.core.outputs import OutputSpec, Submission
from trainctl.tasks.supervised.class_weights import ClassWeights
from trainctl.tasks.supervised.classification import Classification
from trainctl.utils.calling import Deferred
from trainctl.utils.errors import InputError

_SENTENCES = "sentence_ids"
_CONSISTENCY = "consistency"
_SUBMISSION = Submission({"identifier": "identifier", "label": "prediction"}, "csv", "one of NLVR2's files")


class VisualReasoning(Classification):
    """Classification of a sentence with two images, which also measures the consistency.

    Args:
        model: Takes `pixel_values` of shape (batch, 2, channels, height, width) with the text, and gives logits.
        metrics: Metrics besides accuracy and consistency, as for `Classification`.
        train_metrics: Whether to compute the metrics on training batches too.
        class_weights: Weights in the loss: a list by class index, a dict by class name, or "balanced".
    """

    predict_options = ()

    def __init__(
        self,
        model: nn.Module,
        metrics: Deferred = None,
        train_metrics: bool = False,
        class_weights: ClassWeights = None,
    ) -> None:
        super().__init__(model, metrics=metrics, train_metrics=train_metrics, class_weights=class_weights)

    def forward(self, batch: Batch) -> Any:
        """Return the logits, of shape (batch, classes)."""
        inputs, targets = batch
        if not isinstance(inputs, Mapping) or (targets is not None and _SENTENCES not in inputs):
            raise InputError("task=visual_reasoning needs sentences about two images, as from data=image_pairs.")
        return super().forward(({name: value for name, value in inputs.items() if name != _SENTENCES}, targets))

    def metrics(self) -> dict[str, Any]:
        from trainctl.tasks.visual_reasoning.consistency import Consistency  # `predict` needs no torchmetrics

        return super().metrics() | {_CONSISTENCY: Consistency()}

    def measure(self, outputs: Tensor, batch: Batch, metrics: Mapping[str, Any]) -> None:
        super().measure(outputs, batch, {name: metric for name, metric in metrics.items() if name != _CONSISTENCY})
        correct = outputs.argmax(1) == self.scored_targets(outputs, batch)
        metrics[_CONSISTENCY].update(correct, batch[0][_SENTENCES])

    def output_spec(self) -> OutputSpec:
        return replace(super().output_spec(), submission=_SUBMISSION)
