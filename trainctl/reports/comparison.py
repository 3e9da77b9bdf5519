"""Runs side by side: their scores, and the config keys in which they differ."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainctl.config.groups import Config, flatten
from trainctl.core.schema import absolute
from trainctl.reports.record import is_sweep, read_record
from trainctl.reports.results import Result, columns_of, means, ranked, read_run, read_trial
from trainctl.reports.tables import MOST_KEY_COLUMNS, Table, means_table, ranking_table, results_csv, shown
from trainctl.storage.files import reachable, to_json
from trainctl.storage.locate import read_config
from trainctl.storage.run import is_run
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

MAX_RUNS = 5000
_PLACES = ("output_dir", "project_dir", "checkpoint.dir", "sweep.")  # where a run is, and how it was started
_MOST_METRIC_COLUMNS = 4


@dataclass
class Comparison:
    results: list[Result]  # ranked; the `values` of each are the keys that differ
    configs: list[Config] = field(default_factory=list)

    def metrics(self) -> list[str]:
        """The names of the latest scores, those on held-out data first."""
        names = dict.fromkeys(name for each in self.results for name in each.metrics)
        return [name for kind in ("test", "val", "train/") for name in names if name.startswith(kind)]

    def latest(self) -> list[str]:
        """Those of `metrics` that get a column in the ranking."""
        return self.metrics()[:_MOST_METRIC_COLUMNS]

    def tables(self) -> list[Table]:
        """With many keys and few runs, the keys read better as rows."""
        keys, latest = columns_of(self.results), self.latest()
        apart = len(keys) > max(MOST_KEY_COLUMNS, len(self.results))
        tables = [ranking_table(self.results, "run", [] if apart else keys, latest)]
        if apart:
            rows = [[key, *(shown(each.values.get(key, "")) for each in self.results)] for key in keys]
            tables.append(Table(["key", *(each.name for each in self.results)], rows))
        return tables + ([means_table(groups, apart)] if (groups := means(self.results)) else [])

    def as_csv(self) -> str:
        return results_csv(self.results, self.metrics())

    def as_json(self) -> str:
        runs = [
            {"run": str(each.folder), "status": each.status, "metric": each.metric, "best": each.best}
            | {"step": each.step, "config": each.values, "metrics": each.metrics, "error": each.error}
            for each in self.results
        ]
        groups = [
            {"config": each.values, "mean": each.mean, "deviation": each.deviation, "count": len(each.scores)}
            for each in means(self.results)
        ]
        return to_json({"runs": runs, "means": groups})


def compare(places: list[str]) -> Comparison:
    """Each place is a run, a sweep, or a folder with such inside."""
    found: dict[Path, tuple[Result, Config]] = {}
    for place in places:
        if not reachable(place).is_dir():
            raise InputError(f"{place} is not a folder. Give the folders of runs or sweeps.")
        empty = True
        for result, config in _runs_in(absolute(place), depth=2):
            empty = False
            found.setdefault(result.folder.resolve(), (result, config))
            if len(found) > MAX_RUNS:
                raise InputError(f"That is more than the {MAX_RUNS:,} runs that can be compared at once.")
        if empty:
            raise InputError(f"{place} is neither a run nor a sweep, and holds none.")

    results = [result for result, _ in found.values()]
    configs = [_comparable(config) for _, config in found.values()]
    known = [config for config in configs if config]
    keys = dict.fromkeys(key for config in known for key in config)
    differing = [key for key in keys if any(config.get(key) != known[0].get(key) for config in known)]
    root = os.path.commonpath([result.folder.parent for result in results])
    for result, config in zip(results, configs, strict=True):
        result.name = str(result.folder.relative_to(root))
        result.values = {key: config[key] for key in differing if key in config}
    return Comparison(ranked(results), [config for _, config in found.values()])


def _runs_in(folder: Path, depth: int) -> Iterator[tuple[Result, Config]]:
    if is_sweep(folder):
        record = read_record(folder)
        for trial in record.trials:
            run = folder / trial.name
            yield read_trial(folder, record, trial), _config_of(run) if is_run(run) else trial.config
    elif is_run(folder):
        yield read_run(folder, folder.name), _config_of(folder)
    elif depth and os.access(folder, os.R_OK | os.X_OK):
        for inner in sorted(folder.iterdir()):
            if inner.is_dir() and os.access(inner, os.X_OK):
                yield from _runs_in(inner, depth - 1)


def _config_of(run: Path) -> Config:
    try:
        return read_config(run)
    except InputError as error:
        log.warning(f"{error} Its keys are left out.")
        return {}


def _comparable(config: Config) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if value != {} and not key.startswith(_PLACES)}
