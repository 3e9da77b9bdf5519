"""Text generation, one token at a time."""

from collections.abc import Iterator

import torch
from torch import nn

from trainctl.core.generative import Codec, Generation
from trainctl.utils.calling import parameters

_STRIDE = 1024  # tokens of a prompt that a recurrent model reads in one forward pass


@torch.no_grad()
def continuation(
    model: nn.Module, prompt: list[int], settings: Generation, codec: Codec, context: int
) -> Iterator[int]:
    """Yield the tokens that a causal model generates after `prompt`, up to the end-of-text token.

    Sampling uses an RNG of its own, so it does not affect training.

    Args:
        model: Maps tokens of shape (1, time) to logits of shape (1, time, vocabulary).
        prompt: The tokens to continue. It may be empty.
        settings: The sampling settings.
        codec: Gives the vocabulary size and the end-of-text token.
        context: The most tokens that the model can read at once.
    """
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(settings.seed)
    tokens = list(prompt) or [codec.end or 0]
    cache = None
    cache_name = "cache" if "cache" in parameters(model.forward) else "past_key_values"  # transformers 5 renames it
    for _ in range(settings.max_new_tokens):
        if len(tokens) > context:
            # Shifting the positions invalidates the cache, so a quarter of the context is dropped at a time.
            tokens = tokens[-max(1, context * 3 // 4) :]
            cache = None
        ids = torch.tensor([tokens if cache is None else tokens[-1:]], device=device)
        outputs = model(input_ids=ids, use_cache=True, **{cache_name: cache}) if is_hugging_face(model) else model(ids)
        cache = getattr(outputs, cache_name, None)
        token = _sample_token(getattr(outputs, "logits", outputs)[0, -1], settings, codec, generator)
        if token == codec.end:
            return
        tokens.append(token)
        yield token


@torch.no_grad()
def recurrent_continuation(model: nn.Module, prompt: list[int], settings: Generation, codec: Codec) -> Iterator[int]:
    """Yield tokens as `continuation` does, for a model that is called as `model(tokens, state)`.

    The prompt may have any length.
    """
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(settings.seed)
    unread = list(prompt) or [codec.end or 0]
    state = None
    for _ in range(settings.max_new_tokens):
        for part in torch.tensor([unread], device=device).split(_STRIDE, dim=1):
            logits, state = model(part, state)
        token = _sample_token(logits[0, -1], settings, codec, generator)
        if token == codec.end:
            return
        unread = [token]
        yield token


def is_hugging_face(model: nn.Module) -> bool:
    return hasattr(model, "save_pretrained")


def _sample_token(logits: torch.Tensor, settings: Generation, codec: Codec, generator: torch.Generator) -> int:
    """Sample a token from logits of shape (vocabulary,), with temperature and top-p."""
    logits = logits[: codec.size or None].float().cpu()
    temperature = settings.temperature_for(codec.responds)
    if not temperature:
        return int(logits.argmax())
    probabilities, tokens = (logits.nan_to_num() / temperature).softmax(0).nan_to_num(1).sort(descending=True)
    probabilities[1:][probabilities.cumsum(0)[:-1] >= settings.top_p] = 0
    return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])
