"""Tokenizing a corpus of documents, or of prompts with responses, into the disk cache.

A tokenizer's description without `start_ids` is that of a run in format 1, which keeps the way it was trained: no chat
template, no start token before a document, and documents that are not kept apart.
"""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.data.io.hashing import hash_text
from trainctl.data.text import corpus_files
from trainctl.data.text.cache_entry import CacheEntry, batched, digest_of, entry_name, token_dtype
from trainctl.data.text.chat_template import ChatTemplate, trained_tokens
from trainctl.data.text.corpus_files import Layout
from trainctl.data.text.lm_tokenizer import backend_of, with_start
from trainctl.data.text.messages import turn
from trainctl.utils.errors import InputError

_VERSION = 3  # of the files and of how text becomes tokens


class CachedTokens(CacheEntry):
    """One corpus in the cache."""

    @cached_property
    def pairs(self) -> np.ndarray | None:
        """The offsets of each prompt, its response and its end, of shape (pairs, 3). None for plain text."""
        return np.memmap(self.folder / "pairs.bin", "<i8", "r").reshape(-1, 3) if self.metadata["pairs"] else None

    @cached_property
    def document_ends(self) -> np.ndarray:
        """The offset after each document that is to be kept apart from the next."""
        return np.fromfile(self.folder / "documents.bin", "<i8")


def load_or_tokenize(path: Path, key: str, tokenizer: Mapping[str, Any], layout: Layout) -> CachedTokens:
    """Return a corpus's tokens from the cache, tokenizing it first if they are not there.

    Args:
        path: A text file, a folder of them or a table.
        key: The option that names `path`, for error messages.
        tokenizer: The result of `lm_tokenizer`, with the separator's token ids as `separator`.
        layout: How to read the files.
    """
    files = corpus_files.files_of(path, key)
    rules = [_VERSION, {name: value for name, value in tokenizer.items() if name != "name"}, asdict(layout)]
    write = partial(_write, files, _Encoder(tokenizer), layout, f"'{key}': {path}")
    return CachedTokens.load_or_write(entry_name(files, key, rules), path, write)


def format_1_fingerprint(path: Path, key: str, tokenizer: Mapping[str, Any], layout: Layout) -> str:
    """Return the fingerprint that a run in format 1 recorded for its training text."""
    names = ("text_column", "prompt_column", "response_column", "encoding")
    old_layout = {name: getattr(layout, name) for name in names}
    rules = [1, tokenizer["definition"], tokenizer["end_id"], tokenizer["separator"], old_layout]
    return entry_name(corpus_files.files_of(path, key), key, rules)


class _Encoder:
    """Turns pairs and documents into tokens, with one start and one end token each."""

    def __init__(self, tokenizer: Mapping[str, Any]) -> None:
        self.description = tokenizer
        self.is_format_1 = "start_ids" not in tokenizer
        self.saw_spaced_text = False
        self._end = [] if tokenizer["end_id"] is None else [tokenizer["end_id"]]

    @cached_property
    def _backend(self) -> Any:
        return backend_of(self.description)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.description)

    def pairs(self, prompts: Sequence[str], responses: Sequence[str]) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the tokens of each prompt and of its response."""
        description = self.description
        if description.get("chat_template"):
            dialogues = [[turn("user", a), turn("assistant", b)] for a, b in zip(prompts, responses, strict=True)]
            texts = [self._template.training_texts(dialogue)[0] for dialogue in dialogues]
            for ids, trained in trained_tokens(self._backend, texts):
                start = int(trained.argmax())
                yield ids[:start].tolist(), ids[start:].tolist()
            return
        prompt_ids = self._encode(prompts, special=self.is_format_1)
        response_ids = self._encode([self._without_end(text, description.get("stop_ids", [])) for text in responses])
        for prompt, response in zip(prompt_ids, response_ids, strict=True):
            has_end = bool(response) and response[-1] in description.get("stop_ids", ())
            prompt = with_start(prompt, description.get("start_ids", []))
            yield prompt + description["separator"], response if has_end else response + self._end

    def documents(self, pieces: Iterator[tuple[str, bool]]) -> Iterator[tuple[list[int], bool]]:
        """Yield the tokens of each piece of text, and whether it ends a document."""
        starts_document = True
        end = [] if self.is_format_1 else self._end
        for batch in batched(pieces, 64):
            texts = [self._without_end(text, end) if is_last else text for text, is_last in batch]
            for ids, (_, is_last) in zip(self._encode(texts), batch, strict=True):
                if starts_document:
                    ids = with_start(ids, self.description.get("start_ids", []))
                if is_last and (self.is_format_1 or ids[-1:] != self._end):
                    ids += self._end
                starts_document = is_last
                yield ids, is_last

    def _without_end(self, text: str, end_ids: list[int]) -> str:
        """Drop the white space after an end token that the text has already."""
        ends = tuple(map(self._backend.id_to_token, end_ids))
        return text.rstrip() if text.rstrip().endswith(ends) else text

    def _encode(self, texts: Sequence[str], special: bool = False) -> list[list[int]]:
        self.saw_spaced_text = self.saw_spaced_text or any(text != text.strip() for text in texts)
        return [encoding.ids for encoding in self._backend.encode_batch(list(texts), add_special_tokens=special)]


def _write(files: list[Path], encoder: _Encoder, layout: Layout, source: str, folder: Path) -> dict[str, Any]:
    """Tokenize `files` into a cache entry in `folder`, and return its metadata."""
    dtype = token_dtype(encoder.description["vocab_size"])
    columns = corpus_files.pair_columns(files[0], layout, reads_input=not encoder.is_format_1)
    count = 0
    prompt_hashes = array("Q")
    pair_offsets = array("q")
    document_ends = array("q")
    with (folder / "tokens.bin").open("wb") as tokens_file:
        if columns:
            for batch in batched(corpus_files.pairs(files[0], columns, layout), 256):
                prompt_hashes.extend(hash_text(prompt if prompt.strip() else response) for prompt, response in batch)
                for prompt_ids, response_ids in encoder.pairs(*zip(*batch, strict=True)):
                    pair_offsets.extend(np.cumsum([count, len(prompt_ids), len(response_ids)]).tolist())
                    tokens_file.write(np.array(prompt_ids + response_ids, dtype).tobytes())
                    count += len(prompt_ids) + len(response_ids)
        else:
            pieces = chain.from_iterable(corpus_files.pieces(path, layout) for path in files)
            for ids, ends_document in encoder.documents(pieces):
                tokens_file.write(np.array(ids, dtype).tobytes())
                count += len(ids)
                if ends_document and not encoder.is_format_1:
                    document_ends.append(count)
    if not count:
        raise InputError(f"{source} holds no text.")
    np.array(prompt_hashes, "<u8").tofile(folder / "prompts.bin")
    np.array(pair_offsets, "<i8").tofile(folder / "pairs.bin")
    np.array(document_ends, "<i8").tofile(folder / "documents.bin")
    return {
        "dtype": dtype,
        "pairs": bool(columns),
        "has_input": "input" in (columns or ()),
        "digest": digest_of(folder / "tokens.bin", folder / "pairs.bin", folder / "documents.bin"),
        "spaced_cells": encoder.saw_spaced_text and corpus_files.is_table(files[0]),  # format 1 stripped a cell
    }
