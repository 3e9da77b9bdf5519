"""The data module that `text_corpus` builds for a Hugging Face tokenizer."""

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
from trainctl.data.text.lm_tokenizer import backend_of, lm_tokenizer, with_end_of_turn
from trainctl.data.text.token_cache import CachedTokens, format_1_fingerprint, load_or_tokenize
from trainctl.data.text.token_sets import PackedDataset, PromptResponseDataset
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.text import plural

_MAX_PROMPT_LENGTH = 1_000_000  # the task keeps a prompt's end, so the tokenizer must not cut it off


@dataclass
class SubwordCorpus(DataModule):
    """A data module of token windows, or of prompts with their responses, read from the token cache.

    `files` has each split's path, and `separator` is `prompt_separator`. For the other fields, see `text_corpus`.
    """

    files: dict[str, Path]
    tokenizer: str
    layout: Layout
    separator: str
    sequence_length: int
    eval_context: int
    val_fraction: float | None
    split_seed: int = 0

    def prepare(self) -> None:
        """Fill the token cache, once per node.

        Errors are ignored here, since a run that is only evaluated may lack the tokenizer's source or a file.
        """
        try:
            self._prepared_tokenizer = self._load_tokenizer()
            for split in self.files:
                self._tokens(split, self._prepared_tokenizer)
        except InputError:
            pass  # `setup` raises the same error, if it matters

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        """Open each split's cached tokens, hold out a validation split if there is none, and fill in `info`."""
        if trained and "separator" not in trained.preprocessing.get("tokenizer", {}):
            raise InputError(
                "The model was not trained on a text corpus with a tokenizer, so it cannot be evaluated on this one."
            )
        if trained:
            tokenizer = trained.preprocessing["tokenizer"]
        else:
            tokenizer = getattr(self, "_prepared_tokenizer", None) or self._load_tokenizer()
        self._start_ids = tokenizer.get("start_ids", [])
        # Evaluating a model on separate files does not need the training text.
        skips_train = trained and "val" in self.files and not self.evaluates_train
        needed = [split for split in self.files if not (skips_train and split == "train")]
        tokens = {split: self._tokens(split, tokenizer) for split in needed}
        self.datasets = {split: self._dataset(cached, split) for split, cached in tokens.items()}
        holds_out = "val" not in tokens and bool(self.val_fraction)
        self._held = np.zeros(0, dtype=np.int64)
        if holds_out:
            self.datasets |= self._hold_out(tokens["train"], seed)
        for split, dataset in self.datasets.items():
            if not len(dataset):
                raise InputError(f"The {split} text is too short: it needs at least two tokens.")
            if cut := getattr(dataset, "too_long", 0):
                log.warning(
                    f"{split}: {plural(cut, 'pair')} cut to data.sequence_length={self.sequence_length} tokens."
                )
        first = next(iter(tokens.values()))
        preprocessing = {
            "type": "text",
            "tokenizer": tokenizer,
            "max_length": _MAX_PROMPT_LENGTH,
            "pairs": first.pairs is not None,
            "columns": {"text": self.layout.text_column if first.pairs is None else self.layout.prompt_column},
        }
        if first.metadata["has_input"]:
            preprocessing["columns"]["input"] = "input"
        self.info = DataInfo(
            input_shape=[self.sequence_length],
            preprocessing=trained.preprocessing if trained else preprocessing,
            sizes={split: len(dataset) for split, dataset in self.datasets.items()},
            fingerprints={split: self._fingerprint(split, tokens) for split in self.datasets},
            holds_out=holds_out,
            extra={"vocab_size": tokenizer["vocab_size"]},
        )
        if self.resumed and not self.resumed.fingerprints and self._matches_format_1(first, self.resumed):
            self.info.fingerprint = self.resumed.fingerprint
        if "train" in tokens and all(cached.pairs is not None for cached in tokens.values()):
            prompts = {split: cached.prompt_hashes for split, cached in tokens.items()}
            self.copies = find_copies(prompts | {"train": np.delete(prompts["train"], self._held)})

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the held-out prompts. For plain text, whose end is held out, yield nothing."""
        if not len(self._held):
            return
        path = self.files["train"]
        held = set(self._held.tolist())
        columns = corpus_files.pair_columns(path, self.layout, "input" in self.info.preprocessing["columns"])
        pairs = corpus_files.pairs(path, columns or {}, self.layout)
        yield from ({"input": prompt} for index, (prompt, _) in enumerate(pairs) if index in held)

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        return token_sets.collate(samples, self.info.preprocessing["tokenizer"]["pad_id"])

    def report(self) -> list[str]:
        return [f"{split}: {dataset.report()}" for split, dataset in self.datasets.items()]

    def _fingerprint(self, split: str, tokens: dict[str, CachedTokens]) -> str:
        if split in tokens:
            return tokens[split].metadata["digest"]
        return tokens["train"].metadata["digest"] + split_fingerprint(split, self._held)

    def _matches_format_1(self, tokens: CachedTokens, resumed: DataInfo) -> bool:
        """Return whether the files are those of a resumed run in format 1, and are read the same way.

        The config may have been given their encoding since.
        """
        tokenizer = resumed.preprocessing["tokenizer"]
        layouts = (self.layout, replace(self.layout, encoding=None))
        known = [format_1_fingerprint(self.files["train"], "data.train", tokenizer, layout) for layout in layouts]
        return not tokens.metadata["spaced_cells"] and resumed.fingerprint in known

    def _load_tokenizer(self) -> dict[str, Any]:
        """Return the tokenizer's description, with the token ids of the separator."""
        tokenizer = lm_tokenizer(self.tokenizer, chat=False)
        tokenizer["separator"] = backend_of(tokenizer).encode(self.separator, add_special_tokens=False).ids
        if self.resumed and "start_ids" not in self.resumed.preprocessing["tokenizer"]:
            return {key: tokenizer[key] for key in self.resumed.preprocessing["tokenizer"]}  # as in format 1
        path = self.files["train"]
        has_pairs = path.is_file() and corpus_files.pair_columns(path, self.layout) is not None
        if not (has_pairs and tokenizer["chat_template"]):
            return tokenizer | {"chat_template": None}
        if self.separator != "\n":
            raise InputError(
                f"'data.prompt_separator' would do nothing, since prompts go through the chat template of "
                f"'{self.tokenizer}'. For another format, use +recipe=chat_sft data.chat_template=FILE."
            )
        return with_end_of_turn(tokenizer)

    def _tokens(self, split: str, tokenizer: dict[str, Any]) -> CachedTokens:
        return load_or_tokenize(self.files[split], f"data.{split}", tokenizer, self.layout)

    def _dataset(self, tokens: CachedTokens, split: str, part: Any = None) -> PackedDataset | PromptResponseDataset:
        """Build a split's dataset from all the tokens, or from `part`: indices of pairs, or a text's (start, stop)."""
        if tokens.pairs is not None:
            indices = np.arange(len(tokens.pairs)) if part is None else part
            return PromptResponseDataset(tokens, indices, self.sequence_length, self._start_ids)
        start, stop = part or (0, len(tokens.ids))
        context = 0 if split == "train" else self.eval_context
        return PackedDataset(tokens, start, stop, self.sequence_length, context)

    def _hold_out(self, tokens: CachedTokens, seed: int) -> dict[str, PackedDataset | PromptResponseDataset]:
        """Divide the training tokens into a training and a validation dataset."""
        if tokens.pairs is None:
            train, val = self._split_text(len(tokens.ids), tokens.document_ends)
        else:
            train, val = self._split_pairs(tokens, len(tokens.pairs), seed)
        return {"train": self._dataset(tokens, "train", train), "val": self._dataset(tokens, "val", val)}

    def _split_text(self, size: int, document_ends: np.ndarray) -> tuple[Any, Any]:
        """Return the training and validation ranges. The end is held out, since neighbouring windows are related."""
        held = max(2, round((self.val_fraction or 0) * size))
        boundary = max(0, size - held)
        if len(document_ends) > 1:
            nearest = int(document_ends[np.abs(document_ends[:-1] - boundary).argmin()])
            if abs(nearest - boundary) <= self.sequence_length:  # so that no short document is on both sides
                boundary = nearest
        log.info(f"Holding out the last {size - boundary:,} tokens for validation.")
        return (0, boundary), (boundary, size)

    def _split_pairs(self, tokens: CachedTokens, size: int, seed: int) -> tuple[Any, Any]:
        """Return the indices of the training and validation pairs, which are chosen by their prompts."""
        fraction = self.val_fraction or 0
        if self.split_by == "position":
            is_held = hold_out_unstratified(size, max(1, round(fraction * size)), seed)
        else:
            is_held = hold_out(tokens.prompt_hashes, np.zeros(size, np.int64), fraction, self.split_seed)
        if not is_held.any():
            raise InputError("All pairs have the same prompt, so none can be held out. Set data.val_fraction=0.")
        self._held = np.flatnonzero(is_held)
        log.info(f"Holding out {len(self._held):,} of the {size:,} pairs for validation.")
        return np.flatnonzero(~is_held), self._held
