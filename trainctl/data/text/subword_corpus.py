"""`text_corpus` with a Hugging Face tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import DataModule
from trainctl.core.info import DataInfo
from trainctl.data.io.hashing import split_fingerprint
from trainctl.data.splits.dataset_contents import find_copies
from trainctl.data.splits.holdout import hold_out
from trainctl.data.splits.positional_splits import hold_out_unstratified
from trainctl.data.text import corpus_files, token_sets
from trainctl.data.text.corpus_files import Layout
from trainctl.data.text.token_cache import Tokens, format_1_fingerprint, tokenised
from trainctl.data.text.token_sets import Packed, Pairs
from trainctl.data.text.tokenizer import pretrained_tokenizer
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require
from trainctl.utils.messages import log

_LONGEST_PROMPT = 1_000_000  # the task keeps a prompt's end, so the tokenizer must not cut it off


@dataclass
class SubwordCorpus(DataModule):
    files: dict[str, Path]
    tokenizer: str
    layout: Layout
    separator: str
    sequence_length: int
    eval_context: int
    val_fraction: float | None
    split_seed: int = 0

    def prepare(self) -> None:
        """Fills the cache once per node. A run that is only scored may lack the tokenizer's source or a file."""
        try:
            self._description = self._describe()
            for split in self.files:
                self._tokens(split, self._description)
        except InputError:
            pass  # `setup` meets the same fault, if it matters

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        if trained and "separator" not in trained.preprocessing.get("tokenizer", {}):
            raise InputError(
                "The model was not trained on a text corpus with a tokenizer, so it cannot score this one."
            )
        tokenizer = (
            trained.preprocessing["tokenizer"] if trained else getattr(self, "_description", None) or self._describe()
        )
        needed = [split for split in self.files if not (trained and split == "train" and "val" in self.files)]
        tokens = {split: self._tokens(split, tokenizer) for split in needed}
        self.datasets = {split: self._dataset(each, split) for split, each in tokens.items()}
        holds_out = "val" not in tokens and bool(self.val_fraction)
        self._held = np.zeros(0, dtype=np.int64)
        if holds_out:
            self.datasets |= self._hold_out(tokens["train"], seed)
        for split, dataset in self.datasets.items():
            if not len(dataset):
                raise InputError(f"The {split} text is too short: it needs at least two tokens.")
            if cut := getattr(dataset, "too_long", 0):
                log.warning(f"{cut:,} {split} pairs are cut to data.sequence_length={self.sequence_length} tokens.")
        first = next(iter(tokens.values()))
        preprocessing = {
            "type": "text",
            "tokenizer": tokenizer,
            "max_length": _LONGEST_PROMPT,
            "pairs": first.pairs is not None,
            "columns": {"text": self.layout.text_column if first.pairs is None else self.layout.prompt_column},
        }
        self.info = DataInfo(
            input_shape=[self.sequence_length],
            preprocessing=trained.preprocessing if trained else preprocessing,
            sizes={split: len(dataset) for split, dataset in self.datasets.items()},
            fingerprints={split: self._fingerprint(split, tokens) for split in self.datasets},
            holds_out=holds_out,
            extra={"vocab_size": tokenizer["vocab_size"]},
        )
        if self.resumed and not self.resumed.fingerprints and self._is_as_in_format_1(first, self.resumed):
            self.info.fingerprint = self.resumed.fingerprint
        if "train" in tokens and all(each.pairs is not None for each in tokens.values()):
            prompts = {split: each.prompt_hashes for split, each in tokens.items()}
            self.copies = find_copies(prompts | {"train": np.delete(prompts["train"], self._held)})

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        """The prompts. Of plain text the end is held out, and nothing is listed."""
        if not len(self._held):
            return
        path, held = self.files["train"], set(self._held.tolist())
        pairs = corpus_files.pairs(path, corpus_files.pair_columns(path, self.layout) or {}, self.layout)
        yield from ({"input": prompt} for index, (prompt, _) in enumerate(pairs) if index in held)

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        return token_sets.collate(samples, self.info.preprocessing["tokenizer"]["pad_id"])

    def report(self) -> list[str]:
        return [f"{split}: {dataset.report()}" for split, dataset in self.datasets.items()]

    def _fingerprint(self, split: str, tokens: dict[str, Tokens]) -> str:
        if split in tokens:
            return tokens[split].facts["digest"]
        return tokens["train"].facts["digest"] + split_fingerprint(split, self._held)

    def _is_as_in_format_1(self, tokens: Tokens, resumed: DataInfo) -> bool:
        """Whether the files are those of a run in format 1, and read as they did. Their encoding may be named since."""
        tokenizer = resumed.preprocessing["tokenizer"]
        layouts = (self.layout, replace(self.layout, encoding=None))
        known = [format_1_fingerprint(self.files["train"], "data.train", tokenizer, layout) for layout in layouts]
        return not tokens.facts["spaced_cells"] and resumed.fingerprint in known

    def _describe(self) -> dict[str, Any]:
        tokenizer = pretrained_tokenizer(self.tokenizer)
        backend = require("tokenizers", "hf").Tokenizer.from_str(tokenizer["definition"])
        return tokenizer | {"separator": backend.encode(self.separator, add_special_tokens=False).ids}

    def _tokens(self, split: str, tokenizer: dict[str, Any]) -> Tokens:
        return tokenised(self.files[split], f"data.{split}", tokenizer, self.layout)

    def _dataset(self, tokens: Tokens, split: str, part: Any = None) -> Packed | Pairs:
        if tokens.pairs is not None:
            return Pairs(tokens, np.arange(len(tokens.pairs)) if part is None else part, self.sequence_length)
        start, stop = part or (0, len(tokens.ids))
        return Packed(tokens, start, stop, self.sequence_length, 0 if split == "train" else self.eval_context)

    def _hold_out(self, tokens: Tokens, seed: int) -> dict[str, Packed | Pairs]:
        """The end of a text, since its windows are neighbours; of pairs, a choice by their prompts."""
        size = len(tokens.ids if tokens.pairs is None else tokens.pairs)
        held = max(2 if tokens.pairs is None else 1, round((self.val_fraction or 0) * size))
        parts: Any = (0, max(0, size - held)), (max(0, size - held), size)
        if tokens.pairs is not None:
            if self.split_by == "position":
                chosen = hold_out_unstratified(size, held, seed)
            else:
                chosen = hold_out(
                    tokens.prompt_hashes, np.zeros(size, np.int64), self.val_fraction or 0, self.split_seed
                )
            if not chosen.any():
                raise InputError("All pairs have the same prompt, so none can be held out. Set data.val_fraction=0.")
            self._held = np.flatnonzero(chosen)
            held = len(self._held)
            parts = np.flatnonzero(~chosen), self._held
        what = f"the last {held:,} tokens" if tokens.pairs is None else f"{held:,} of the {size:,} pairs"
        log.info(f"Holding out {what} for validation.")
        return {split: self._dataset(tokens, split, part) for split, part in zip(("train", "val"), parts, strict=True)}
