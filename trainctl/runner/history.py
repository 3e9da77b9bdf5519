"""The runs of the working directory, and the newest of them, which the word `last` stands for."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainctl.data.io.cache_folder import cache_folder
from trainctl.storage.catalog import CatalogEntry, find_runs, newest_first
from trainctl.storage.sweep import is_sweep
from trainctl.utils.commands import display_path
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.text import printable

LAST = "last"
SEARCH_DEPTH = 3
"""How many levels of folders are searched. From a project's folder, that reaches `runs/NAME/TIME`."""


def remember_run(folder: Path) -> None:
    """Note in the cache that the working directory has started a run where `project_runs` would not look."""
    if is_sweep(folder.parent):
        folder = folder.parent
    with suppress(OSError, RuntimeError):  # a cache that cannot be written must not stop a run
        cwd = Path.cwd()
        if folder.parent != cwd and folder.parent.parent != cwd / "runs":
            _notes_folder().mkdir(parents=True, exist_ok=True)
            (_notes_folder() / _digest(folder)).write_bytes(os.fsencode(folder))


def project_runs() -> list[CatalogEntry]:
    """Return the runs in `runs/`, those directly in the working directory, and those started from it, newest first."""
    cwd = Path.cwd()
    places = [(cwd / "runs", SEARCH_DEPTH), (cwd, 1), *((folder, 0) for folder in _remembered())]
    return newest_first(entry for folder, depth in places for entry in find_runs(folder, depth))


def expand_last(run: str) -> str:
    """Replace a leading `last` by the run or sweep that was last started or resumed. A folder of that name wins."""
    first, slash, rest = run.partition("/")
    if first != LAST:
        return run
    if Path(LAST).is_dir():
        log.info(f"{LAST} is the folder ./{LAST}, and not the newest run.")
        return run
    entries = project_runs()
    if not entries:
        raise InputError(f"'{LAST}' is the newest run, but {Path.cwd()} has none. Give a run's folder.")
    folder = display_path(entries[0].sweep or entries[0].folder)
    log.info(f"{LAST} is {printable(folder)}")
    return folder + slash + rest


def _remembered() -> Iterator[Path]:
    with suppress(OSError, RuntimeError):
        for note in sorted(_notes_folder().iterdir()):
            if path := note.read_bytes().strip(b"\0"):
                yield Path(os.fsdecode(path))


def _notes_folder() -> Path:
    return cache_folder("runs") / _digest(Path.cwd())


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
