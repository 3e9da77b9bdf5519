"""Continuing a text, one token at a time."""

from collections.abc import Iterator

import torch
from torch import nn

from trainctl.core.generative import Codec, Generation
from trainctl.utils.calling import parameters

_STRIDE = 1024  # tokens of a prompt that a recurrent model reads in one pass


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
    temperature = how.temperature_for(codec.responds)
    if not temperature:
        return int(logits.argmax())
    chances, tokens = (logits.nan_to_num() / temperature).softmax(0).nan_to_num(1).sort(descending=True)
    chances[1:][chances.cumsum(0)[:-1] >= how.top_p] = 0
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])
