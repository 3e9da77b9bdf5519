"""Continuing a text, one token at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.schema import Fraction, NonNegative, PositiveInt
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

_STRIDE = 1024  # tokens of a prompt that a recurrent model reads in one pass


@dataclass(frozen=True)
class Generation:
    max_new_tokens: PositiveInt = 48
    temperature: NonNegative | None = None
    """0 always takes the likeliest token. None is 0 for responses, and 0.8 for plain text, where 0 tends to loop."""
    top_p: Fraction = 0.95
    """Draw only among the likeliest tokens that together have this probability."""
    seed: int = 0


class Codec:
    """Between text and tokens, by a run's preprocessing. Its `size` is 0 if that does not say what tokens mean."""

    def __init__(self, preprocessing: Mapping[str, Any]) -> None:
        tokenizer, self._characters = preprocessing.get("tokenizer", {}), preprocessing.get("vocabulary")
        tokenizer = tokenizer if "definition" in tokenizer else {}
        self.end: int | None = tokenizer.get("end_id")
        self.responds = bool(preprocessing.get("pairs"))
        self.separator: list[int] = tokenizer["separator"] if self.responds else []
        self.size: int = tokenizer.get("vocab_size") or len(self._characters or "")
        self._backend = require("tokenizers", "hf").Tokenizer.from_str(tokenizer["definition"]) if tokenizer else None

    def encode(self, text: str) -> list[int]:
        if self._backend is not None:
            return self._backend.encode(text).ids
        return [at if (at := self._characters.find(each)) >= 0 else self.size for each in text]  # type: ignore[union-attr]

    def decode(self, tokens: list[int]) -> str:
        if self._backend is not None:
            return self._backend.decode(tokens)
        return "".join(self._characters[token : token + 1] for token in tokens)  # type: ignore[index]

    def after(self, prompt: list[int], new: list[int]) -> Any:
        """The text that `new` adds to `prompt`, or `new` itself where tokens have no text."""
        if not self.size:
            return new
        # Some tokenizers drop the space that starts a text, so the new tokens are decoded behind the old ones.
        before, whole = self.decode(prompt), self.decode(prompt + new)
        return whole.removeprefix(before) if whole.startswith(before) and not self.separator else self.decode(new)


def prompts_in(inputs: Any) -> list[list[int]]:
    """A batch's rows of tokens, without their padding."""
    tokens = tokens_in((inputs,)).tolist()
    if not isinstance(inputs, Mapping) or "attention_mask" not in inputs:
        return tokens
    return [row[:size] for row, size in zip(tokens, inputs["attention_mask"].sum(1).tolist(), strict=True)]


def tokens_in(batch: Batch) -> torch.Tensor:
    inputs = batch[0] if isinstance(batch, tuple | list) else None
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
        raise InputError("A language model needs token numbers and their successors, as data=text_corpus gives.")
    return tokens


@torch.no_grad()
def continuation(model: nn.Module, prompt: list[int], how: Generation, codec: Codec, context: int) -> Iterator[int]:
    """New tokens, up to the end of text. It draws from a generator of its own, and so disturbs no training."""
    device, generator = next(model.parameters()).device, torch.Generator().manual_seed(how.seed)
    tokens, cache = list(prompt) or [codec.end or 0], None
    key = "cache" if "cache" in parameters(model.forward) else "past_key_values"  # transformers 5 renames it
    for _ in range(how.max_new_tokens):
        if len(tokens) > context:  # the cache is only good while the positions stay put, so room is made in strides
            tokens, cache = tokens[-max(1, context * 3 // 4) :], None
        ids = torch.tensor([tokens if cache is None else tokens[-1:]], device=device)
        outputs = model(input_ids=ids, use_cache=True, **{key: cache}) if is_hugging_face(model) else model(ids)
        cache = getattr(outputs, key, None)
        token = _draw(getattr(outputs, "logits", outputs)[0, -1], how, codec, generator)
        if token == codec.end:
            return
        tokens.append(token)
        yield token


@torch.no_grad()
def recurrent_continuation(model: nn.Module, prompt: list[int], how: Generation, codec: Codec) -> Iterator[int]:
    """The same for a model that is called as `model(tokens, state)`, and so reads a prompt of any length."""
    device, generator = next(model.parameters()).device, torch.Generator().manual_seed(how.seed)
    unread, state = list(prompt) or [codec.end or 0], None
    for _ in range(how.max_new_tokens):
        for part in torch.tensor([unread], device=device).split(_STRIDE, dim=1):
            logits, state = model(part, state)
        if (token := _draw(logits[0, -1], how, codec, generator)) == codec.end:
            return
        unread = [token]
        yield token


def is_hugging_face(model: nn.Module) -> bool:
    return hasattr(model, "save_pretrained")


def _draw(logits: torch.Tensor, how: Generation, codec: Codec, generator: torch.Generator) -> int:
    logits = logits[: codec.size or None].float().cpu()
    if not (temperature := (0 if codec.responds else 0.8) if how.temperature is None else how.temperature):
        return int(logits.argmax())
    chances, tokens = (logits.nan_to_num() / temperature).softmax(0).nan_to_num(1).sort(descending=True)
    chances[1:][chances.cumsum(0)[:-1] >= how.top_p] = 0
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])
