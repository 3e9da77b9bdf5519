"""Comparing the loss of a batch with the losses of its parts."""

import math
from collections.abc import Sequence

import torch

from trainctl.core.task import Loss

SAME_OUTPUTS_TOLERANCE = 2e-5  # where only the order of a sum differs


def as_numbers(loss: Loss) -> Loss:
    total, count = (part.item() if isinstance(part, torch.Tensor) else part for part in loss)
    return Loss(total, count)  # type: ignore[arg-type]


def agree(first: Sequence[Loss | None], second: Sequence[Loss | None], tolerance: float) -> bool:
    """Return whether two sets of losses give the same mean. A failed or non-finite one agrees only with another."""
    first_mean = _mean(first)
    second_mean = _mean(second)
    if not math.isfinite(first_mean) or not math.isfinite(second_mean):
        return math.isfinite(first_mean) == math.isfinite(second_mean)
    return math.isclose(first_mean, second_mean, rel_tol=tolerance, abs_tol=1e-9)


def is_mean_of(whole: Loss, parts: Sequence[Loss | None]) -> bool:
    """Return whether the parts' counts add up to the whole's, while their sums average to its sum."""
    known = [part for part in parts if part is not None and part.count]
    if len(known) < 2 or not math.isclose(sum(float(part.count) for part in known), float(whole.count)):
        return False
    average = sum(float(part.sum) * float(part.count) for part in known) / float(whole.count)
    return math.isclose(average, float(whole.sum), rel_tol=SAME_OUTPUTS_TOLERANCE)


def _mean(losses: Sequence[Loss | None]) -> float:
    known = [loss for loss in losses if loss is not None]
    if len(known) < len(losses):
        return math.nan
    return sum(float(loss.sum) for loss in known) / (sum(float(loss.count) for loss in known) or 1)
