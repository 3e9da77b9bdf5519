"""A run's folder: its config, its summary, and the lock that keeps a second process out."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import shlex
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from trainctl.core.info import SplitBy
from trainctl.storage.checkpoint import refuse_newer
from trainctl.storage.files import FORMAT, cause, from_yaml, retrying, to_json, to_yaml, write_atomically
from trainctl.storage.sources import CODE, copy_sources, digests
from trainctl.storage.store import Store, checkpoint_name, clear_partial, is_checkpoint_name, open_store, step_of
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log
from trainctl.utils.text import csv_line

SUMMARY = "summary.json"
CONFIG = "config.yaml"
LOCK = ".trainctl-lock"
HOLDOUT = "holdout.csv"
SWEEP = "sweep.json"
"""Marks a folder whose subfolders are a sweep's runs."""
SWEEP_LOCK = ".trainctl-sweep-lock"  # a run's lock would make the folder look like a run

_HARMLESS = {".DS_Store", "Thumbs.db", "lost+found"}
_SILENT_SECONDS = 900  # a run on another machine that writes nothing for so long is assumed dead
_RESERVE_BYTES = 65_536
_held: set[Path] = set()


def new_folder(parent: Path) -> Path:
    """Create a folder named after the time. Processes that start in the same second each get their own."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in range(1, 100_000):
            folder = parent / (stamp if number == 1 else f"{stamp}_{number}")
            with suppress(FileExistsError):
                folder.mkdir()
                break
    except OSError as error:
        raise InputError(f"Cannot create a run folder in {parent}: {cause(error)}. Set 'output_dir'.") from None
    return folder


def default_parent(name: str) -> Path:
    """Return the folder for the runs of a job that sets no `output_dir`."""
    return Path.cwd() / "runs" / (re.sub(r"[/\\\0]+", "_", name).lstrip(".") or "run")


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Return the run's `summary.json`, or None if the folder has no readable one that trainctl wrote."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(summary, dict) or not isinstance(summary.get("format"), int) or "status" not in summary:
        return None
    refuse_newer(summary["format"], folder)
    return summary


def labels_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that the summary repeats, so that runs can be listed without reading their configs."""
    return {"name": config.get("name"), "tags": config.get("tags") or [], "note": config.get("note")}


def start_time(folder: Path, summary: dict[str, Any]) -> datetime:
    """Return when a run was last started or resumed, in local time.

    If its summary does not say, that is when its config was written.
    """
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        return datetime.fromisoformat(summary["started"]).astimezone()
    for path in (folder / CONFIG, folder):
        with suppress(OSError, ValueError):
            return datetime.fromtimestamp(path.stat().st_mtime).astimezone()
    return datetime.fromtimestamp(0).astimezone()


def what_is_saved(summary: dict[str, Any]) -> str:
    """Return a sentence that names the step of a run's last checkpoint."""
    name = str(summary.get("last_checkpoint")).rpartition("/")[2]
    return f"Step {step_of(name):,} is saved." if is_checkpoint_name(name) else "Nothing is saved yet."


def sweep_split_by(folder: Path) -> SplitBy:
    """Return how new runs in `folder` choose their hold-out. All trials of a format 1 sweep must share its split."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        stored = json.loads((folder / SWEEP).read_bytes())
        if stored.get("format") == 1 or stored.get("split_by") == "position":
            return "position"
    return "content"


def is_run(folder: Path) -> bool:
    return (folder / LOCK).is_file() or read_summary(folder) is not None


def is_live(folder: Path, summary: dict[str, Any], lock_name: str = LOCK) -> bool:
    """Return whether a process is running in a run's or a sweep's folder.

    The summary cannot tell, since a killed process leaves the status `running`.
    """
    lock = (folder / lock_name).resolve()
    if lock in _held:  # closing the file would release this process's own lock
        return True
    try:
        with lock.open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return False
    except OSError:  # it is locked, or this file system has no locks
        return True
    if summary.get("host") in (None, socket.gethostname()):
        return False
    # Some shared file systems keep a lock on the machine that took it.
    written = [path.stat().st_mtime for path in (folder / SUMMARY, folder / "metrics.csv") if path.exists()]
    return time.time() - max(written, default=0) < _SILENT_SECONDS


def store_of(folder: Path, config: dict[str, Any]) -> Store:
    """Open the checkpoint store of the run in `folder`."""
    return open_store(config.get("checkpoint", {}).get("dir") or folder / "checkpoints")


def same_folder(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def refuse_links(folder: Path) -> None:
    """Raise `InputError` if a run's file is a symbolic link to a file elsewhere.

    Logs and locks are written in place, so such a link in an untrusted run would overwrite its target.
    """
    for path in (*folder.glob("*"), *folder.glob("*/*")):
        # A link to a folder is fine: that is how checkpoints are kept on another disk.
        leads_to_file = path.is_symlink() and not path.is_dir()
        if leads_to_file and not Path(os.path.realpath(path)).is_relative_to(path.parent.resolve()):
            raise InputError(f"{path} is a link to {path.readlink()}, which could be overwritten. Remove or copy it.")


def _contents(folder: Path) -> list[str]:
    return sorted({item.name for item in folder.iterdir()} - _HARMLESS - {LOCK})


class FolderLock:
    """An exclusive lock on a folder, held until `release` or the end of the process.

    It is a POSIX record lock, because loader workers would inherit a `flock` and keep it after a `kill -9`.
    The file also holds some space in reserve, so that a run that has filled the disk can still record why it failed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        refusal = f"{path.parent} is in use by a live run"
        if self._path in _held:
            raise InputError(f"{refusal} in this process.")
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = os.read(self._descriptor, 32).decode(errors="replace").strip()
                os.close(self._descriptor)
                raise InputError(f"{refusal} (process {holder}). Stop it, or choose another 'output_dir'.") from None
            log.warning(f"{path.parent} cannot be locked ({cause(error)}), so nothing keeps a second run out of it.")
        with suppress(OSError):
            os.write(self._descriptor, f"{os.getpid():<{_RESERVE_BYTES}}".encode())
        _held.add(self._path)

    def free_reserve(self) -> None:
        """Give the reserved disk space back."""
        with suppress(OSError):
            os.ftruncate(self._descriptor, 16)

    def release(self) -> None:
        self.free_reserve()
        _held.discard(self._path)
        os.close(self._descriptor)


class RunFolder:
    """A run's folder, locked for writing by this process.

    Args:
        path: The folder. It must be new, empty or a run.
        made_for_it: Whether the caller has just created it for this run, so that `discard` may remove it.
    """

    def __init__(self, path: Path, made_for_it: bool = False) -> None:
        self.path = path
        try:
            self._existed = path.is_dir() and not made_for_it
            others = _contents(path) if self._existed else []
            if others and not is_run(path):
                raise InputError(
                    f"'output_dir' {path} is not a run, and holds other things ({abridge(others, 3)}). "
                    "Choose a new or empty folder."
                )
            path.mkdir(parents=True, exist_ok=True)
            read_summary(path)  # a newer format is refused before anything is touched
            refuse_links(path)
            self._lock = FolderLock(path / LOCK)
        except OSError as error:
            raise InputError(f"Cannot write to 'output_dir' {path}: {cause(error)}.") from None
        # Read the contents under the lock, when no other process can change them.
        self.is_new = not _contents(path)
        self.summary: dict[str, Any] = read_summary(path) or {}
        clear_partial(path)
        self.run_id: str = self.summary.get("run_id") or uuid.uuid4().hex[:12]
        self._writing = threading.Lock()

    def attach(self, config: dict[str, Any], start: str | None = None) -> Store:
        """Claim the checkpoint folder and return its store.

        A run whose own folder was lost takes its checkpoints over again: by having the same `output_dir`, or by
        asking to `start` from the newest of them.
        """
        store = store_of(self.path, config)
        owner = store.owner() or {}
        names = store.names()
        ids_in_manifests = (store.survey(name)[0] for name in reversed(names))
        writer = owner.get("run_id") or next(filter(None, ids_in_manifests), None)
        home = Path(owner.get("output_dir", self.path))
        inside = Path(store.location).is_relative_to(self.path)
        # The summary of the run that wrote here, if that is still in another folder.
        other = {} if inside or same_folder(home, self.path) else read_summary(home) or {}
        other = other if other.get("run_id") == writer else {}
        where = f"'checkpoint.dir' {store.location}"
        if names and not writer and not inside:
            raise InputError(f"{where} holds other things ({abridge(names, 3)}). Choose a new or empty folder.")
        if other and writer == self.run_id:
            raise InputError(
                f"{where} belongs to the run in {home}, of which this is a copy. Resume that one, or set a new "
                "'output_dir' to branch from it."
            )
        if writer and writer != self.run_id:
            asked = start is not None and start.rpartition("/")[0] == store.location and not other
            if inside or asked or (owner and home == self.path):
                self.run_id = writer
            elif names or other.get("status") == "running":
                raise InputError(
                    f"{where} belongs to another run. Choose another folder, or resume that run: "
                    + shlex.join(["trainctl", "resume", str(home) if other else store.location])
                )
        store.claim(self.run_id, self.path)
        return store

    def write_config(self, config: dict[str, Any]) -> None:
        retrying(lambda: write_atomically(self.path / CONFIG, to_yaml(config)), self.path / CONFIG)

    def relabel(self, config: dict[str, Any]) -> None:
        """Give the run the `tags` and `note` of `config`, and change nothing else."""
        labels = {key: labels_of(config)[key] for key in ("tags", "note")}
        self.update(**labels, started=start_time(self.path, self.summary).isoformat())
        if (self.path / CONFIG).exists():
            self.write_config(from_yaml(self.path / CONFIG) | labels)

    def write_holdout(self, rows: Iterable[dict[str, Any]]) -> None:
        """List the held-out samples, if there are any."""
        lines: list[str] = []
        for row in rows:
            if not lines:
                lines.append(csv_line(row))
            lines.append(csv_line(row.values()))
        if lines:
            text = "".join(lines).encode(errors="backslashreplace").decode()
            retrying(lambda: write_atomically(self.path / HOLDOUT, text), self.path / HOLDOUT)

    def keep_sources(self, sources: dict[str, bytes], step: int) -> None:
        """Copy the project's modules to `code/`; or, if they have changed since, to `code-step-N/`."""
        before = self.summary.get("code")
        if sources and digests(sources) != before:
            folder = self.path / (f"{CODE}-{checkpoint_name(step)}" if before and step else CODE)
            if folder.is_symlink():
                folder.unlink()
            shutil.rmtree(folder, ignore_errors=True)
            retrying(lambda: copy_sources(sources, folder), folder)

    def update(self, retries: int = 5, **fields: Any) -> None:
        """Change fields of `summary.json`. The checkpoint writer's thread calls this too."""
        with self._writing:
            self.summary = {"format": FORMAT, "run_id": None, **_EMPTY_SUMMARY, **self.summary, **fields}
            self.summary["run_id"] = self.run_id
            if fields.get("status") == "failed":
                self._lock.free_reserve()
            retrying(lambda: write_atomically(self.path / SUMMARY, to_json(self.summary)), self.path / SUMMARY, retries)

    def relative(self, location: str) -> str:
        """Return a checkpoint's location as the summary stores it: a URL, or a path relative to the run."""
        return location if "://" in location else os.path.relpath(location, self.path)

    def discard(self) -> None:
        """Remove a new folder's few files, after an error that kept its run from starting."""
        for name in (CONFIG, SUMMARY, "train.log", "checkpoints/.trainctl-run", LOCK):
            (self.path / name).unlink(missing_ok=True)
        folders = [self.path / "checkpoints"]
        if not self._existed:
            folders.append(self.path)
        for folder in folders:
            with suppress(OSError):
                folder.rmdir()

    def close(self) -> None:
        self._lock.release()


_EMPTY_SUMMARY: dict[str, Any] = {
    "status": "running",
    "step": 0,
    "epoch": 0,
    "classes": None,
    "metrics": {},
    "best": None,
    "last_checkpoint": None,
    "best_checkpoint": None,
    "error": None,
    "branched_from": None,
}
