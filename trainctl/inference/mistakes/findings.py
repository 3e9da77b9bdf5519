"""What is said of one sample: its input, its label, the prediction and the loss."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainctl.core.generative import GenerativeTask
from trainctl.core.task import Task
from trainctl.data.image.overlays import summary
from trainctl.engine.by_sample import ScoredBatch


class Finding(NamedTuple):
    """One sample's result.

    Attributes:
        shown: The columns that tell the sample from the others. The first is `input`.
        label: Its label as a person would write it, or None if the task does not say.
        predicted: Its row of `Task.predict`. It is empty for a task that writes text or predicts nothing.
        prediction: That row in short.
        loss: Its loss, or None if it has no target.
    """

    shown: dict[str, Any]
    label: Any
    predicted: dict[str, Any]
    prediction: Any
    loss: float | None

    @property
    def badness(self) -> float:
        """What sorts the worst samples first. A loss that is NaN is the worst, and none at all the best."""
        if self.loss is None:
            return -math.inf
        return math.inf if math.isnan(self.loss) else self.loss

    def row(self) -> dict[str, Any]:
        """Return the sample's row in the table of `--samples`."""
        confidence = self.predicted.get("confidence")
        return self.shown | {
            "label": self.label,
            "prediction": self.prediction,
            "confidence": confidence,
            "loss": self.loss,
        }


def findings_in(scored: ScoredBatch, shown: list[dict[str, Any]]) -> Iterator[Finding]:
    """Yield a finding for each sample, given the columns that name them."""
    task = scored.state.task
    count = len(shown)
    labels = task.labels(scored.batch) or [None] * count
    outputs = task.output_spec()
    predictions = _predictions(task, scored)
    for columns, label, predicted, loss in zip(shown, labels, predictions, scored.losses, strict=True):
        prediction = summary(predicted, outputs) if outputs.is_drawn else predicted.get("prediction")
        yield Finding(columns, label, predicted, prediction, loss)


def _predictions(task: Task, scored: ScoredBatch) -> list[dict[str, Any]]:
    """A task that writes text would need a pass for each token, so it is judged by its loss alone."""
    can_predict = task.predicts and scored.state.info.predicts_from != "nothing"
    if isinstance(task, GenerativeTask) or not can_predict:
        return [{} for _ in scored.indices]
    return task.predict(scored.outputs)
