"""The F1 of each sample's labels, averaged over the samples. torchmetrics has no such average."""

import torch
from torchmetrics import MeanMetric

from trainctl.core.schema import Fraction


class SamplesF1(MeanMetric):
    """scikit-learn's `average="samples"`: a sample with no true and no predicted label scores 0."""

    higher_is_better = True  # type: ignore[assignment]

    def __init__(self, threshold: Fraction = 0.5) -> None:
        super().__init__(nan_strategy="disable")  # looking for them would wait for the device
        self.threshold = threshold

    def update(self, probabilities: torch.Tensor, targets: torch.Tensor) -> None:  # type: ignore[override]
        predicted, true = probabilities > self.threshold, targets > 0
        super().update(2 * (predicted & true).sum(1) / (predicted.sum(1) + true.sum(1)).clamp(min=1))
