"""Results as aligned text and as CSV. Names and values stay text in both."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from trainctl.storage.results import RepeatGroup, RunResult, has_unrelated_data, key_columns, monitored_metrics
from trainctl.utils.tables import aligned
from trainctl.utils.text import csv_line, printable

MAX_KEY_COLUMNS = 4
"""More config keys than this do not read well in one row."""


@dataclass
class ReportTable:
    """A header and rows of text cells, for a terminal or an HTML page."""

    header: list[str]
    rows: list[list[str]]

    @property
    def width(self) -> int:
        """The width of its text, in terminal cells."""
        return max(map(cell_len, str(self).splitlines()))

    def __str__(self) -> str:
        """Align the columns. Nothing is wrapped or truncated, so that a pipe gets every cell."""
        rows = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        return "\n".join(aligned(rows, text_columns=len(self.header)))


def format_value(value: Any) -> str:
    """Format a config value as one would type it, without quotes."""
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_value(item)}" for key, item in value.items()) + "}"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_overrides(values: dict[str, Any]) -> str:
    """Format config values as `key=value key=value`."""
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items())


def format_score(value: Any) -> str:
    """Format a metric's value. Anything but a number gives an empty string."""
    if not isinstance(value, int | float):
        return ""
    return f"{value:.4f}" if not value or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def format_mean(group: RepeatGroup) -> str:
    """Format a group's mean, with its standard deviation if it has one."""
    mean = format_score(group.mean)
    return mean if group.std is None else f"{mean} ± {format_score(group.std)}"


def ranking_table(results: list[RunResult], label: str, keys: list[str], latest: Sequence[str] = ()) -> ReportTable:
    """Build the table with one row for each run.

    Args:
        results: The runs, already ranked.
        label: The heading of the column of names.
        keys: The config keys that get a column.
        latest: The metrics whose last value gets a column.
    """
    metrics = monitored_metrics(results)
    mixed = len(metrics) > 1
    if mixed:
        best_header = ["metric", "best"]
    elif metrics:
        best_header = [f"best {metrics[0]}"]
    else:
        best_header = ["best"]
    rows = []
    is_divided = has_unrelated_data(results)
    last_rank: Counter[tuple[int, str]] = Counter()
    for result in results:
        rank = ""
        if result.status == "finished" and result.metric:
            last_rank[result.data, result.metric] += 1
            rank = str(last_rank[result.data, result.metric])
        row = [rank, result.name, *[str(result.data)] * is_divided, *_key_cells(result.values, keys)]
        if mixed:
            row.append(result.metric or "")
        row += [format_score(result.best), "" if result.step is None else str(result.step)]
        row += [format_score(result.metrics.get(name)) for name in latest]
        rows.append([*row, result.status])
    names = ["rank", label, *["data"] * is_divided]
    return ReportTable([*names, *keys, *best_header, "at step", *map(_latest_heading, latest), "status"], rows)


def means_table(groups: list[RepeatGroup], by_run: bool = False) -> ReportTable:
    """Build the table with one row for each group of repeats.

    With `by_run`, a row is labelled with the name of the group's best run and not with its config keys.
    """
    results = [result for group in groups for result in group.results]
    keys = [key for key in key_columns(results) if any(key in group.values for group in groups)]
    metrics = monitored_metrics(results)
    rows = []
    for group in groups:
        finished = len(group.scores)
        planned = len(group.results)
        count = str(finished) if finished == planned else f"{finished} of {planned}"
        mean = format_mean(group)
        if len(metrics) > 1 and finished:
            mean += f" {group.results[0].metric}"
        labels = [group.results[0].name] if by_run else _key_cells(group.values, keys)
        rows.append([*labels, mean, count])
    label_header = ["repeats of"] if by_run else keys
    mean_header = f"{metrics[0]} mean ± sd" if len(metrics) == 1 else "mean ± sd"
    return ReportTable([*label_header, mean_header, "runs"], rows)


def failures_table(results: list[RunResult]) -> ReportTable | None:
    """Build the table of why runs failed or diverged. Return None if no run has recorded an error."""
    rows = [[result.name, result.status, " ".join(str(result.error).split())] for result in results if result.error]
    return ReportTable(["run", "status", "cause"], rows) if rows else None


def results_csv(results: list[RunResult], latest: Sequence[str] = ()) -> str:
    """Format the results as CSV, with a column for the last value of each metric in `latest`."""
    keys = key_columns(results)
    rows: list[list[Any]] = [[*keys, "status", "best", "metric", "step", *latest, "run", "error"]]
    for result in results:
        scores = [result.best, result.metric, result.step, *map(result.metrics.get, latest)]
        rows.append([*_key_cells(result.values, keys), result.status, *scores, str(result.folder), result.error])
    return "".join(map(csv_line, rows))


def _latest_heading(metric: str) -> str:
    # The test split is evaluated with the best weights, not the last.
    return metric if metric.startswith("test") else f"last {metric}"


def _key_cells(values: dict[str, Any], keys: list[str]) -> list[str]:
    return [format_value(values[key]) if key in values else "" for key in keys]
