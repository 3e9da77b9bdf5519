"""One checkpoint: a folder of files, and a manifest with their sizes and checksums."""

from __future__ import annotations

import dataclasses
import errno
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainctl.core.duration import Duration
from trainctl.core.info import DataInfo
from trainctl.storage.files import FORMAT, cause, from_yaml, sync, to_json
from trainctl.storage.migration import migrate_data
from trainctl.utils.errors import InputError

MANIFEST = "manifest.json"
_REQUIRED = ("config.yaml", "data.json", "progress.json")
_FILE = re.compile(
    r"config\.yaml|(data|progress|manifest|state|extra|model\.safetensors\.index)\.json"
    r"|(model|state|extra)(-\d+-of-\d+|-\d+-rank-\d+|-unsharded)?\.safetensors"
)

ReadTensors = Callable[[list[Path]], dict[str, Any]]
"""Loads the tensors in some of a checkpoint's files, by name."""


class Damaged(InputError):
    """A checkpoint that is incomplete or fails its checksums."""


@dataclass
class Checkpoint:
    """A verified checkpoint in a local folder. `open` makes one."""

    path: Path
    location: str  # where it is kept: `path`, or the URL that it was fetched from
    files: list[str]
    run_id: str
    progress: dict[str, Any]
    """The clock, the latest metrics, the ranking, and whether the step was `scored` and the run `done`."""
    format: int = FORMAT
    """The format that it was written in. `info` is migrated to the current one."""

    @classmethod
    def open(cls, path: Path, location: str | None = None) -> Checkpoint:
        """Verify the folder `path` against its manifest. Raise `Damaged` if they differ."""
        location = location or str(path)
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            refuse_newer(manifest["format"], location)
            files = dict(manifest["files"])
            run_id = str(manifest["run_id"])
            if not set(_REQUIRED) <= set(files) or any("/" in name for name in files):
                raise ValueError
            for name, expected in files.items():
                if not (path / name).is_file():
                    raise Damaged(f"{location} is damaged: {name} is missing.")
                size = (path / name).stat().st_size
                if size != expected["bytes"]:
                    raise Damaged(f"{location} is damaged: {name} has {size:,} bytes, not {expected['bytes']:,}.")
                if _digest(path / name) != expected["sha256"]:
                    raise Damaged(f"{location} is damaged: {name} fails its checksum.")
            progress = {"base": {}} | json.loads((path / "progress.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(f"{location} is incomplete: it has no {MANIFEST}.") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Damaged(f"{location} is damaged: its {MANIFEST} cannot be read.") from None
        except OSError as error:
            kind = Damaged if error.errno == errno.EIO else InputError
            raise kind(f"Cannot read {location}: {cause(error)}.") from None
        return cls(path, location, list(files), run_id, progress, manifest["format"])

    @cached_property
    def config(self) -> dict[str, Any]:
        return from_yaml(self.path / "config.yaml", f"{self.location}/config.yaml")

    @cached_property
    def info(self) -> DataInfo:
        return read_info((self.path / "data.json").read_bytes(), self.format)

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def step(self) -> int:
        return self.progress["clock"]["step"]

    @property
    def full(self) -> bool:
        """Whether it has the training state that a resume needs, which a weights-only save lacks."""
        return "state.json" in self.files

    def extended_by(self, max_duration: Duration) -> bool:
        """Return whether `max_duration` is longer than the one that the run had."""
        before = Duration.parse(self.progress["max_duration"])
        if before.unit == max_duration.unit:
            return max_duration.value > before.value
        counter = {"ep": "epochs", "ba": "step", "sp": "samples", "tok": "tokens", "sec": "seconds"}[max_duration.unit]
        return max_duration.value > {**self.progress["clock"], "epochs": self.progress["epochs"]}[counter]

    def weights(self, read: ReadTensors | None = None) -> dict[str, Any]:
        """Return the model's state dict to evaluate and predict with: the averaged weights, if there are any.

        The tensors are whole, unless `read` loads them in another way.
        """
        from trainctl.storage import tensors

        weights = self._tensors("model", read)
        if "extra.json" in self.files:
            weights |= tensors.read_tree(self.path / "extra.json", self._tensors("extra"))["model"]
        return weights

    def task_state(self) -> dict[str, Any]:
        """Return the entries of the task's state dict that are not the model's."""
        from trainctl.storage import tensors

        if "extra.json" not in self.files:
            return {}
        return tensors.read_tree(self.path / "extra.json", self._tensors("extra"))["task"]

    def state(self, read: ReadTensors | None = None) -> dict[str, Any]:
        """Return everything else that training needs, by the name of the part."""
        from trainctl.storage import tensors

        return tensors.read_tree(self.path / "state.json", self._tensors("state", read))

    def _tensors(self, stem: str, read: ReadTensors | None = None) -> dict[str, Any]:
        from trainctl.storage import tensors

        return (read or tensors.read)(self._tensor_files(stem))

    def _tensor_files(self, stem: str) -> list[Path]:
        return [self.path / name for name in self.files if name.startswith(stem) and name.endswith(".safetensors")]


def seal(folder: Path, run_id: str) -> None:
    """Sync the files in `folder` and write the manifest, without which they are not a checkpoint."""
    files = {}
    for path in sorted(folder.iterdir()):
        if path.name != MANIFEST:
            sync(path)
            files[path.name] = {"bytes": path.stat().st_size, "sha256": _digest(path)}
    (folder / MANIFEST).write_text(to_json({"format": FORMAT, "run_id": run_id, "files": files}), encoding="utf-8")
    sync(folder / MANIFEST)
    sync(folder)


def is_checkpoint_file(name: str) -> bool:
    return _FILE.fullmatch(name) is not None


def shard_file_name(stem: str, number: int, rank: int) -> str:
    return f"{stem}-{number:05}-rank-{rank:05}.safetensors"


def is_shard_file(name: str) -> bool:
    return "-rank-" in name


def describe_data(info: DataInfo) -> str:
    """Return the text of a checkpoint's `data.json`."""
    return json.dumps(dataclasses.asdict(info), indent=2) + "\n"


def refuse_newer(stored_format: int, location: object) -> None:
    """Raise `InputError` if a newer trainctl wrote what is at `location`."""
    if stored_format > FORMAT:
        raise InputError(
            f"{location} has format {stored_format}, and this trainctl reads up to format {FORMAT}. Upgrade trainctl."
        )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_info(text: bytes, stored_format: int) -> DataInfo:
    """Read a checkpoint's `data.json`."""
    saved = migrate_data(json.loads(text), stored_format)
    return DataInfo(**{field.name: saved[field.name] for field in dataclasses.fields(DataInfo) if field.name in saved})
