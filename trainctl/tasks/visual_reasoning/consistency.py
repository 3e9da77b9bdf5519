"""NLVR2's consistency."""

import torch
from torch import Tensor
from torchmetrics import Metric


class Consistency(Metric):
    """The share of the sentences that are judged rightly on all their pairs of images."""

    higher_is_better = True
    sentences: list[Tensor]
    correct: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sentences", [], "cat")
        self.add_state("correct", [], "cat")

    def update(self, correct: Tensor, sentences: Tensor) -> None:
        """Record whether samples were judged rightly, and the numbers of their sentences, each of shape (batch,)."""
        self.correct.append(correct)
        self.sentences.append(sentences)

    def compute(self) -> float:
        sentences = torch.cat(self.sentences).tolist()
        correct = torch.cat(self.correct).tolist()
        failed = {sentence for sentence, is_correct in zip(sentences, correct, strict=True) if not is_correct}
        return 1 - len(failed) / len(set(sentences))
