"""Word and Hugging Face tokenizers, rebuilt from a description that is stored in the checkpoint."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

MAX_WORDS = 30_000
_SPECIAL = ["<pad>", "<unk>"]
_SEPARATOR = "<sep>"
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so each character is a word
_MARKS = r"\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # vowel signs, which \w leaves out
_WORD = re.compile(rf"(?:[^\W{_UNSPACED}]|[{_MARKS}])+|\S")


def join_pair(first: str, second: str) -> str:
    """Join a pair of texts into one string, separated by a tab."""
    return first.replace("\t", " ") + "\t" + second


class PairIds(list[int]):
    """The token ids of a pair of texts, with the segment of each."""

    segments: list[int]


def words(text: str) -> list[str]:
    """Split a text into lower-case words and single punctuation marks."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def word_vocabulary(texts: Iterable[str], pairs: bool = False) -> dict[str, Any]:
    """Return the description of a tokenizer for the commonest words of `texts`.

    Words seen only once become `<unk>`, so that it is trained too, unless they make up half of the text or more.
    With `pairs`, the vocabulary also has a separator token.
    """
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(words(text))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    repeated = [word for word in ranked if counts[word] > 1]
    kept = repeated if sum(counts[word] for word in repeated) * 2 > counts.total() else ranked
    special = [*_SPECIAL, _SEPARATOR] if pairs else _SPECIAL
    vocabulary = special + kept[:MAX_WORDS]
    return {"name": None, "pad_id": 0, "vocab_size": len(vocabulary), "vocabulary": vocabulary}


def pretrained_tokenizer(name: str) -> dict[str, Any]:
    """Return the full description of a Hugging Face tokenizer.

    Prediction then needs neither the hub nor `transformers`.
    """
    return describe_tokenizer(name, load_tokenizer(name))


def load_tokenizer(name: str) -> Any:
    """Load a `transformers` tokenizer that has a `backend_tokenizer`."""
    transformers = require("transformers", "finetune")
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        loaded.backend_tokenizer  # noqa: B018
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"'data.tokenizer': cannot load '{name}'. {str(error).splitlines()[0]}") from None
    return loaded


def describe_tokenizer(name: str, loaded: Any) -> dict[str, Any]:
    """Return what `pretrained_tokenizer` does, for a tokenizer that is loaded already."""
    pad = next((token for token in (loaded.pad_token_id, loaded.eos_token_id) if token is not None), 0)
    special = {"pad_id": pad, "end_id": loaded.eos_token_id}
    return {"name": name, **special, "vocab_size": len(loaded), "definition": loaded.backend_tokenizer.to_str()}


class Tokenizer:
    """An encoder from texts to token ids.

    Args:
        description: The result of `word_vocabulary` or `pretrained_tokenizer`.
        max_length: The number of tokens at which a text, or a pair, is truncated.
    """

    def __init__(self, description: Mapping[str, Any], max_length: int) -> None:
        self._pad = description["pad_id"]
        self._max_length = max_length
        self._backend = None
        self._ids = {word: index for index, word in enumerate(description.get("vocabulary", ()))}
        if "definition" in description:
            self._backend = require("tokenizers", "finetune").Tokenizer.from_str(description["definition"])
            self._backend.no_padding()
            self._backend.enable_truncation(max_length)

    def __call__(self, text: str) -> list[int]:
        if self._backend is not None:
            return self._backend.encode(text.encode(errors="replace").decode()).ids
        return [self._ids.get(word, 1) for word in words(text)[: self._max_length]]

    def pair(self, text: str) -> PairIds:
        """Tokenize two texts that are separated by a tab, or else by a line break. The longer is truncated first."""
        first, separator, second = text.partition("\t" if "\t" in text else "\n")
        if not separator:
            raise InputError("The model takes a pair of texts. Put a tab or a line break between the two.")
        if self._backend is not None:
            encoding = self._backend.encode(*(part.encode(errors="replace").decode() for part in (first, second)))
            ids = PairIds(encoding.ids)
            ids.segments = encoding.type_ids
            return ids
        left = self(first)
        right = self(second)
        room = self._max_length - 1
        left = left[: max(room - len(right), (room + 1) // 2)]
        right = right[: room - len(left)]
        ids = PairIds([*left, self._ids[_SEPARATOR], *right])
        ids.segments = [0] * (len(left) + 1) + [1] * len(right)
        return ids

    def pad(self, texts: Sequence[list[int]], segments: bool = False) -> dict[str, torch.Tensor]:
        """Pad token ids on the right to the longest of the batch.

        Returns:
            `input_ids` and `attention_mask`, and with `segments` also `token_type_ids`, each of shape (batch, length).
        """
        lengths = np.array([len(ids) for ids in texts])
        mask = np.arange(max(1, lengths.max())) < lengths[:, None]
        padded = np.full(mask.shape, self._pad, dtype=np.int64)
        padded[mask] = [token for ids in texts for token in ids]
        inputs = {"input_ids": torch.from_numpy(padded), "attention_mask": torch.from_numpy(mask.astype(np.int64))}
        if segments:
            types = np.zeros(mask.shape, dtype=np.int64)
            types[mask] = [segment for ids in texts for segment in getattr(ids, "segments", [0] * len(ids))]
            inputs["token_type_ids"] = torch.from_numpy(types)
        return inputs
