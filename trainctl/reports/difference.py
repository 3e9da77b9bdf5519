"""Whether two runs on the same validation samples differ by more than chance."""

import json
import math
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trainctl.reports.tables import format_score
from trainctl.storage.locate import best_checkpoint
from trainctl.storage.results import RunResult
from trainctl.utils.errors import InputError
from trainctl.utils.intervals import Interval, jackknife
from trainctl.utils.messages import log
from trainctl.utils.text import printable

RESAMPLES = 10_000
_DRAWS_AT_ONCE = 4_000_000


@dataclass
class Difference:
    """One run's score less another's, with its 95% interval.

    Attributes:
        runs: The names of the two, in that order.
        metric: The score's name.
        value: The difference.
        interval: Where it would lie on other samples of the same kind. It does not cover another training seed.
        samples: The number of validation samples.
        method: The bootstrap serves for a mean over samples, and the jackknife for any other metric.
    """

    runs: tuple[str, str]
    metric: str
    value: float
    interval: Interval
    samples: int
    method: Literal["paired bootstrap", "paired jackknife"]

    @property
    def exceeds_chance(self) -> bool:
        low, high = self.interval
        return low > 0 or high < 0

    def __str__(self) -> str:
        first, second = map(printable, self.runs)
        low, high = map(format_score, self.interval)
        verdict = "more than chance" if self.exceeds_chance else "no more than chance"
        return (
            f"{first} and {second} differ by {verdict}: {format_score(self.value)} in {printable(self.metric)}, with a "
            f"95% interval of {low} to {high} ({self.method} over {self.samples:,} samples)."
        )


def paired_difference(first: RunResult, second: RunResult, trust: bool) -> Difference:
    """Evaluate the two runs' best checkpoints on each validation sample, and resample those.

    Raises:
        InputError: If the runs cannot be tested, with the reason.
    """
    metric = first.metric
    if metric is None or metric != second.metric or not metric.startswith("val"):
        raise InputError("they do not monitor the same validation metric.")
    if first.data != second.data or first.validation.digest != second.validation.digest:
        raise InputError("their validation samples differ.")
    for result in (first, second):
        best_checkpoint(result.folder)  # which is quicker to find lacking here
    log.info(f"Scoring both runs sample by sample, to test their difference in {metric}. --no-test skips this.")
    one, other = (_sample_scores(result, metric, trust) for result in (first, second))
    if one["samples"] != other["samples"] or one["fingerprint"] != other["fingerprint"]:
        raise InputError("their validation samples differ.")
    value = one["value"] - other["value"]
    if not math.isfinite(value) or ("totals" in one) != ("totals" in other):
        raise InputError(f"their values of {metric} cannot be subtracted.")
    names = (first.name, second.name)
    if "totals" in one:
        return Difference(names, metric, value, _bootstrap(one, other), one["samples"], "paired bootstrap")
    if None in one["jackknife"] + other["jackknife"]:
        raise InputError(f"{metric} rests on too few samples.")
    differences = [left - right for left, right in zip(one["jackknife"], other["jackknife"], strict=True)]
    return Difference(names, metric, value, jackknife(value, differences), one["samples"], "paired jackknife")


def _sample_scores(result: RunResult, metric: str, trust: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="trainctl-compare-") as folder:
        output = Path(folder, "scores.json")
        command = [sys.executable, "-P", "-m", "trainctl.runner.sample_scores", str(result.folder), metric, str(output)]
        done = subprocess.run(
            [*command, *["--trust"] * trust], capture_output=True, text=True, errors="replace", check=False
        )
        last_line = done.stderr.strip().rpartition("\n")[2]
        scores = json.loads(output.read_text()) if output.exists() else {"error": last_line or "its process ended."}
    if "error" in scores:
        raise InputError(f"{result.name} cannot be tested. {scores['error']}")
    return scores


def _bootstrap(one: dict[str, Any], other: dict[str, Any]) -> Interval:
    """Return the percentile interval of the difference of two means, with the same samples drawn for both."""
    import numpy as np

    rng = np.random.default_rng(0)
    samples = one["samples"]
    table = np.array([one["totals"], one["counts"], other["totals"], other["counts"]]).T
    # Drawing samples is drawing how often each distinct row occurs, and an accuracy has only four such rows.
    distinct, occurrences = np.unique(table, axis=0, return_counts=True)
    at_once = max(1, _DRAWS_AT_ONCE // len(distinct))
    sizes = [min(at_once, RESAMPLES - start) for start in range(0, RESAMPLES, at_once)]
    sums = np.concatenate([rng.multinomial(samples, occurrences / samples, size) @ distinct for size in sizes])
    sums = sums[(sums[:, 1] > 0) & (sums[:, 3] > 0)]
    low, high = np.percentile(sums[:, 0] / sums[:, 1] - sums[:, 2] / sums[:, 3], [2.5, 97.5]).tolist()
    return low, high
