"""A corpus tokenised once, into a file that is mapped into memory."""

import hashlib
import json
import os
import shutil
from array import array
from collections.abc import Iterable, Iterator, Mapping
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
class Tokens:
    """It pickles as its path, so a worker maps the file for itself."""

    folder: Path

    @cached_property
    def facts(self) -> dict[str, Any]:
        return json.loads((self.folder / "facts.json").read_bytes())

    @cached_property
    def ids(self) -> np.ndarray:
        return np.memmap(self.folder / "tokens.bin", self.facts["dtype"], "r")

    @cached_property
    def pairs(self) -> np.ndarray | None:
        """For prompts and responses, a row each: where its prompt starts, where its response does, and its end."""
        return np.memmap(self.folder / "pairs.bin", "<i8", "r").reshape(-1, 3) if self.facts["pairs"] else None

    @cached_property
    def prompt_hashes(self) -> np.ndarray:
        """Of each pair's prompt as text, so that its hold-out does not depend on the tokenizer."""
        return np.fromfile(self.folder / "prompts.bin", "<u8").astype(np.uint64)

    def is_whole(self) -> bool:
        try:
            return all((self.folder / name).stat().st_size == size for name, size in self.facts["bytes"].items())
        except (OSError, ValueError, KeyError):
            return False

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder}


def tokenised(path: Path, key: str, tokenizer: Mapping[str, Any], layout: Layout) -> Tokens:
    """From the cache, where it is kept by the files' content, the tokenizer and the layout, and not by any name."""
    files = corpus_files.files_of(path, key)
    folder = cache_folder("tokens") / _digest(files, key, _VERSION, tokenizer, asdict(layout))
    if not Tokens(folder).is_whole():
        log.info(f"Tokenising {path}, once, into {folder}")
        aside = folder.with_name(f".{folder.name}.{os.uname().nodename}.{os.getpid()}")
        try:
            aside.mkdir(parents=True, exist_ok=True)
            if not _write(files, aside, tokenizer, layout):
                raise InputError(f"'{key}': {path} holds no text.")
            if not Tokens(folder).is_whole():  # another process may have got there first
                shutil.rmtree(folder, ignore_errors=True)
                aside.rename(folder)
        except OSError as error:
            if not Tokens(folder).is_whole():
                raise InputError(
                    f"Cannot write {folder}: {cause(error)}. TRAINCTL_CACHE chooses another place."
                ) from None
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    return Tokens(folder)


def format_1_fingerprint(path: Path, key: str, tokenizer: Mapping[str, Any], layout: Layout) -> str:
    """What a run in format 1 recorded of its training text."""
    names = ("text_column", "prompt_column", "response_column", "encoding")
    return _digest(corpus_files.files_of(path, key), key, 1, tokenizer, {name: getattr(layout, name) for name in names})


def _digest(files: list[Path], key: str, version: int, tokenizer: Mapping[str, Any], layout: dict[str, Any]) -> str:
    rules = [version, tokenizer["definition"], tokenizer["end_id"], tokenizer["separator"], layout]
    digest = hashlib.sha256(json.dumps(rules).encode())
    try:
        for each in files:
            with each.open("rb") as file:
                digest.update(each.suffix.lower().encode() + hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise InputError(f"'{key}': cannot read {error.filename}: {cause(error)}.") from None
    return digest.hexdigest()[:32]


def _write(files: list[Path], folder: Path, tokenizer: Mapping[str, Any], layout: Layout) -> int:
    """Returns the number of tokens."""
    backend = require("tokenizers", "hf").Tokenizer.from_str(tokenizer["definition"])
    backend.no_padding()
    backend.no_truncation()
    dtype = "<u2" if tokenizer["vocab_size"] <= 2**16 else "<u4"
    end = [] if tokenizer["end_id"] is None else [tokenizer["end_id"]]
    columns, count = corpus_files.pair_columns(files[0], layout), 0
    prompt_hashes = array("Q")
    spaced = False

    def encode(texts: Iterable[str], special: bool = False) -> list[list[int]]:
        nonlocal spaced
        texts = list(texts)
        spaced = spaced or (corpus_files.is_table(files[0]) and any(text != text.strip() for text in texts))
        return [each.ids for each in backend.encode_batch(texts, add_special_tokens=special)]

    with (folder / "tokens.bin").open("wb") as tokens, (folder / "pairs.bin").open("wb") as spans:
        for batch in _batches(corpus_files.pairs(files[0], columns, layout) if columns else (), 256):
            prompts, responses = zip(*batch, strict=True)
            prompt_hashes.extend(hash_text(prompt if prompt.strip() else response) for prompt, response in batch)
            for prompt, response in zip(encode(prompts, special=True), encode(responses), strict=True):
                prompt += tokenizer["separator"]
                spans.write(np.cumsum([count, len(prompt), len(response + end)]).astype("<i8").tobytes())
                count += tokens.write(np.array(prompt + response + end, dtype).tobytes()) // np.dtype(dtype).itemsize
        texts = () if columns else chain.from_iterable(corpus_files.pieces(each, layout) for each in files)
        for parts in _batches(texts, 64):
            for ids, (_, ends) in zip(encode(text for text, _ in parts), parts, strict=True):
                count += tokens.write(np.array(ids + end * ends, dtype).tobytes()) // np.dtype(dtype).itemsize
    np.array(prompt_hashes, "<u8").tofile(folder / "prompts.bin")
    with (folder / "tokens.bin").open("rb") as tokens_file:
        contents = hashlib.file_digest(tokens_file, "sha256")
    contents.update((folder / "pairs.bin").read_bytes())
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    facts = {"dtype": dtype, "pairs": bool(columns), "bytes": sizes, "digest": contents.hexdigest()[:16]}
    facts["spaced_cells"] = spaced  # format 1 stripped them
    (folder / "facts.json").write_text(json.dumps(facts))
    for path in folder.iterdir():
        sync(path)
    return count


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch
