"""The sample-averaged F1 score, which torchmetrics lacks."""

import torch
from torchmetrics import MeanMetric

from trainctl.core.schema import Fraction


class SamplesF1(MeanMetric):
    """The F1 score of each sample's labels, averaged over the samples, as scikit-learn's `average="samples"`.

    A sample with no true and no predicted label scores 0.

    Args:
        threshold: The probability above which a label is predicted.
    """

    higher_is_better = True  # type: ignore[assignment]

    def __init__(self, threshold: Fraction = 0.5) -> None:
        super().__init__(nan_strategy="disable")  # checking for NaN would wait for the device
        self.threshold = threshold

    def update(self, probabilities: torch.Tensor, targets: torch.Tensor) -> None:  # type: ignore[override]
        """Add a batch of probabilities and 0/1 targets, both of shape (batch, classes)."""
        predicted = probabilities > self.threshold
        true = targets > 0
        super().update(2 * (predicted & true).sum(1) / (predicted.sum(1) + true.sum(1)).clamp(min=1))
