"""A run's folder: its config, its summary, and the lock that keeps a second process out."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainctl.core.errors import InputError, abridge
from trainctl.core.messages import log
from trainctl.storage.checkpoint import refuse_newer
from trainctl.storage.files import FORMAT, cause, retrying, to_json, to_yaml, write_atomically
from trainctl.storage.store import Store, open_store

SUMMARY, CONFIG, LOCK = "summary.json", "config.yaml", ".trainctl-lock"
_HARMLESS = {".DS_Store", "Thumbs.db", "lost+found"}
_held: set[Path] = set()


def new_folder(parent: Path) -> Path:
    """Create a folder named after the time. Processes that start in the same second each get their own."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in range(1, 100_000):
            with suppress(FileExistsError):
                (folder := parent / (stamp if number == 1 else f"{stamp}_{number}")).mkdir()
                break
    except OSError as error:
        raise InputError(f"Cannot create a run folder in {parent}: {cause(error)}. Set 'output_dir'.") from None
    return folder


def default_parent(name: str) -> Path:
    return Path.cwd() / "runs" / (re.sub(r"[/\\\0]+", "_", name).lstrip(".") or "run")


def read_summary(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no readable summary of ours."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(summary, dict) or not isinstance(summary.get("format"), int) or "status" not in summary:
        return None
    refuse_newer(summary["format"], folder)
    return summary


def is_run(folder: Path) -> bool:
    return (folder / LOCK).is_file() or read_summary(folder) is not None


def store_of(folder: Path, config: dict[str, Any]) -> Store:
    return open_store(config.get("checkpoint", {}).get("dir") or folder / "checkpoints")


class FolderLock:
    """Held until `release` or the death of the process.

    It is a POSIX record lock, because loader workers would inherit a `flock` and keep it after a `kill -9`.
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
        os.write(self._descriptor, f"{os.getpid():<16}".encode())
        _held.add(self._path)

    def release(self) -> None:
        _held.discard(self._path)
        os.close(self._descriptor)


class RunFolder:
    """Open for writing, by one process."""

    def __init__(self, path: Path, made_for_it: bool = False) -> None:
        self.path = path
        try:
            self.is_new = not is_run(path)
            self._existed = path.is_dir() and not made_for_it
            others = sorted({item.name for item in path.iterdir()} - _HARMLESS) if self._existed else []
            if self.is_new and others and LOCK not in others:
                raise InputError(
                    f"'output_dir' {path} is not a run, and holds other things ({abridge(others, 3)}). "
                    "Choose a new or empty folder."
                )
            path.mkdir(parents=True, exist_ok=True)
            self.summary: dict[str, Any] = read_summary(path) or {}
            self._lock = FolderLock(path / LOCK)
        except OSError as error:
            raise InputError(f"Cannot write to 'output_dir' {path}: {cause(error)}.") from None
        self.run_id: str = self.summary.get("run_id") or uuid.uuid4().hex[:12]
        self._writing = threading.Lock()

    def attach(self, config: dict[str, Any]) -> Store:
        """Claim the checkpoint folder. A run whose own folder was lost finds its checkpoints again this way."""
        store = store_of(self.path, config)
        owner, names = store.owner(), store.names()
        writer = owner["run_id"] if owner else store.survey(names[-1])[0] if names else None
        if writer and writer != self.run_id:
            ours = store.location == str(self.path / "checkpoints") or (owner or {}).get("output_dir") == str(self.path)
            elsewhere = Path((owner or {}).get("output_dir", ""))
            if ours:
                self.run_id = writer
            elif names or (read_summary(elsewhere) or {}).get("status") == "running":
                raise InputError(
                    f"'checkpoint.dir' {store.location} belongs to another run. Choose another folder, or go on with "
                    f"that run: trainctl resume {store.location}"
                )
        store.claim(self.run_id, self.path)
        return store

    def write_config(self, config: dict[str, Any]) -> None:
        retrying(lambda: write_atomically(self.path / CONFIG, to_yaml(config)), self.path / CONFIG)

    def update(self, retries: int = 5, **fields: Any) -> None:
        """Change fields of `summary.json`. The checkpoint writer's thread calls this too."""
        with self._writing:
            self.summary = {"format": FORMAT, "run_id": self.run_id, **_BLANK, **self.summary, **fields}
            retrying(lambda: write_atomically(self.path / SUMMARY, to_json(self.summary)), self.path / SUMMARY, retries)

    def relative(self, location: str) -> str:
        """A checkpoint's place as the summary gives it."""
        return location if "://" in location else os.path.relpath(location, self.path)

    def discard(self) -> None:
        """Take back a new folder's few files, after a mistake that kept its run from starting."""
        for name in (CONFIG, SUMMARY, "train.log", "checkpoints/.trainctl-run", LOCK):
            (self.path / name).unlink(missing_ok=True)
        for folder in [self.path / "checkpoints"] + [self.path] * (not self._existed):
            with suppress(OSError):
                folder.rmdir()

    def close(self) -> None:
        self._lock.release()


_BLANK: dict[str, Any] = {
    "status": "running",
    "step": 0,
    "epoch": 0,
    "classes": None,
    "metrics": {},
    "best": None,
    "last_checkpoint": None,
    "best_checkpoint": None,
    "error": None,
}
