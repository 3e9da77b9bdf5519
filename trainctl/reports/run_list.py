"""The list of runs that `trainctl runs` prints: filtering, sorting, and its table and JSON."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from rich.cells import cell_len
from rich.filesize import decimal

from trainctl.reports.tables import ReportTable, format_score
from trainctl.storage.catalog import CatalogEntry, disk_usage
from trainctl.storage.files import to_json
from trainctl.storage.results import ranked
from trainctl.utils.commands import display_path
from trainctl.utils.messages import human_time
from trainctl.utils.text import plural

_NOTE_WIDTH = 40
_FIRST_LINE = ("run", "tags", "note")
_MAX_SECONDS = 1e12


@dataclass
class ListedRun:
    """One row of the list."""

    entry: CatalogEntry

    @cached_property
    def path(self) -> str:
        """The folder, as another command takes it."""
        return display_path(self.entry.folder)

    @cached_property
    def size(self) -> int:
        return disk_usage(self.entry.folder)

    @property
    def seconds(self) -> float | None:
        """The time spent training, over all resumes."""
        seconds = self.entry.value("seconds", int | float)
        return seconds if seconds is not None and 0 <= seconds < _MAX_SECONDS else None

    def mentions(self, text: str) -> bool:
        """Return whether the folder, the job's name or the note has `text` in it, in any case."""
        searched = (self.path, self.entry.value("name", str), self.entry.value("note", str))
        return any(text.casefold() in (field or "").casefold() for field in searched)

    def cells(self) -> dict[str, str]:
        """Return the row of the table, by column."""
        entry = self.entry
        result = entry.result
        step = entry.value("step", int)
        length = [] if step is None else [plural(step, "step")]
        if self.seconds is not None:
            length.append(human_time(self.seconds))
        note_lines = textwrap.wrap(entry.value("note", str) or "", _NOTE_WIDTH)
        return {
            "run": self.path,
            "started": f"{entry.started:%Y-%m-%d %H:%M}",
            "status": result.status,
            "length": ", ".join(length),
            "best": "" if result.best is None else f"{result.metric} {format_score(result.best)}",
            "size": decimal(self.size),
            "tags": ",".join(entry.tags),
            "note": f"{note_lines[0]} ..." if len(note_lines) > 1 else "".join(note_lines),
        }

    def fields(self) -> dict[str, Any]:
        """Return the run as `--json` gives it."""
        entry = self.entry
        result = entry.result
        return {
            "run": str(entry.folder),
            "name": entry.value("name", str),
            "sweep": None if entry.sweep is None else str(entry.sweep),
            "started": entry.started.isoformat(timespec="seconds"),
            "status": result.status,
            "step": entry.value("step", int),
            "epoch": entry.value("epoch", int),
            "seconds": self.seconds,
            "metric": result.metric,
            "best": result.best,
            "best_step": result.step,
            "bytes": self.size,
            "tags": entry.tags,
            "note": entry.value("note", str),
            "error": result.error,
        }


@dataclass
class RunFilter:
    """What a run must have to be listed. An empty field asks for nothing."""

    statuses: Sequence[str] = ()  # one of these
    tags: Sequence[str] = ()  # all of these
    text: str = ""
    since: datetime | None = None

    def accepts(self, run: ListedRun) -> bool:
        entry = run.entry
        if self.statuses and entry.result.status not in self.statuses:
            return False
        if self.since and entry.started < self.since:
            return False
        return set(self.tags) <= set(entry.tags) and run.mentions(self.text)


def sorted_runs(runs: list[ListedRun], column: str) -> list[ListedRun]:
    """Sort runs with the newest, best, longest or largest first, or by name. Ties keep their order."""
    if column == "best":
        by_folder = {run.entry.folder: run for run in runs}
        return [by_folder[result.folder] for result in ranked([run.entry.result for run in runs])]
    keys = {
        "started": lambda run: -run.entry.started.timestamp(),
        "name": lambda run: run.path,
        "length": lambda run: -(run.seconds or 0),
        "size": lambda run: -run.size,
    }
    return sorted(runs, key=keys[column])


def runs_text(runs: list[ListedRun], width: int) -> str:
    """Format the table. If it is wider than `width`, each run gets two lines, so that its folder stays in one piece."""
    rows = [run.cells() for run in runs]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = _table_lines(rows, columns)
    if max(map(cell_len, lines)) <= width:
        return "\n".join(lines)
    first_lines = _table_lines(rows, [column for column in columns if column in _FIRST_LINE])
    second_lines = _table_lines(rows, [column for column in columns if column not in _FIRST_LINE])
    return "\n".join(f"{first}\n  {second}" for first, second in zip(first_lines, second_lines, strict=True))


def _table_lines(rows: list[dict[str, str]], columns: list[str]) -> list[str]:
    return str(ReportTable(columns, [[row[column] for column in columns] for row in rows])).split("\n")


def runs_json(runs: list[ListedRun]) -> str:
    """Return a JSON list. A byte of a folder's name that is not UTF-8 is written as Python escapes it."""
    return to_json([run.fields() for run in runs]).encode(errors="backslashreplace").decode()
