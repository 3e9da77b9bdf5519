"""The accuracy for each type of answer."""

import torch
from torch import Tensor
from torchmetrics import Metric

from trainctl.data.questions.answers import ANSWER_TYPES


class AccuracyByType(Metric):
    """The mean score of the questions of each answer type. A type without questions is left out."""

    higher_is_better = True
    totals: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("totals", torch.zeros(len(ANSWER_TYPES)), "sum")
        self.add_state("counts", torch.zeros(len(ANSWER_TYPES), dtype=torch.int64), "sum")

    def update(self, scores: Tensor, types: Tensor) -> None:
        """Count questions, given their scores and the indices of their types, each of shape (batch,)."""
        is_of_type = types[:, None] == torch.arange(len(ANSWER_TYPES), device=types.device)
        self.totals += (scores[:, None] * is_of_type).sum(0)
        self.counts += is_of_type.sum(0)

    def compute(self) -> dict[str, Tensor]:
        entries = zip(ANSWER_TYPES, self.totals, self.counts, strict=True)
        return {name.replace("/", "_"): total / count for name, total, count in entries if count}
