"""Binary cross-entropy as the loss of single-label classification."""

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.schema import Fraction
from trainctl.utils.errors import InputError


class BinaryCrossEntropy(nn.Module):
    """A `task.loss` that asks of each class by itself whether the sample has it (arXiv 2110.00476).

    `Classification` gives it one-hot targets, or the mixed or smoothed ones. Predictions stay a softmax of the logits.

    Args:
        sum_classes: Sum over the classes, as Composer does, and do not average over them, as timm does by default.
            The gradient is then as many times larger as there are classes.
        target_threshold: Targets above this become 1, and the others 0, so that a mixed image counts fully for both
            its classes. That undoes label smoothing. None leaves the targets as they are.
    """

    def __init__(self, sum_classes: bool = False, target_threshold: Fraction | None = None) -> None:
        super().__init__()
        if target_threshold == 1:
            raise InputError("'task.loss.target_threshold' must be below 1, or no target would be above it.")
        self.sum_classes = sum_classes
        self.target_threshold = target_threshold

    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return losses of shape (batch, ...), from logits and probabilities of shape (batch, classes, ...)."""
        if self.target_threshold is not None:
            targets = targets > self.target_threshold
        losses = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
        return losses.sum(1) if self.sum_classes else losses.mean(1)
