"""Finding the runs in a folder, with what their summaries say. No config and no checkpoint is read."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from trainctl.storage.results import RunResult, read_run, read_trial
from trainctl.storage.run import SUMMARY, SWEEP, is_run, read_summary, start_time
from trainctl.storage.sweep import SweepRecord, Trial, is_sweep, read_record
from trainctl.utils.errors import InputError

UNREADABLE = "unreadable"
"""The status of a run whose summary is damaged, or is in a newer format."""


@dataclass
class CatalogEntry:
    """A run, or a trial of a sweep."""

    result: RunResult
    started: datetime  # when it was last started or resumed
    summary: dict[str, Any] = field(default_factory=dict)
    sweep: Path | None = None  # the folder of the sweep that it belongs to

    @property
    def folder(self) -> Path:
        return self.result.folder

    def value(self, key: str, kind: Any) -> Any:
        """Return a field of the summary, or None if it is not of the type `kind`, as after an edit by hand."""
        value = self.summary.get(key)
        return value if isinstance(value, kind) else None

    @property
    def tags(self) -> list[str]:
        return [str(tag) for tag in self.value("tags", list) or ()]


def find_runs(folder: Path, depth: int) -> Iterator[CatalogEntry]:
    """Yield the runs and the sweeps' trials in `folder`, down to `depth` levels below it.

    Hidden folders and those that cannot be read are passed over.
    """
    try:
        holds_run = is_run(folder)
    except InputError:  # a newer format
        holds_run = True
    except OSError:
        return
    if is_sweep(folder):
        yield from _trials(folder)
    elif holds_run:
        yield _entry(folder)
    elif depth:
        for child in _subfolders(folder):
            yield from find_runs(child, depth - 1)


def newest_first(entries: Iterator[CatalogEntry]) -> list[CatalogEntry]:
    """Sort runs by their latest start. A run that was found by several paths is listed by the most direct."""
    unique: dict[str, CatalogEntry] = {}
    for entry in sorted(entries, key=lambda entry: (len(entry.folder.parts), entry.folder.is_symlink())):
        unique.setdefault(os.path.realpath(entry.folder), entry)
    return sorted(unique.values(), key=lambda entry: (entry.started, entry.folder), reverse=True)


def disk_usage(folder: Path) -> int:
    """Return the bytes that a folder's files take on disk. A hard link counts once, and no other link is followed."""
    sizes = {}
    unvisited = [str(folder)]
    while unvisited:
        with suppress(OSError), os.scandir(unvisited.pop()) as children:
            for child in children:
                with suppress(OSError):  # a live run removes its old checkpoints
                    status = child.stat(follow_symlinks=False)
                    sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
                if child.is_dir(follow_symlinks=False):
                    unvisited.append(child.path)
    return sum(sizes.values())


def _subfolders(folder: Path) -> list[Path]:
    folders = []
    with suppress(OSError), os.scandir(folder) as children:
        for child in children:
            with suppress(OSError):  # a loop of links
                if child.is_dir() and not child.name.startswith("."):
                    folders.append(Path(child.path))
    return sorted(folders)


def _trials(sweep: Path) -> Iterator[CatalogEntry]:
    """Yield a sweep's trials. If its record cannot be read, they are found as any other runs."""
    try:
        record = read_record(sweep)
    except InputError:
        for child in _subfolders(sweep):
            yield from find_runs(child, depth=0)
        return
    for trial in record.trials:
        entry = _entry(sweep / trial.name, (record, trial))
        entry.sweep = sweep
        if not entry.summary and entry.result.status != UNREADABLE:  # it has not begun
            entry.summary = {key: trial.config.get(key) for key in ("name", "tags", "note")}
            entry.started = datetime.fromtimestamp((sweep / SWEEP).stat().st_mtime).astimezone()
        yield entry


def _entry(folder: Path, of_sweep: tuple[SweepRecord, Trial] | None = None) -> CatalogEntry:
    try:
        summary = read_summary(folder)
        if summary is None and (folder / SUMMARY).exists():
            raise InputError(f"{folder / SUMMARY} is damaged.")
        result = read_trial(folder.parent, *of_sweep) if of_sweep else read_run(folder, folder.name)
    except (InputError, OSError) as error:
        summary = None
        result = RunResult(folder.name, folder, UNREADABLE, error=str(error))
    return CatalogEntry(result, start_time(folder, summary or {}), summary or {})
