"""The task of answering a question about an image."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainctl.core.batch import Batch
from trainctl.core.info import DataInfo
from trainctl.core.outputs import OutputSpec, Submission
from trainctl.core.task import Loss, Task
from trainctl.tasks.supervised.base import require_outputs, top_k_rows
from trainctl.utils.errors import InputError

_UNLISTED = "(not in the list of answers)"
_SUBMISSION = Submission(
    {"question_id": "question_id", "answer": "prediction"}, "json", "one of VQAv2's files of questions"
)


class QuestionAnswering(Task):
    """Visual question answering, with a binary cross-entropy for each listed answer and VQA's soft accuracy.

    The second part of a batch has the indices of each question's listed `answers`, their training `targets` and their
    `scores`, all of shape (batch, width) and padded with zeros, and the answer `types`, of shape (batch,).

    Args:
        model: Maps an image and a question to logits of shape (batch, answers).
        train_metrics: Whether to compute the accuracy on training batches too.
        label_type: What the data's labels are, which trainctl supplies.
    """

    monitor = ("val/accuracy", "max")
    loss_decomposes = True
    takes_bare_inputs = True

    def __init__(self, model: nn.Module, train_metrics: bool = False, label_type: str | None = None) -> None:
        super().__init__(model)
        if label_type != "answers":
            raise InputError("task=question_answering needs questions with answers, as from data=questions.")
        self.train_metrics = train_metrics
        self.answers: list[str] = []

    def setup(self, info: DataInfo, outputs: Any) -> None:
        self.answers = info.classes or []
        if outputs is not None:
            require_outputs(outputs, "logits of shape (batch, answers)")
            if outputs.shape[1] != len(self.answers):
                raise InputError(
                    f"The model has {outputs.shape[1]} outputs, but there are {len(self.answers)} answers."
                )

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits, of shape (batch, answers)."""
        outputs = self.model(**batch[0])
        return getattr(outputs, "logits", outputs)

    def loss(self, outputs: Tensor, batch: Batch) -> Loss:
        """Sum the cross-entropy over the answers and the questions. Its count is that of the questions."""
        logits = outputs.float()
        # Against a target t, the cross-entropy is softplus(logit) - t * logit, and only the given answers have a t.
        given = logits.gather(1, batch[1]["answers"]) * batch[1]["targets"]
        return Loss(F.softplus(logits).sum() - given.sum(), len(logits))

    def metrics(self) -> dict[str, Any]:
        from trainctl.tasks.question_answering.accuracy import AccuracyByType  # `predict` needs no torchmetrics

        return {"accuracy": AccuracyByType()}

    def measure(self, outputs: Tensor, batch: Batch, metrics: Mapping[str, Any]) -> None:
        """Score the answer with the highest logit. A question without a listed answer scores 0."""
        is_chosen = batch[1]["answers"] == outputs.argmax(1, keepdim=True)
        scores = (batch[1]["scores"] * is_chosen).sum(1)
        self.log("accuracy", scores.sum(), len(scores))
        metrics["accuracy"].update(scores, batch[1]["types"])

    def labels(self, batch: Batch) -> list[Any]:
        """Return each question's listed answers, the best first."""
        rows = zip(batch[1]["targets"].tolist(), batch[1]["answers"].tolist(), strict=True)
        ranked = (sorted(zip(targets, indices, strict=True), reverse=True) for targets, indices in rows)
        return [[self.answers[index] for target, index in entries if target] or [_UNLISTED] for entries in ranked]

    def count_tokens(self, batch: Batch) -> int:
        return int(batch[0]["attention_mask"].sum())

    def predict(self, outputs: Tensor, top_k: int = 1) -> list[dict[str, Any]]:
        """Return each question's `top_k` answers. A confidence is the answer's expected score."""
        # The sort is stable, so that a tie goes to the answer that `measure` scores.
        logits, order = outputs.float().sort(dim=1, descending=True, stable=True)
        return top_k_rows(torch.sigmoid(logits[:, :top_k]), order[:, :top_k], self.answers.__getitem__)

    def output_spec(self) -> OutputSpec:
        return OutputSpec("classes", self.answers, "sigmoid", submission=_SUBMISSION)
