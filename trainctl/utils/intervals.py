"""95% confidence intervals of scores."""

import math
import statistics
from collections.abc import Sequence

JACKKNIFE_GROUPS = 20
"""The samples are dealt into this many groups, of which each estimate leaves one out."""

_NORMAL_QUANTILE = statistics.NormalDist().inv_cdf(0.975)
_T_QUANTILE = 2.093  # of Student's distribution with one degree of freedom less than there are groups

Interval = tuple[float, float]


def wilson(successes: int, trials: int) -> Interval:
    """Return Wilson's interval of a share, which holds for few trials and near 0 and 1 too."""
    square = _NORMAL_QUANTILE**2
    middle = (successes + square / 2) / (trials + square)
    radius = _NORMAL_QUANTILE * math.sqrt(successes * (trials - successes) / trials + square / 4) / (trials + square)
    return max(0.0, middle - radius), min(1.0, middle + radius)


def jackknife(value: float, without_each_group: Sequence[float]) -> Interval:
    """Return the interval of any score, given that score with each of the `JACKKNIFE_GROUPS` left out."""
    radius = _T_QUANTILE * math.sqrt((JACKKNIFE_GROUPS - 1) * statistics.pvariance(without_each_group))
    return value - radius, value + radius
