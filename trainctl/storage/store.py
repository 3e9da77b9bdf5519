"""The folder of a run's checkpoints, on disk or behind an fsspec URL."""

from __future__ import annotations

import filecmp
import json
import os
import re
import shutil
import socket
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainctl.core.info import DataInfo
from trainctl.storage.checkpoint import MANIFEST, Checkpoint, Damaged, is_checkpoint_file, read_info
from trainctl.storage.files import Unreachable, cause, sync, write_atomically
from trainctl.utils.errors import InputError, RunError, TrainctlError
from trainctl.utils.extras import install_command
from trainctl.utils.messages import log
from trainctl.utils.text import printable

# A step is "unscored" when a signal came before or during its evaluation. The evaluated one replaces it.
_NAME = re.compile(r"step-(\d+)(-unscored)?")
_OWNER = ".trainctl-run"
_WRITER = ".trainctl-writer"
_PARTIAL = ".partial-"
_CREDENTIALS = re.compile(r"://[^/@]*:[^@]*@|\?|\$\{")


class TakenOver(RunError):
    """The error of a run that another process has resumed."""


def checkpoint_name(step: int, scored: bool = True) -> str:
    return f"step-{step:06}" + ("" if scored else "-unscored")


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def is_checkpoint_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def open_store(location: str | Path) -> Store:
    """Return the store for a local path or an fsspec URL."""
    text = str(location).removeprefix("file://")
    if "://" not in text:
        return Store(text)
    # Neither message repeats the URL, which would otherwise be stored with the run and printed in its log.
    if _CREDENTIALS.search(text):
        raise InputError(
            "A checkpoint URL cannot hold a password, a query or a secret. Give credentials in the environment "
            "(AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or FSSPEC_<PROTOCOL>_<OPTION>) or in ~/.config/fsspec."
        )
    if "::" in text.partition("://")[0] or text.count("://") > 1:
        raise InputError("A checkpoint URL names one file system, as in s3://bucket/run, and no chain of them.")
    return RemoteStore(text)


def clear_partial(folder: Path) -> None:
    """Remove what a crash left of the checkpoints that were being written or removed."""
    for path in folder.glob(f"{_PARTIAL}*step-*"):
        shutil.rmtree(path, ignore_errors=True)


class Store:
    """A folder of checkpoints on a local disk, where renaming a folder is atomic."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/") or "/"
        self.damaged: set[str] = set()  # those that `newest` skipped
        self._writer: str | None = None  # this process's id, once it has taken the folder over

    def where(self, name: str) -> str:
        """Return the path or URL of an entry."""
        return f"{self.location}/{name}"

    def names(self) -> list[str]:
        """Return the names of the checkpoints, valid or not, oldest first."""
        names = filter(is_checkpoint_name, self._list())
        return sorted(names, key=lambda name: (step_of(name), not name.endswith("-unscored")))

    def open(self, name: str) -> Checkpoint:
        """Verify and return a checkpoint. A remote store downloads it first."""
        return Checkpoint.open(Path(self.where(name)))

    def newest(self, wanted: Callable[[Checkpoint], bool] = lambda checkpoint: True) -> Checkpoint | None:
        """Return the newest valid checkpoint that is `wanted`. Damaged ones are skipped with a warning."""
        for name in reversed(self.names()):
            try:
                checkpoint = self.open(name)
            except Damaged as damage:
                log.warning(f"{damage} It is skipped.")
                self.damaged.add(name)
                continue
            if wanted(checkpoint):
                return checkpoint
        return None

    def owner(self) -> dict[str, str] | None:
        """Return the `run_id` and `output_dir` of the run that writes here."""
        with suppress(ValueError, KeyError, TypeError):
            owner = json.loads(self._read(_OWNER) or b"")
            return {key: str(owner[key]) for key in ("run_id", "output_dir")}
        return None

    def claim(self, run_id: str, output_dir: Path) -> None:
        """Mark the folder as this run's, which also proves that it can be written, and clear what a crash left."""
        with self._as_unreachable("write to"):
            self._write(_OWNER, json.dumps({"run_id": run_id, "output_dir": str(output_dir)}))
            self._clear_partial()

    def take_over(self) -> None:
        """Become the folder's one writer. No lock reaches other machines: an earlier writer stops at its next save."""
        self._writer = f"{socket.gethostname()}/{os.getpid()}/{uuid.uuid4().hex[:8]}"
        with self._as_unreachable("write to"):
            self._write(_WRITER, self._writer)

    def require_own(self) -> None:
        """Raise if another process has taken the folder over."""
        writer = self._writer and self._read(_WRITER)
        if writer and writer.decode(errors="replace") != self._writer:
            host = printable(writer.decode(errors="replace").partition("/")[0][:100])
            raise TakenOver(f"The run has been resumed on {host}, which now writes to {self.location}. This one stops.")

    def newest_info(self) -> DataInfo | None:
        """Return the newest checkpoint's description of its data. No weights are fetched or verified."""
        for name in reversed(self.names()):
            with suppress(ValueError, KeyError, TypeError):
                stored_format = json.loads(self._read(f"{name}/{MANIFEST}") or b"")["format"]
                return read_info(self._read(f"{name}/data.json") or b"", stored_format)
        return None

    def survey(self, name: str) -> tuple[str | None, bool]:
        """Return the id of the run that wrote a checkpoint, and whether it has training state.

        Only the manifest is read. If that fails, the result is `(None, False)`.
        """
        with suppress(ValueError, KeyError, TypeError):
            manifest = json.loads(self._read(f"{name}/{MANIFEST}") or b"")
            return manifest["run_id"], "state.json" in manifest["files"]
        return None, False

    def holds_other_things(self, name: str) -> bool:
        """Return whether a folder with a checkpoint's name has anything that a checkpoint would not."""
        files = self._list(name)
        return not all(map(is_checkpoint_file, files)) if files else self._is_file(name)

    def move_aside(self, name: str) -> None:
        """Rename something that has taken a checkpoint's name, so that nothing is lost."""
        aside = f"other-{name}-{uuid.uuid4().hex[:6]}"
        self._move(name, aside)
        log.warning(f"{self.where(name)} was not this run's, and is now {aside}.")

    def staging(self, name: str, scratch: Path | None = None) -> Path:
        """Create an empty local folder in which to write checkpoint `name`. A remote store makes it in `scratch`."""
        folder = Path(self.where(_PARTIAL + name))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder

    def share_unchanged(self, staged: Path) -> None:
        """Hard-link the weight files that an earlier checkpoint has byte for byte, such as a frozen backbone's."""
        for path in sorted(staged.glob("model-*.safetensors")):
            for name in reversed(self.names()):
                earlier = Path(self.where(name), path.name)
                link = staged / "link"
                with suppress(OSError):  # it has no such file, or the file system has no hard links
                    if not earlier.is_symlink() and filecmp.cmp(path, earlier, shallow=False):
                        link.hardlink_to(earlier)
                        link.replace(path)
                        link.unlink(missing_ok=True)  # renaming does nothing if both are already one file
                    break

    def publish(self, staged: Path, name: str) -> None:
        """Make the folder `staged` the checkpoint `name`.

        A valid checkpoint of that name is first renamed to the step's unscored one, so that a crash leaves one of them.
        """
        self.require_own()
        target = Path(self.where(name))
        stand_in = checkpoint_name(step_of(name), scored=False)
        if target.exists() and name != stand_in and name not in self.damaged:
            self.remove(stand_in)
            self._move(name, stand_in)
        self.remove(name)
        staged.rename(target)
        sync(target.parent)

    def remove(self, name: str) -> None:
        """Delete a checkpoint, if it exists."""
        path = Path(self.where(name))
        if not path.exists():
            return
        # Renamed first, so that a crash cannot leave half of it looking like a checkpoint.
        renamed = path.with_name(f"{_PARTIAL}removed-{name}")
        shutil.rmtree(renamed, ignore_errors=True)
        path.rename(renamed)
        if renamed.is_symlink():
            renamed.unlink()
        else:
            shutil.rmtree(renamed)

    def _move(self, name: str, to: str) -> None:
        Path(self.where(name)).rename(self.where(to))

    def _is_file(self, name: str) -> bool:
        return Path(self.where(name)).is_file()

    def _list(self, name: str = "") -> list[str]:
        with self._as_unreachable("read"), suppress(FileNotFoundError, NotADirectoryError):
            return [path.name for path in Path(self.where(name)).iterdir()]
        return []

    def _read(self, name: str) -> bytes | None:
        with self._as_unreachable("read"), suppress(FileNotFoundError, NotADirectoryError):
            return Path(self.where(name)).read_bytes()
        return None

    def _write(self, name: str, text: str) -> None:
        Path(self.location).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(self.where(name)), text)

    def _clear_partial(self) -> None:
        clear_partial(Path(self.location))

    @contextmanager
    def _as_unreachable(self, verb: str) -> Iterator[None]:
        """Turn a file system's errors into `Unreachable`."""
        try:
            yield
        except TrainctlError:
            raise
        except Exception as error:
            raise Unreachable(f"Cannot {verb} the checkpoint folder {self.location}: {cause(error)}.") from error


class RemoteStore(Store):
    """A folder of checkpoints behind an fsspec URL.

    Object stores cannot rename, so a checkpoint exists once its manifest, which is uploaded last, has arrived.
    """

    def __init__(self, location: str) -> None:
        import fsspec

        super().__init__(location)
        try:
            self._fs: Any = fsspec.core.url_to_fs(self.location, use_listings_cache=False)[0]
        except ImportError as error:
            hint = f"\n  {install_command('data')}" if location.startswith("s3") else ""
            raise InputError(f"Cannot open {location}: {cause(error)}.{hint}") from None
        except Exception as error:  # some back ends connect at once
            raise InputError(f"Cannot open {location}: {cause(error)}.") from None

    def open(self, name: str) -> Checkpoint:
        folder = Path(tempfile.mkdtemp(prefix="trainctl-"))
        try:
            with self._as_unreachable("read"), suppress(FileNotFoundError):  # what is missing is named below
                files = self._list(name)
                if MANIFEST in files:
                    for file in filter(is_checkpoint_file, files):
                        self._fs.get_file(self._key(f"{name}/{file}"), str(folder / file))
            checkpoint = Checkpoint.open(folder, self.where(name))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        weakref.finalize(checkpoint, shutil.rmtree, folder, ignore_errors=True)
        return checkpoint

    def staging(self, name: str, scratch: Path | None = None) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{_PARTIAL}{name}-", dir=scratch))

    def share_unchanged(self, staged: Path) -> None:
        """Do nothing, since an object store has no links."""

    def publish(self, staged: Path, name: str) -> None:
        stand_in = checkpoint_name(step_of(name), scored=False)
        if name != stand_in and name not in self.damaged and self._read(f"{name}/{MANIFEST}") is not None:
            self._upload(staged, stand_in)
        self._upload(staged, name)

    def _upload(self, staged: Path, name: str) -> None:
        self.require_own()
        self.remove(name)
        try:
            self._fs.makedirs(self._key(name), exist_ok=True)
            for path in sorted(staged.iterdir(), key=lambda path: (path.name == MANIFEST, path.name)):
                self.require_own()
                # Another process that opens the run clears away what has no manifest yet.
                if path.name == MANIFEST and len(self._list(name)) < len(list(staged.iterdir())) - 1:
                    raise OSError("some of its files were removed during the upload")
                self._fs.put_file(str(path), self._key(f"{name}/{path.name}"))
        except TakenOver:
            raise
        except Exception:
            with suppress(Exception):
                self.remove(name)
            raise

    def remove(self, name: str) -> None:
        manifest = self._key(f"{name}/{MANIFEST}")
        if self._fs.exists(manifest):
            self._fs.rm_file(manifest)
        with suppress(FileNotFoundError):
            self._fs.rm(self._key(name), recursive=True)

    def _move(self, name: str, to: str) -> None:
        self._fs.mv(self._key(name), self._key(to), recursive=True)

    def _is_file(self, name: str) -> bool:
        return False  # listing a file gives its own name, which is no checkpoint's file

    def _key(self, name: str) -> str:
        return self._fs._strip_protocol(self.where(name))

    def _list(self, name: str = "") -> list[str]:
        with self._as_unreachable("read"), suppress(FileNotFoundError):
            return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._key(name), detail=False)]
        return []

    def _read(self, name: str) -> bytes | None:
        with self._as_unreachable("read"), suppress(FileNotFoundError):
            return self._fs.cat_file(self._key(name))
        return None

    def _write(self, name: str, text: str) -> None:
        if not self.location.startswith(("s3", "gs", "gcs")):  # there it would create a mistyped bucket
            self._fs.makedirs(self._key(""), exist_ok=True)
        self._fs.pipe_file(self._key(name), text.encode())

    def _clear_partial(self) -> None:
        """Remove checkpoints without a manifest, which an interrupted upload or removal leaves."""
        for name in self.names():
            if MANIFEST not in self._list(name) and not self.holds_other_things(name):
                log.warning(f"{self.where(name)} is incomplete: it has no {MANIFEST}. It is removed.")
                self.remove(name)
