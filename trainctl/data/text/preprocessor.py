"""From a text, or a pair of texts, to a model's input."""

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trainctl.core.preprocessor import InputField, Preprocessor
from trainctl.data.text.character_corpus import encode
from trainctl.data.text.codec import TextCodec
from trainctl.data.text.tokenizer import PairIds, Tokenizer
from trainctl.utils.errors import InputError


class TextPreprocessor(Preprocessor):
    """Tokenizes and pads texts. The model gets `input_ids` and `attention_mask`, of shape (batch, time).

    For pairs of texts it also gets `token_type_ids`, if it takes them.

    Args:
        settings: The `preprocessing` of the data's description, with `tokenizer` and `max_length`.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self._pairs = bool(settings.get("text_pairs"))
        self.fields = (
            InputField("text", "text", (".txt",), settings.get("columns", {}).get("text"), pair=self._pairs),
        )
        self._tokenizer = Tokenizer(settings["tokenizer"], settings["max_length"])

    def encode(self, text: str | None = None) -> dict[str, Any]:
        if text is None:
            raise InputError("The model needs a text.")
        return {"text": self.tokens(text)}

    def tokens(self, text: str) -> list[int]:
        """Return a text's token ids, cut to the longest that the model takes."""
        return self._tokenizer.pair(text) if self._pairs else self._tokenizer(text)

    def collate(self, samples: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
        return self.pad([sample["text"] for sample in samples])

    def pad(self, texts: Sequence[list[int]]) -> dict[str, torch.Tensor]:
        """Pad token ids on the right, to the longest of the batch."""
        return self._tokenizer.pad(texts, self.settings.get("segments", False))

    def example(self, count: int, length: int = 8) -> dict[str, torch.Tensor]:
        rng = np.random.default_rng(count)
        return self.pad([self.random_tokens(length, index, rng) for index in range(count)])

    def random_tokens(self, longest: int, shortening: int, rng: np.random.Generator) -> list[int]:
        """Draw the tokens of a text that is `shortening` shorter than the longest. Its halves are two segments."""
        length = max(1, min(longest, self.settings["max_length"]) - shortening)
        tokens = PairIds(rng.integers(self.settings["tokenizer"]["vocab_size"], size=length).tolist())
        tokens.segments = [2 * position // length for position in range(length)]
        return tokens

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        return {name: {1: "sequence"} for name in ("input_ids", "attention_mask", "token_type_ids")}

    def decode(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        tokens = inputs["input_ids"][0]
        if "attention_mask" in inputs:
            tokens = tokens[inputs["attention_mask"][0].bool()]
        if words := self.settings["tokenizer"].get("vocabulary"):
            return {"text": " ".join(words[token] for token in tokens.tolist())}
        return {"text": self._codec.decode(tokens.tolist())}

    @cached_property
    def _codec(self) -> TextCodec:
        return TextCodec(self.settings)


class CharacterPreprocessor(TextPreprocessor):
    """Prompts for a language model whose tokens are characters. The task keeps as much of one as its model takes."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._vocabulary = settings["vocabulary"]
        tokenizer = {"pad_id": 0, "vocab_size": len(self._vocabulary) + 1}
        super().__init__({"tokenizer": tokenizer, "max_length": sys.maxsize, "vocabulary": self._vocabulary})

    def tokens(self, text: str) -> list[int]:
        return encode(text, self._vocabulary).tolist()
