"""The results of runs: reading them, ranking them, and averaging those that differ only in seed or fold."""

import math
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainctl.storage.run import SWEEP_LOCK, is_live, read_summary, store_of
from trainctl.storage.sweep import SweepRecord, Trial, read_trial_status

HELD_OUT = "held_out"
"""The column that names a fold's group, where each group is a fold."""

REPEATS = ("seed", "data.fold", HELD_OUT)
"""Runs that differ only in these are repeats of one experiment."""

PRUNED = "pruned"
"""How the `stop_reason` of a pruned trial begins."""

ENDED = ("finished", "pruned", "diverged")
"""The final statuses. A trial with one of these is not run again."""

_DIVERGED = re.compile(r"The loss (is (nan|-?inf)|was not finite)\b")


@dataclass
class Validation:
    """What a run's summary says of the samples that it was scored on. What is not known is empty.

    Attributes:
        digest: Of all their contents.
        signature: For a dataset without a digest, a hash of its size and of a few of its samples.
        held_out_of: For a hold-out, a digest of the data that it was taken from, or `unknown`.
        part: How many of them were scored, if not all were.
    """

    digest: str = ""
    signature: str = ""
    held_out_of: str = ""
    part: str = ""


@dataclass
class RunResult:
    """The status and metrics of one run or trial."""

    name: str
    folder: Path
    status: str  # pending, running, stopped, killed, failed, or one of ENDED
    values: dict[str, Any] = field(default_factory=dict)  # what distinguishes it from the others, by config key
    metric: str | None = None  # the monitored metric
    mode: str = "min"
    best: float | None = None
    step: int | None = None  # the step of `best`
    error: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest value of each metric
    validation: Validation = field(default_factory=Validation)
    data: int = 1  # the same for runs whose scores can be compared


@dataclass
class RepeatGroup:
    """Runs that differ only in seed or fold."""

    values: dict[str, Any]  # the config values that they share
    results: list[RunResult]  # best first

    @property
    def scores(self) -> list[float]:
        """The best value of each finished run."""
        return [result.best for result in self.results if result.status == "finished" and result.best is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def std(self) -> float | None:
        """The sample standard deviation of the scores."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


def read_run(folder: Path, name: str) -> RunResult:
    """Read a run's result from its summary. A run without a summary is pending."""
    summary = read_summary(folder) or {"status": "pending"}
    metrics = _dict_at(summary, "metrics")
    best = _dict_at(summary, "best")
    result = RunResult(name, folder, str(summary["status"]), error=summary.get("error"), metrics=metrics)
    recorded = _dict_at(summary, "validation")
    result.validation = Validation(
        **{key: str(recorded[key]) for key in Validation.__annotations__ if recorded.get(key)}
    )
    if not best and result.status == "finished":  # with nothing monitored, best means last
        best = {"metric": "train/loss", "value": metrics.get("train/loss"), "step": summary.get("step")}
    if best and summary.get("format") == 1 and _picked_by_test_split(folder, best):
        best = best | {"value": metrics.get(best["metric"]), "step": summary.get("step")}
    if result.status == "running" and not is_live(folder, summary):
        result.status = "killed"
    value = best.get("value")
    if isinstance(value, int | float) and math.isfinite(value):
        result.metric = str(best.get("metric"))
        result.mode = str(best.get("mode", "min"))
        result.best = value
        result.step = best.get("step")
    if result.status == "finished" and str(summary.get("stop_reason")).startswith(PRUNED):
        result.status = "pruned"
    return result


def read_trial(folder: Path, record: SweepRecord, trial: Trial) -> RunResult:
    """Read a trial's result from its run's summary and from its status file in the sweep's `folder`."""
    result = read_run(folder / trial.name, trial.name)
    result.values = dict(trial.values)
    reported = read_trial_status(folder, trial.name)
    if reported.get("status") not in (None, "finished"):
        result.status = str(reported["status"])
        result.error = reported.get("error")
        # The status is "running" from the start of the trial's process, and that process ends with the sweep's.
        if result.status == "running" and not record.launcher and not is_live(folder, {}, SWEEP_LOCK):
            result.status = "running" if is_live(folder / trial.name, {}) else "killed"
    # In a search, finding where training diverges is a result and not a failure.
    if record.kind == "tune" and result.status == "failed" and _DIVERGED.match(str(result.error)):
        result.status = "diverged"
    return result


def read_trials(folder: Path, record: SweepRecord) -> list[RunResult]:
    """Read the results of all of a sweep's trials, best first."""
    return ranked([read_trial(folder, record, trial) for trial in record.trials])


def ranked(results: list[RunResult]) -> list[RunResult]:
    """Sort results best first. Ties keep their order.

    Finished runs come before all others, whose scores are not final.
    """
    return sorted(results, key=lambda result: (result.status != "finished", *_score_order(result, result.best)))


def winner(results: list[RunResult]) -> RunResult | None:
    """Return the best finished run of the ranked `results`, or None if there is no single best.

    With repeats, it is the best run of the group with the best mean.
    """
    if len(monitored_metrics(results)) != 1 or has_unrelated_data(results):
        return None
    groups = repeat_groups(results)
    first = groups[0].results[0] if groups else results[0]
    return first if first.status == "finished" and first.best is not None else None


def monitored_metrics(results: list[RunResult]) -> list[str]:
    """Return the metrics that the runs monitor. With more than one, the runs have no single ranking."""
    return list(dict.fromkeys(result.metric for result in results if result.metric))


def has_unrelated_data(results: list[RunResult]) -> bool:
    """Return whether some of the runs were scored on other data than the rest, so that they have no single ranking."""
    return len({result.data for result in results if result.metric}) > 1


def key_columns(results: list[RunResult]) -> list[str]:
    """Return the config keys that distinguish the runs, in an order that does not depend on the ranking."""
    by_name = sorted(results, key=lambda result: result.name)
    return list(dict.fromkeys(key for result in by_name for key in result.values))


def repeat_groups(results: list[RunResult]) -> list[RepeatGroup]:
    """Group the runs that differ only in seed or fold, best mean first.

    Groups with an unfinished run come after complete ones. The list is empty if nothing was repeated.
    """
    groups: dict[str, RepeatGroup] = {}
    for result in ranked(results):
        shared = {key: value for key, value in result.values.items() if key not in REPEATS}
        groups.setdefault(repr((result.data, sorted(shared.items()))), RepeatGroup(shared, [])).results.append(result)
    if not any(_has_repeats(group) for group in groups.values()):
        return []
    comparable = [group for group in groups.values() if len(monitored_metrics(group.results)) <= 1]
    return sorted(comparable, key=_group_order)


def _dict_at(summary: dict[str, Any], key: str) -> dict[str, Any]:
    value = summary.get(key)
    return value if isinstance(value, dict) else {}


def _picked_by_test_split(folder: Path, best: dict[str, Any]) -> bool:
    info = store_of(folder, {}).newest_info()
    return info is not None and info.val_is_test and str(best.get("metric")).startswith("val")


def _has_repeats(group: RepeatGroup) -> bool:
    return len({repr(result.values) for result in group.results}) > 1


def _group_order(group: RepeatGroup) -> tuple[bool, bool, int, str, float]:
    incomplete = len(group.scores) < len(group.results)
    return incomplete, *_score_order(group.results[0], group.mean)


def _score_order(result: RunResult, score: float | None) -> tuple[bool, int, str, float]:
    """Return a sort key that keeps comparable runs together, best first, and puts missing scores last."""
    sign = -1 if result.mode == "max" else 1
    return score is None, result.data, result.metric or "", sign * (score or 0)
