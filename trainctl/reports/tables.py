"""Results as aligned text and as CSV. Names and values stay text in both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from trainctl.reports.results import Mean, Result, columns_of, metrics_of
from trainctl.utils.text import csv_line, printable

MOST_KEY_COLUMNS = 4
"""More config keys than this do not read well in one row."""


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]

    @property
    def width(self) -> int:
        """Of its text, in terminal cells."""
        return max(map(cell_len, str(self).splitlines()))

    def __str__(self) -> str:
        """Never wrapped or cut, so that a pipe gets every cell."""
        lines = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        padded = ([cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True)] for row in lines)
        return "\n".join("  ".join(row).rstrip() for row in padded)


def shown(value: Any) -> str:
    """A config's value as one would type it."""
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{shown(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def assignments(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in values.items())


def score(value: Any) -> str:
    if not isinstance(value, int | float):
        return ""
    return f"{value:.4f}" if not value or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def spread(mean: Mean) -> str:
    return score(mean.mean) + ("" if mean.deviation is None else f" ± {score(mean.deviation)}")


def ranking_table(results: list[Result], label: str, keys: list[str], latest: Sequence[str] = ()) -> Table:
    """`results` are ranked. `label` heads their names, and `latest` are metrics to show the last value of."""
    metrics = metrics_of(results)
    mixed = len(metrics) > 1
    best = ["metric", "best"] if mixed else [f"best {metrics[0]}" if metrics else "best"]
    rows, places = [], dict.fromkeys(metrics, 0)
    for each in results:
        place = ""
        if each.status == "finished" and each.metric:
            places[each.metric] += 1
            place = str(places[each.metric])
        scores = [*[each.metric or ""] * mixed, score(each.best), "" if each.step is None else str(each.step)]
        scores += [score(each.metrics.get(name)) for name in latest]
        rows.append([place, each.name, *_cells(each.values, keys), *scores, each.status])
    return Table(["rank", label, *keys, *best, "at step", *map(_last, latest), "status"], rows)


def means_table(means: list[Mean], by_run: bool = False) -> Table:
    """`by_run` names each mean after its best run, in place of its keys."""
    results = [result for mean in means for result in mean.results]
    keys = [key for key in columns_of(results) if any(key in mean.values for mean in means)]
    metrics = metrics_of(results)
    rows = []
    for mean in means:
        done, planned = len(mean.scores), len(mean.results)
        count = str(done) if done == planned else f"{done} of {planned}"
        named = f" {mean.results[0].metric}" if len(metrics) > 1 and done else ""
        label = [mean.results[0].name] if by_run else _cells(mean.values, keys)
        rows.append([*label, spread(mean) + named, count])
    header = f"{metrics[0]} mean ± sd" if len(metrics) == 1 else "mean ± sd"
    return Table([*(["repeats of"] if by_run else keys), header, "runs"], rows)


def failures_table(results: list[Result]) -> Table | None:
    """Why runs failed or diverged. None if no run has recorded an error."""
    rows = [[each.name, each.status, " ".join(str(each.error).split())] for each in results if each.error]
    return Table(["run", "status", "cause"], rows) if rows else None


def results_csv(results: list[Result], latest: Sequence[str] = ()) -> str:
    keys = columns_of(results)
    rows: list[list[Any]] = [[*keys, "status", "best", "metric", "step", *latest, "run", "error"]]
    for each in results:
        scores = [each.best, each.metric, each.step, *map(each.metrics.get, latest)]
        rows.append([*_cells(each.values, keys), each.status, *scores, str(each.folder), each.error])
    return "".join(map(csv_line, rows))


def _last(metric: str) -> str:
    return metric if metric.startswith("test") else f"last {metric}"  # the test split is scored with the best weights


def _cells(values: dict[str, Any], keys: list[str]) -> list[str]:
    return [shown(values[key]) if key in values else "" for key in keys]
