"""An entry of the disk cache of tokens: a folder that is written once, atomically, and then memory-mapped."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from trainctl.data.io.cache_folder import cache_folder
from trainctl.storage.files import cause, sync
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

T = TypeVar("T")

_METADATA = "facts.json"


@dataclass
class CacheEntry:
    """One tokenized file or folder. It pickles as its path, so each worker maps the files itself."""

    folder: Path

    @classmethod
    def load_or_write(cls, name: str, source: Path, write: Callable[[Path], dict[str, Any]]) -> Self:
        """Open the entry `name`. If it is not there, `write` fills a folder from `source` and returns its metadata."""
        folder = cache_folder("tokens") / name
        if cls(folder).is_complete():
            return cls(folder)
        log.info(f"Tokenising {source}, once, into {folder}")
        temporary = folder.with_name(f".{folder.name}.{os.uname().nodename}.{os.getpid()}")
        try:
            temporary.mkdir(parents=True, exist_ok=True)
            metadata = write(temporary)
            metadata["bytes"] = {path.name: path.stat().st_size for path in temporary.iterdir()}
            (temporary / _METADATA).write_text(json.dumps(metadata))
            for path in temporary.iterdir():
                sync(path)
            if not cls(folder).is_complete():  # another process may have got there first
                shutil.rmtree(folder, ignore_errors=True)
                temporary.rename(folder)
        except OSError as error:
            if not cls(folder).is_complete():
                raise InputError(
                    f"Cannot write {folder}: {cause(error)}. TRAINCTL_CACHE chooses another place."
                ) from None
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        return cls(folder)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return json.loads((self.folder / _METADATA).read_bytes())

    @cached_property
    def ids(self) -> np.ndarray:
        """All the tokens, one after another."""
        return np.memmap(self.folder / "tokens.bin", self.metadata["dtype"], "r")

    @cached_property
    def prompt_hashes(self) -> np.ndarray:
        """The hash of each sample's prompt, taken as text so that the hold-out does not depend on the tokenizer."""
        return np.fromfile(self.folder / "prompts.bin", "<u8").astype(np.uint64)

    def is_complete(self) -> bool:
        """Return whether every file exists and has its recorded size."""
        try:
            return all((self.folder / name).stat().st_size == size for name, size in self.metadata["bytes"].items())
        except (OSError, ValueError, KeyError):
            return False

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder}


def entry_name(files: Sequence[Path], key: str, rules: list[Any]) -> str:
    """Name an entry by the files' contents and by the `rules` that turn them into tokens, and not by any path.

    `key` is the option that names the files, for error messages.
    """
    digest = hashlib.sha256(json.dumps(rules).encode())
    try:
        for path in files:
            with path.open("rb") as file:
                digest.update(path.suffix.lower().encode() + hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise InputError(f"'{key}': cannot read {error.filename}: {cause(error)}.") from None
    return digest.hexdigest()[:32]


def digest_of(tokens: Path, *others: Path) -> str:
    """Return the fingerprint of an entry's tokens, and of the small files that say how they are divided."""
    with tokens.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    for path in others:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch
