"""How runs turned out, best first, and the means of those that differ only in seed or fold."""

import math
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainctl.reports.record import Record, Trial, read_note
from trainctl.storage.run import SWEEP_LOCK, is_live, read_summary, store_of

HELD_OUT = "held_out"
"""The column that names a fold's group, where each group is a fold."""

REPEATS = ("seed", "data.fold", HELD_OUT)
"""Runs that differ only in these are repeats of one experiment."""

PRUNED = "pruned"
"""How the `stop_reason` of a pruned trial begins."""

ENDED = ("finished", "pruned", "diverged")
"""There is no more to learn from a trial with such a status."""

_DIVERGED = re.compile(r"The loss (is (nan|-?inf)|was not finite)\b")


@dataclass
class Result:
    name: str
    folder: Path
    status: str  # pending, running, stopped, killed, failed, or one of ENDED
    values: dict[str, Any] = field(default_factory=dict)  # what tells it from the others, by config key
    metric: str | None = None
    mode: str = "min"
    best: float | None = None
    step: int | None = None  # of the best
    error: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest of each


@dataclass
class Mean:
    values: dict[str, Any]
    results: list[Result]  # best first

    @property
    def scores(self) -> list[float]:
        return [each.best for each in self.results if each.status == "finished" and each.best is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def deviation(self) -> float | None:
        """Of the sample."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


def read_run(folder: Path, name: str) -> Result:
    summary = read_summary(folder) or {"status": "pending"}
    metrics, best = (found if isinstance(found := summary.get(key), dict) else {} for key in ("metrics", "best"))
    result = Result(name, folder, str(summary["status"]), error=summary.get("error"), metrics=metrics)
    if not best and result.status == "finished":  # with nothing monitored, best means last
        best = {"metric": "train/loss", "value": metrics.get("train/loss"), "step": summary.get("step")}
    if best and summary.get("format") == 1 and _picked_by_test_split(folder, best):
        best = best | {"value": metrics.get(best["metric"]), "step": summary.get("step")}
    if result.status == "running" and not is_live(folder, summary):
        result.status = "killed"
    if isinstance(value := best.get("value"), int | float) and math.isfinite(value):
        result.metric, result.mode = str(best.get("metric")), str(best.get("mode", "min"))
        result.best, result.step = value, best.get("step")
    if result.status == "finished" and str(summary.get("stop_reason")).startswith(PRUNED):
        result.status = "pruned"
    return result


def read_trial(folder: Path, record: Record, trial: Trial) -> Result:
    result = read_run(folder / trial.name, trial.name)
    result.values = dict(trial.values)
    if (note := read_note(folder, trial.name)).get("status") not in (None, "finished"):
        result.status, result.error = str(note["status"]), note.get("error")
        # The sweep says so from the start of the trial's process, which ends with it.
        if result.status == "running" and not record.launcher and not is_live(folder, {}, SWEEP_LOCK):
            result.status = "running" if is_live(folder / trial.name, {}) else "killed"
    # In a search, finding where training breaks down is a result.
    if record.kind == "tune" and result.status == "failed" and _DIVERGED.match(str(result.error)):
        result.status = "diverged"
    return result


def read_trials(folder: Path, record: Record) -> list[Result]:
    return ranked([read_trial(folder, record, trial) for trial in record.trials])


def ranked(results: list[Result]) -> list[Result]:
    """Finished runs first, since the others' scores are not final. Ties keep their order."""
    return sorted(results, key=lambda each: (each.status != "finished", *_merit(each, each.best)))


def metrics_of(results: list[Result]) -> list[str]:
    """More than one means that the results have no single order."""
    return list(dict.fromkeys(each.metric for each in results if each.metric))


def columns_of(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(key for each in sorted(results, key=lambda each: each.name) for key in each.values))


def means(results: list[Result]) -> list[Mean]:
    """Best first, and those that lack a repeat after those that are whole. Empty if nothing was repeated."""
    groups: dict[str, Mean] = {}
    for result in ranked(results):
        shared = {key: value for key, value in result.values.items() if key not in REPEATS}
        groups.setdefault(repr(sorted(shared.items())), Mean(shared, [])).results.append(result)
    if not any(len({repr(each.values) for each in group.results}) > 1 for group in groups.values()):
        return []
    whole = [group for group in groups.values() if len(metrics_of(group.results)) <= 1]
    return sorted(whole, key=lambda it: (len(it.scores) < len(it.results), *_merit(it.results[0], it.mean)))


def _picked_by_test_split(folder: Path, best: dict[str, Any]) -> bool:
    info = store_of(folder, {}).newest_info()
    return info is not None and info.val_is_test and str(best.get("metric")).startswith("val")


def _merit(result: Result, score: float | None) -> tuple[bool, str, float]:
    return score is None, result.metric or "", (score or 0) * (-1 if result.mode == "max" else 1)
