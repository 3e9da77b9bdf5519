"""Runs side by side: their scores, and the config keys in which they differ."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainctl.config.groups import Config, flatten
from trainctl.core.schema import absolute
from trainctl.reports.difference import Difference
from trainctl.reports.related import number_data
from trainctl.reports.tables import MAX_KEY_COLUMNS, ReportTable, format_value, means_table, ranking_table, results_csv
from trainctl.storage.files import reachable, to_json
from trainctl.storage.locate import read_config
from trainctl.storage.results import (
    RunResult,
    has_unrelated_data,
    key_columns,
    ranked,
    read_run,
    read_trial,
    repeat_groups,
)
from trainctl.storage.run import is_run
from trainctl.storage.sweep import is_sweep, read_record
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

MAX_RUNS = 5000
# Where a run is, how it was started, and how it is labelled.
_IGNORED_KEYS = ("output_dir", "project_dir", "checkpoint.dir", "sweep.", "tags", "note")
_MAX_METRIC_COLUMNS = 4


@dataclass
class Comparison:
    """Ranked runs and their configs."""

    results: list[RunResult]  # ranked; the `values` of each are the keys that differ
    configs: list[Config] = field(default_factory=list)
    difference: Difference | None = None  # between two runs, once it has been tested

    def remarks(self) -> list[str]:
        """Return the sentences that go below the tables."""
        if has_unrelated_data(self.results):
            return ["The runs were scored on different data, so each is ranked only among those with its number."]
        return [str(self.difference)] if self.difference else []

    def metrics(self) -> list[str]:
        """Return the names of the runs' latest metrics: test, then validation, then training."""
        names = dict.fromkeys(name for result in self.results for name in result.metrics)
        return [name for prefix in ("test", "val", "train/") for name in names if name.startswith(prefix)]

    def metric_columns(self) -> list[str]:
        """Return the metrics that get a column in the ranking."""
        return self.metrics()[:_MAX_METRIC_COLUMNS]

    def tables(self) -> list[ReportTable]:
        """Build the ranking, followed by the means of any repeats.

        With many keys and few runs, the keys read better as rows, so they get a table of their own.
        """
        keys = key_columns(self.results)
        separate_keys = len(keys) > max(MAX_KEY_COLUMNS, len(self.results))
        tables = [ranking_table(self.results, "run", [] if separate_keys else keys, self.metric_columns())]
        if separate_keys:
            rows = [[key, *(format_value(result.values.get(key, "")) for result in self.results)] for key in keys]
            tables.append(ReportTable(["key", *(result.name for result in self.results)], rows))
        if groups := repeat_groups(self.results):
            tables.append(means_table(groups, by_run=separate_keys))
        return tables

    def as_csv(self) -> str:
        return results_csv(self.results, self.metrics())

    def as_json(self) -> str:
        runs = [
            {
                "run": str(result.folder),
                "status": result.status,
                "data": result.data,
                "metric": result.metric,
                "best": result.best,
                "step": result.step,
                "config": result.values,
                "metrics": result.metrics,
                "error": result.error,
            }
            for result in self.results
        ]
        means = [
            {"config": group.values, "mean": group.mean, "deviation": group.std, "count": len(group.scores)}
            for group in repeat_groups(self.results)
        ]
        tested = self.difference
        difference = {"difference": asdict(tested) | {"exceeds_chance": tested.exceeds_chance}} if tested else {}
        return to_json({"runs": runs, "means": means, **difference})


def compare(paths: list[str]) -> Comparison:
    """Rank the runs under `paths`, each of which is a run, a sweep, or a folder that holds some."""
    runs: dict[Path, tuple[RunResult, Config]] = {}
    for path in paths:
        if not reachable(path).is_dir():
            raise InputError(f"{path} is not a folder. Give the folders of runs or sweeps.")
        empty = True
        for result, config in _runs_in(absolute(path), depth=2):
            empty = False
            runs.setdefault(result.folder.resolve(), (result, config))
            if len(runs) > MAX_RUNS:
                raise InputError(f"That is more than the {MAX_RUNS:,} runs that can be compared at once.")
        if empty:
            raise InputError(f"{path} is neither a run nor a sweep, and holds none.")

    results = [result for result, _ in runs.values()]
    configs = [config for _, config in runs.values()]
    flat_configs = [_comparable_values(config) for config in configs]
    readable = [flat for flat in flat_configs if flat]
    keys = dict.fromkeys(key for flat in readable for key in flat)
    differing = [key for key in keys if any(flat.get(key) != readable[0].get(key) for flat in readable)]
    root = os.path.commonpath([result.folder.parent for result in results])
    for result, flat in zip(results, flat_configs, strict=True):
        result.name = str(result.folder.relative_to(root))
        result.values = {key: flat[key] for key in differing if key in flat}
    number_data(results, configs)
    return Comparison(ranked(results), configs)


def _runs_in(folder: Path, depth: int) -> Iterator[tuple[RunResult, Config]]:
    """Yield the result and config of each run or trial, down to `depth` levels below `folder`."""
    if is_sweep(folder):
        record = read_record(folder)
        for trial in record.trials:
            run = folder / trial.name
            yield read_trial(folder, record, trial), _config_or_empty(run) if is_run(run) else trial.config
    elif is_run(folder):
        yield read_run(folder, folder.name), _config_or_empty(folder)
    elif depth and os.access(folder, os.R_OK | os.X_OK):
        for child in sorted(folder.iterdir()):
            if child.is_dir() and os.access(child, os.X_OK):
                yield from _runs_in(child, depth - 1)


def _config_or_empty(run: Path) -> Config:
    try:
        return read_config(run)
    except InputError as error:
        log.warning(f"{error} Its keys are left out.")
        return {}


def _comparable_values(config: Config) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if value != {} and not key.startswith(_IGNORED_KEYS)}
