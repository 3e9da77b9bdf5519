"""The folder of a run's checkpoints, on disk or behind an fsspec URL."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainctl.core.errors import InputError, TrainctlError
from trainctl.core.extras import install_command
from trainctl.core.messages import log
from trainctl.storage.checkpoint import MANIFEST, Checkpoint, Damaged
from trainctl.storage.files import cause, sync, write_atomically

# A step is "unscored" when a signal came before or during its evaluation. It gives way to the scored one.
_NAME = re.compile(r"step-(\d+)(-unscored)?")
_OWNER = ".trainctl-run"
_PARTIAL = ".partial-"


def checkpoint_name(step: int, scored: bool = True) -> str:
    return f"step-{step:06}" + ("" if scored else "-unscored")


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def is_checkpoint_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def open_store(location: str | Path) -> Store:
    text = str(location).removeprefix("file://")
    return RemoteStore(text) if "://" in text else Store(text)


class Store:
    """On a local disk, where renaming a folder is atomic."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/") or "/"
        self.damaged: set[str] = set()  # those that `newest` passed over

    def where(self, name: str) -> str:
        return f"{self.location}/{name}"

    def names(self) -> list[str]:
        """Of the checkpoints, sound or not, oldest first."""
        names = filter(is_checkpoint_name, self._list())
        return sorted(names, key=lambda name: (step_of(name), not name.endswith("-unscored")))

    def open(self, name: str) -> Checkpoint:
        return Checkpoint.open(Path(self.where(name)))

    def newest(self, wanted: Callable[[Checkpoint], bool] = lambda checkpoint: True) -> Checkpoint | None:
        """The newest sound checkpoint that is `wanted`. Damaged ones are passed over with a notice."""
        for name in reversed(self.names()):
            try:
                checkpoint = self.open(name)
            except Damaged as damage:
                log.warning(f"{damage} It is passed over.")
                self.damaged.add(name)
                continue
            if wanted(checkpoint):
                return checkpoint
        return None

    def owner(self) -> dict[str, str] | None:
        """The `run_id` and `output_dir` of the run that writes here."""
        with suppress(ValueError):
            return json.loads(self._read(_OWNER) or b"null")
        return None

    def claim(self, run_id: str, output_dir: Path) -> None:
        """Mark the folder as this run's, which also proves that it can be written, and clear a crash's leavings."""
        with self._explained("write to"):
            self._write(_OWNER, json.dumps({"run_id": run_id, "output_dir": str(output_dir)}))
            self._clear_partial()

    def survey(self, name: str) -> tuple[str | None, bool]:
        """By its manifest alone: the run that wrote a checkpoint, if that can be read, and whether it is a full one."""
        with suppress(ValueError, KeyError, TypeError):
            manifest = json.loads(self._read(f"{name}/{MANIFEST}") or b"")
            return manifest["run_id"], "state.json" in manifest["files"]
        return None, False

    def staging(self, name: str, scratch: Path | None = None) -> Path:
        """A new, empty local folder in which to write checkpoint `name`. A remote store makes it in `scratch`."""
        folder = Path(self.where(_PARTIAL + name))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder

    def publish(self, staged: Path, name: str) -> None:
        target = Path(self.where(name))
        if target.exists():  # it keeps a checkpoint's name until its successor is in place
            aside = checkpoint_name(step_of(name), scored=False)
            self.remove(aside)
            if target.exists():
                target.rename(self.where(aside))
        staged.rename(target)
        sync(target.parent)

    def remove(self, name: str) -> None:
        if (path := Path(self.where(name))).exists():
            # Renamed first, so that a crash cannot leave half of it looking like a checkpoint.
            doomed = path.with_name(f"{_PARTIAL}removed-{name}")
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(path.rename(doomed))

    def _list(self) -> list[str]:
        with self._explained("read"):
            return [path.name for path in Path(self.location).iterdir()] if Path(self.location).is_dir() else []

    def _read(self, name: str) -> bytes | None:
        with self._explained("read"), suppress(FileNotFoundError, NotADirectoryError):
            return Path(self.where(name)).read_bytes()
        return None

    def _write(self, name: str, text: str) -> None:
        Path(self.location).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(self.where(name)), text)

    def _clear_partial(self) -> None:
        for path in Path(self.location).glob(f"{_PARTIAL}*step-*"):
            shutil.rmtree(path)

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except TrainctlError:
            raise
        except Exception as error:
            raise InputError(f"Cannot {verb} the checkpoint folder {self.location}: {cause(error)}.") from error


class RemoteStore(Store):
    """Object stores cannot rename, so a checkpoint counts from the moment that its manifest, sent last, arrives."""

    def __init__(self, location: str) -> None:
        import fsspec

        super().__init__(location)
        try:
            self._fs: Any = fsspec.core.url_to_fs(self.location, use_listings_cache=False)[0]
        except ImportError as error:
            hint = f"\n  {install_command('s3')}" if location.startswith("s3") else ""
            raise InputError(f"Cannot open {location}: {cause(error)}.{hint}") from None
        except ValueError as error:
            raise InputError(f"Cannot open {location}: {cause(error)}.") from None

    def open(self, name: str) -> Checkpoint:
        folder = tempfile.TemporaryDirectory(prefix="trainctl-")
        with self._explained("read"):
            for file in self._list(name):
                self._fs.get_file(self._key(f"{name}/{file}"), str(Path(folder.name, file)))
        try:
            checkpoint = Checkpoint.open(Path(folder.name), self.where(name))
        except TrainctlError:
            folder.cleanup()
            raise
        checkpoint.keep_alive = folder
        return checkpoint

    def staging(self, name: str, scratch: Path | None = None) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{_PARTIAL}{name}-", dir=scratch))

    def publish(self, staged: Path, name: str) -> None:
        self.remove(name)
        try:
            self._fs.makedirs(self._key(name), exist_ok=True)
            for path in sorted(staged.iterdir(), key=lambda path: path.name == MANIFEST):
                self._fs.put_file(str(path), self._key(f"{name}/{path.name}"))
        except Exception:
            with suppress(Exception):
                self.remove(name)
            raise

    def remove(self, name: str) -> None:
        if self._fs.exists(manifest := self._key(f"{name}/{MANIFEST}")):
            self._fs.rm_file(manifest)
        with suppress(FileNotFoundError):
            self._fs.rm(self._key(name), recursive=True)

    def _key(self, name: str) -> str:
        return self._fs._strip_protocol(self.where(name))

    def _list(self, name: str = "") -> list[str]:
        with self._explained("read"), suppress(FileNotFoundError):
            return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._key(name), detail=False)]
        return []

    def _read(self, name: str) -> bytes | None:
        with self._explained("read"), suppress(FileNotFoundError):
            return self._fs.cat_file(self._key(name))
        return None

    def _write(self, name: str, text: str) -> None:
        self._fs.pipe_file(self._key(name), text.encode())

    def _clear_partial(self) -> None:
        """An upload that was cut short has no manifest. It is removed as damaged once a later save is safe."""
