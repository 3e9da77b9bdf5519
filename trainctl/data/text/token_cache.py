"""A disk cache of tokenized corpora, which are memory-mapped for training."""

import hashlib
import json
import os
import shutil
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from trainctl.data.io.cache_folder import cache_folder
from trainctl.data.io.hashing import hash_text
from trainctl.data.text import corpus_files
from trainctl.data.text.corpus_files import Layout
from trainctl.storage.files import cause, sync
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require
from trainctl.utils.messages import log

T = TypeVar("T")

_VERSION = 2  # of the files and of how text becomes tokens


@dataclass
class CachedTokens:
    """One corpus in the cache. It pickles as its path, so each worker maps the files itself."""

    folder: Path

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return json.loads((self.folder / "facts.json").read_bytes())

    @cached_property
    def ids(self) -> np.ndarray:
        return np.memmap(self.folder / "tokens.bin", self.metadata["dtype"], "r")

    @cached_property
    def pairs(self) -> np.ndarray | None:
        """The offsets of each prompt, its response and its end, of shape (pairs, 3). None for plain text."""
        return np.memmap(self.folder / "pairs.bin", "<i8", "r").reshape(-1, 3) if self.metadata["pairs"] else None

    @cached_property
    def prompt_hashes(self) -> np.ndarray:
        """The hash of each pair's prompt, taken as text so that the hold-out does not depend on the tokenizer."""
        return np.fromfile(self.folder / "prompts.bin", "<u8").astype(np.uint64)

    def is_complete(self) -> bool:
        """Return whether every file exists and has its recorded size."""
        try:
            return all((self.folder / name).stat().st_size == size for name, size in self.metadata["bytes"].items())
        except (OSError, ValueError, KeyError):
            return False

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder}


def load_or_tokenize(path: Path, key: str, tokenizer: Mapping[str, Any], layout: Layout) -> CachedTokens:
    """Return a corpus's tokens from the cache, tokenizing it first if they are not there.

    The cache's key is the files' contents, the tokenizer and the layout, and not any name.

    Args:
        path: A text file, a folder of them or a table.
        key: The option that names `path`, for error messages.
        tokenizer: The result of `pretrained_tokenizer`, with the separator's token ids as `separator`.
        layout: How to read the files.
    """
    files = corpus_files.files_of(path, key)
    folder = cache_folder("tokens") / _cache_key(files, key, _VERSION, tokenizer, asdict(layout))
    if not CachedTokens(folder).is_complete():
        log.info(f"Tokenising {path}, once, into {folder}")
        temporary = folder.with_name(f".{folder.name}.{os.uname().nodename}.{os.getpid()}")
        try:
            temporary.mkdir(parents=True, exist_ok=True)
            if not _write(files, temporary, tokenizer, layout):
                raise InputError(f"'{key}': {path} holds no text.")
            if not CachedTokens(folder).is_complete():  # another process may have got there first
                shutil.rmtree(folder, ignore_errors=True)
                temporary.rename(folder)
        except OSError as error:
            if not CachedTokens(folder).is_complete():
                raise InputError(
                    f"Cannot write {folder}: {cause(error)}. TRAINCTL_CACHE chooses another place."
                ) from None
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
    return CachedTokens(folder)


def format_1_fingerprint(path: Path, key: str, tokenizer: Mapping[str, Any], layout: Layout) -> str:
    """Return the fingerprint that a run in format 1 recorded for its training text."""
    names = ("text_column", "prompt_column", "response_column", "encoding")
    old_layout = {name: getattr(layout, name) for name in names}
    return _cache_key(corpus_files.files_of(path, key), key, 1, tokenizer, old_layout)


def _cache_key(files: list[Path], key: str, version: int, tokenizer: Mapping[str, Any], layout: dict[str, Any]) -> str:
    rules = [version, tokenizer["definition"], tokenizer["end_id"], tokenizer["separator"], layout]
    digest = hashlib.sha256(json.dumps(rules).encode())
    try:
        for path in files:
            with path.open("rb") as file:
                digest.update(path.suffix.lower().encode() + hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise InputError(f"'{key}': cannot read {error.filename}: {cause(error)}.") from None
    return digest.hexdigest()[:32]


def _write(files: list[Path], folder: Path, tokenizer: Mapping[str, Any], layout: Layout) -> int:
    """Tokenize `files` into a cache entry in `folder`, and return the number of tokens."""
    backend = require("tokenizers", "hf").Tokenizer.from_str(tokenizer["definition"])
    backend.no_padding()
    backend.no_truncation()
    dtype = "<u2" if tokenizer["vocab_size"] <= 2**16 else "<u4"
    end = [] if tokenizer["end_id"] is None else [tokenizer["end_id"]]
    columns = corpus_files.pair_columns(files[0], layout)
    count = 0
    prompt_hashes = array("Q")
    has_spaced_cells = False

    def encode(texts: Sequence[str], special: bool = False) -> list[list[int]]:
        nonlocal has_spaced_cells
        if not has_spaced_cells and corpus_files.is_table(files[0]):
            has_spaced_cells = any(text != text.strip() for text in texts)
        return [encoding.ids for encoding in backend.encode_batch(list(texts), add_special_tokens=special)]

    with (folder / "tokens.bin").open("wb") as tokens_file, (folder / "pairs.bin").open("wb") as pairs_file:
        if columns:
            for batch in _batches(corpus_files.pairs(files[0], columns, layout), 256):
                prompts, responses = zip(*batch, strict=True)
                prompt_hashes.extend(hash_text(prompt if prompt.strip() else response) for prompt, response in batch)
                for prompt_ids, response_ids in zip(encode(prompts, special=True), encode(responses), strict=True):
                    prompt_ids += tokenizer["separator"]
                    response_ids += end
                    offsets = np.cumsum([count, len(prompt_ids), len(response_ids)])
                    pairs_file.write(offsets.astype("<i8").tobytes())
                    tokens_file.write(np.array(prompt_ids + response_ids, dtype).tobytes())
                    count += len(prompt_ids) + len(response_ids)
        else:
            pieces = chain.from_iterable(corpus_files.pieces(path, layout) for path in files)
            for piece_batch in _batches(pieces, 64):
                texts, document_ends = zip(*piece_batch, strict=True)
                for ids, ends_document in zip(encode(texts), document_ends, strict=True):
                    if ends_document:
                        ids += end
                    tokens_file.write(np.array(ids, dtype).tobytes())
                    count += len(ids)
    np.array(prompt_hashes, "<u8").tofile(folder / "prompts.bin")

    with (folder / "tokens.bin").open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update((folder / "pairs.bin").read_bytes())
    metadata = {
        "dtype": dtype,
        "pairs": bool(columns),
        "bytes": {path.name: path.stat().st_size for path in folder.iterdir()},
        "digest": digest.hexdigest()[:16],
        "spaced_cells": has_spaced_cells,  # format 1 stripped the spaces around a cell
    }
    (folder / "facts.json").write_text(json.dumps(metadata))
    for path in folder.iterdir():
        sync(path)
    return count


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch
