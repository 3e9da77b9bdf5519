"""The data modules for dialogues and for preferences."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from torch.utils.data import Dataset

from trainctl.core.data import DataModule, KeyRoles
from trainctl.core.info import DataInfo
from trainctl.core.schema import Count, Range
from trainctl.data.chat.packing import ChatSample, PackedBatch, pack
from trainctl.data.chat.report import describe_file, describe_lengths, describe_omissions, show_sample
from trainctl.data.chat.tokenizing import CachedDialogues, Rules, load_or_tokenize
from trainctl.data.io.hashing import split_fingerprint
from trainctl.data.splits.dataset_contents import find_copies
from trainctl.data.splits.holdout import hold_out
from trainctl.data.text.chat_template import is_default_template
from trainctl.data.text.dialogues import DialogueLayout, read_dialogues
from trainctl.data.text.lm_tokenizer import backend_of, lm_tokenizer, positions_of, with_end_of_turn
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_DEFAULT_LENGTH = 2048
_CPU_PASS_TOKENS = 3072  # longer passes are no faster there
_MAX_PROMPT_LENGTH = 1_000_000  # the task keeps a prompt's end, so the tokenizer must not cut it off


class ChatDataset(Dataset[ChatSample]):
    """Some of the samples of a tokenized file."""

    def __init__(self, cached: CachedDialogues, indices: np.ndarray) -> None:
        self.cached = cached
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> ChatSample:
        return self.cached.sample(self.indices[index])

    def records(self) -> np.ndarray:
        """Return the records of `CachedDialogues.samples` for these samples."""
        return self.cached.samples[self.indices]


@dataclass(kw_only=True, eq=False)
class Dialogues(DataModule):
    """Dialogues for supervised fine-tuning, in which only the assistant's turns are trained. A batch is packed.

    Args:
        train: A JSON, JSON Lines, CSV or Parquet file: `messages`, ShareGPT, Alpaca, or prompts with completions.
        val: The validation file, in any of those layouts.
        test: The test file.
        val_fraction: Without `val`, the fraction to hold out, chosen by the user's first turn.
        split_seed: The seed that chooses the held-out rows.
        tokenizer: The name or folder of a Hugging Face tokenizer.
        chat_template: A Jinja file, in place of the tokenizer's own template.
        added_tokens: Texts that become one new token each.
        sequence_length: The most tokens of a dialogue. None is 2,048, or the model's positions if those are fewer.
        messages_column: The column of turns. None looks for the usual names, here and below.
            So does `val` or `test`, if it lacks a named column.
        prompt_column: The column of prompts.
        input_column: A column that is put under the prompt, as Alpaca's `input` is.
        response_column: The column of responses.
        system_column: The column of system prompts.
        encoding: The files' text encoding, or None to detect it.
        delimiter: A table's delimiter, as a character or a name such as `tab`, or None to detect it.
    """

    train: Path | str | None
    tokenizer: str
    val: Path | str | None = None
    test: Path | str | None = None
    val_fraction: Annotated[float, Range(0, 0.9)] | None = 0.05
    split_seed: Count = 0
    chat_template: Path | str | None = None
    added_tokens: list[str] | None = None
    sequence_length: Annotated[int, Range(2, 2**20)] | None = None
    messages_column: str | None = None
    prompt_column: str | None = None
    input_column: str | None = None
    response_column: str | None = None
    system_column: str | None = None
    encoding: str | None = None
    delimiter: str | None = None

    key_roles = KeyRoles(fixed=("chat_template", "added_tokens"), training_files="train")
    holds_preferences: ClassVar[bool] = False

    def prepare(self) -> None:
        """Fill the token cache, once per node.

        Errors are ignored here, since a run that is only evaluated may lack the tokenizer's source or a file.
        """
        with suppress(InputError):  # `setup` raises the same error, if it matters
            self._prepared_rules = self._rules(self.resumed)
            for split, path in self._files().items():
                _tokenize(path, split, self._prepared_rules)

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        """Open each split's cached tokens, hold out a validation split if there is none, and fill in `info`."""
        rules = None if trained else getattr(self, "_prepared_rules", None)
        rules = rules or self._rules(trained or self.resumed)
        self._layout = rules.layout
        self._openings: dict[str, list[str]] = {}
        files = self._files()
        self._cached = {split: _tokenize(path, split, rules) for split, path in files.items()}
        indices = {split: np.arange(len(cached.samples)) for split, cached in self._cached.items()}
        self.datasets = {split: ChatDataset(cached, indices[split]) for split, cached in self._cached.items()}
        fingerprints: dict[str, Any] = {split: cached.metadata["digest"] for split, cached in self._cached.items()}
        if is_default_template(rules.tokenizer["chat_template"]) and not trained:
            log.info(f"'{self.tokenizer}' has no chat template, so turns begin with '### User:' and '### Assistant:'.")
        for split, cached in self._cached.items():
            for line in describe_omissions(cached.metadata, files[split], rules.length):
                log.warning(line)

        holds_out = "train" in files and "val" not in files and bool(self.val_fraction)
        if holds_out:
            self._hold_out()
            fingerprints["val"] = fingerprints["train"] + split_fingerprint("val", self.datasets["val"].indices)
        if "train" in files:
            prompts = {split: data.cached.prompt_hashes[data.indices] for split, data in self.datasets.items()}
            self.copies = find_copies(prompts)
        named = rules.layout.named()
        preprocessing = {
            "type": "text",
            "tokenizer": rules.tokenizer,
            "max_length": _MAX_PROMPT_LENGTH,
            "sequence_length": rules.length,
            "pairs": True,
            "columns": {"text" if key == "prompt" else key: name for key, name in named.items()},
        }
        longest = max(cached.metadata["longest"] for cached in self._cached.values())
        self.info = DataInfo(
            preprocessing=trained.preprocessing if trained else preprocessing,
            sizes={split: len(dataset) for split, dataset in self.datasets.items()},
            fingerprints=fingerprints,
            holds_out=holds_out,
            extra={
                "vocab_size": rules.tokenizer["vocab_size"],
                "longest_sequence": longest,
                "holds_preferences": self.holds_preferences,
            },
        )

    def collate(self, samples: list[Any]) -> PackedBatch:
        return pack(samples)

    def first_microbatch_size(self, device: torch.device) -> int | None:
        """On a CPU, which is killed before it reports a lack of memory, take as many of the longest samples as fit."""
        if device.type != "cpu":
            return None
        records = np.concatenate([dataset.records() for dataset in self.datasets.values()])
        longest_first = np.sort(records["stop"] - records["start"])[::-1]
        return max(1, int(np.searchsorted(longest_first.cumsum(), _CPU_PASS_TOKENS, side="right")))

    def sample_keys(self, split: str) -> np.ndarray:
        """Return the hash of each sample of a split, as its batch has it under `keys`."""
        return self.datasets[split].records()["key"]

    def describe_sample(self, split: str, index: int) -> dict[str, Any]:
        if split not in self._openings:
            self._openings[split] = list(self._read_openings(split))
        return {"input": self._openings[split][index]}

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        if self.info.holds_out:
            yield from ({"input": opening} for opening in self._read_openings("val"))

    def report(self) -> list[str]:
        lines = [f"{split}: {describe_lengths(data.cached, data.indices)}" for split, data in self.datasets.items()]
        for split, cached in self._cached.items():
            lines += [f"data.{split}: {line}" for line in describe_file(cached.metadata)]
        backend = backend_of(self.info.preprocessing["tokenizer"])
        return [*lines, *show_sample(self.datasets["train"][0], backend, self.holds_preferences)]

    def _files(self) -> dict[str, Path]:
        paths = {"train": self.train, "val": self.val, "test": self.test}
        return {split: Path(path) for split, path in paths.items() if path}

    def _rules(self, stored: DataInfo | None) -> Rules:
        """Return how files become tokens. A stored run keeps its tokenizer and its template."""
        layout = DialogueLayout(**{option.name: getattr(self, option.name, None) for option in fields(DialogueLayout)})
        if stored is None:
            tokenizer = with_end_of_turn(
                lm_tokenizer(self.tokenizer, True, self.chat_template, self.added_tokens or ())
            )
            length = self.sequence_length or min(_DEFAULT_LENGTH, positions_of(self.tokenizer) or _DEFAULT_LENGTH)
        else:
            tokenizer = stored.preprocessing.get("tokenizer", {})
            if not tokenizer.get("chat_template"):
                raise InputError("The model was not trained through a chat template, so it cannot take dialogues.")
            length = self.sequence_length or stored.preprocessing.get("sequence_length", _DEFAULT_LENGTH)
        return Rules(tokenizer, layout, length, self.holds_preferences)

    def _hold_out(self) -> None:
        cached = self._cached["train"]
        hashes = cached.prompt_hashes
        is_held = hold_out(hashes, np.zeros(len(hashes), np.int64), self.val_fraction or 0, self.split_seed)
        if not is_held.any():
            raise InputError("All rows begin with the same prompt, so none can be held out. Set data.val_fraction=0.")
        log.info(f"Holding out {is_held.sum():,} of the {len(is_held):,} rows for validation.")
        self.datasets["train"] = ChatDataset(cached, np.flatnonzero(~is_held))
        self.datasets["val"] = ChatDataset(cached, np.flatnonzero(is_held))

    def _read_openings(self, split: str) -> Iterator[str]:
        """Yield the user's first turn in each sample of a split."""
        files = self._files()
        rows = set(self.datasets[split].records()["row"].tolist())
        dialogues = read_dialogues(files.get(split) or files["train"], self._layout, strict=False)
        return (dialogue.opening() for row, dialogue in enumerate(dialogues) if row in rows)


@dataclass(kw_only=True, eq=False)
class Preferences(Dialogues):
    """Prompts, each with a chosen and a rejected reply. The other arguments are those of `Dialogues`.

    Args:
        chosen_column: The column of better replies, or of whole dialogues that end with them.
        rejected_column: The column of worse ones.
    """

    chosen_column: str | None = None
    rejected_column: str | None = None

    holds_preferences: ClassVar[bool] = True


def _tokenize(path: Path, split: str, rules: Rules) -> CachedDialogues:
    """Return a split's samples. Only the training file must have the named columns: the others may differ in layout."""
    is_lenient = split != "train" and bool(rules.layout.named())
    return load_or_tokenize(path, f"data.{split}", replace(rules, strict=not is_lenient))
