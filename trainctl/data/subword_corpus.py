"""`text_corpus` with a Hugging Face tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import DataModule
from trainctl.core.draws import address
from trainctl.core.errors import InputError
from trainctl.core.extras import require
from trainctl.core.info import DataInfo
from trainctl.core.messages import log
from trainctl.data import token_sets
from trainctl.data.corpus_files import Layout
from trainctl.data.token_cache import Tokens, tokenised
from trainctl.data.token_sets import Packed, Pairs
from trainctl.data.tokens import pretrained_tokenizer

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
        if "val" not in tokens and self.val_fraction:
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
            fingerprint=first.folder.name,
            extra={"vocab_size": tokenizer["vocab_size"]},
        )

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        return token_sets.collate(samples, self.info.preprocessing["tokenizer"]["pad_id"])

    def report(self) -> list[str]:
        return [f"{split}: {dataset.report()}" for split, dataset in self.datasets.items()]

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
        """The end of a text, since its windows are neighbours; of pairs, a seeded choice."""
        size = len(tokens.ids if tokens.pairs is None else tokens.pairs)
        held = max(2 if tokens.pairs is None else 1, round((self.val_fraction or 0) * size))
        parts: Any = (0, max(0, size - held)), (max(0, size - held), size)
        if tokens.pairs is not None:
            order = np.random.default_rng(address(seed, "hold out")).permutation(size)
            parts = np.sort(order[held:]), np.sort(order[:held])
        what = f"the last {held:,} tokens" if tokens.pairs is None else f"{held:,} of the {size:,} pairs"
        log.info(f"Holding out {what} for validation.")
        return {split: self._dataset(tokens, split, part) for split, part in zip(("train", "val"), parts, strict=True)}
