"""Scoring a run's validation samples one by one, for the test of `trainctl compare`.

    python -m trainctl.runner.sample_scores RUN METRIC OUTPUT.json [--trust]

It runs in a process of its own, since two runs may come from projects whose modules have the same names.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.core.data import DataModule
from trainctl.core.draws import address
from trainctl.engine.by_sample import ScoredBatch, evaluate_by_sample
from trainctl.engine.metrics import MetricSet
from trainctl.engine.setup import PreparedJob
from trainctl.runner.evaluate import trained_job
from trainctl.runner.evaluation_job import plan_evaluation
from trainctl.utils.errors import InputError, TrainctlError
from trainctl.utils.intervals import JACKKNIFE_GROUPS
from trainctl.utils.messages import only_warnings


def sample_scores(run: str, metric: str, trust: bool) -> dict[str, Any]:
    """Return what is needed to resample a metric, such as `val/accuracy`, of a run's best checkpoint.

    The result has the `value`, and the `fingerprint` of the split. A mean over samples also has each sample's `totals`
    and `counts`. Any other metric has its `jackknife`: its value without each group of the samples. Samples are in the
    order of their contents where that is known, so that two runs' are paired even if their files were reordered.
    """
    split, _, name = metric.partition("/")
    config, plan = plan_evaluation(run, [], split, trust, [])
    with trained_job(config, plan) as (prepared, _):
        if not prepared.state.task.measures_samples_apart:
            raise InputError("Its task's metrics depend on the whole split, so they cannot be resampled.")
        recorder = _Recorder(prepared, split, name)
        value = evaluate_by_sample(prepared, split, recorder.visit).get(metric)
        if value is None:
            raise InputError(f"Its evaluation gives no {metric}.")
        return {"value": value, "fingerprint": _fingerprint(prepared.job.data, split), **recorder.result()}


def _fingerprint(data: DataModule, split: str) -> str:
    """Return the split's digest. A dataset that has none is known by the samples that were held out of it, if any."""
    digest = data.info.fingerprints.get(split)
    return digest if isinstance(digest, str) else f"held {address(*(row['input'] for row in data.holdout_rows()))}"


class _Recorder:
    """Measures each sample by itself, with the metrics of its group."""

    def __init__(self, prepared: PreparedJob, split: str, name: str) -> None:
        self._prepared = prepared
        self._task = prepared.state.task
        self._name = name
        hashes = getattr(prepared.job.data.datasets[split], "input_hashes", None)
        self._places = np.argsort(np.argsort(hashes(), kind="stable")) if hashes else None
        self._groups = [MetricSet(self._task, prepared.strategy) for _ in range(JACKKNIFE_GROUPS)]
        self._logged: dict[int, dict[str, list[float]]] = {}  # by place and name, a total and its count

    def visit(self, scored: ScoredBatch) -> None:
        averages = self._task.averages
        for row, index in enumerate(scored.indices):
            place = index if self._places is None else int(self._places[index])
            outputs, sample = scored.sample(row)
            logged = self._logged[place] = {}
            with averages.discarding():
                mark = averages.mark()
                with scored.state.autocast():
                    self._task.log("loss", *self._task.loss(outputs, sample))
                self._groups[place % JACKKNIFE_GROUPS].update(outputs, sample)
                for entry in averages.entries(mark):
                    sums = logged.setdefault(entry.name, [0.0, 0.0])
                    sums[0] += float(entry.total)
                    sums[1] += float(entry.count)

    def result(self) -> dict[str, Any]:
        samples = [self._logged[place] for place in sorted(self._logged)]
        if len(samples) < JACKKNIFE_GROUPS:
            raise InputError(f"The test needs {JACKKNIFE_GROUPS} validation samples, and it has {len(samples)}.")
        if any(self._name in logged for logged in samples) and self._name not in self._task.derived(_means(samples)):
            totals, counts = zip(*(logged.get(self._name, (0.0, 0.0)) for logged in samples), strict=True)
            return {"samples": len(samples), "totals": totals, "counts": counts}
        return {"samples": len(samples), "jackknife": [self._without(group) for group in range(JACKKNIFE_GROUPS)]}

    def _without(self, group: int) -> float | None:
        metrics = MetricSet(self._task, self._prepared.strategy)
        metrics.merge([kept.state_dict() for index, kept in enumerate(self._groups) if index != group])
        values = _means([logged for place, logged in self._logged.items() if place % JACKKNIFE_GROUPS != group])
        values |= metrics.take()
        return (values | self._task.derived(values)).get(self._name)


def _means(samples: list[dict[str, list[float]]]) -> dict[str, float]:
    names = {name for logged in samples for name in logged}
    sums = {name: np.sum([logged[name] for logged in samples if name in logged], axis=0) for name in names}
    return {name: float(total / count) if count else float("nan") for name, (total, count) in sums.items()}


def main(run: str, metric: str, output: str, *flags: str) -> None:
    """Write the result of `sample_scores` as JSON, or else the `error` that a user can act on."""
    try:
        with only_warnings():
            result = sample_scores(run, metric, "--trust" in flags)
    except TrainctlError as error:
        result = {"error": str(error)}
    Path(output).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
