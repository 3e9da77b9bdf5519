"""Text generation, one token at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.generative import Generation
from trainctl.data.text.codec import TextCodec
from trainctl.utils.calling import parameters

_STRIDE = 1024  # tokens of a prompt that a recurrent model reads in one forward pass


@torch.no_grad()
def continuation(
    model: nn.Module, prompt: list[int], settings: Generation, codec: TextCodec, context: int
) -> Iterator[int]:
    """Yield the tokens that a causal model generates after `prompt`, up to a stop token.

    Sampling uses an RNG of its own, so it does not affect training.

    Args:
        model: Maps tokens of shape (1, time) to logits of shape (1, time, vocabulary).
        prompt: The tokens to continue. It may be empty.
        settings: The sampling settings.
        codec: Gives the vocabulary size and the stop tokens.
        context: The most tokens that the model can read at once.
    """
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(settings.seed)
    tokens = list(prompt) or [codec.end or 0]
    cache = None
    cache_name = _cache_name(model)
    for _ in range(settings.max_new_tokens):
        if len(tokens) > context:
            # Shifting the positions invalidates the cache, so a quarter of the context is dropped at a time.
            tokens = tokens[-max(1, context * 3 // 4) :]
            cache = None
        ids = torch.tensor([tokens if cache is None else tokens[-1:]], device=device)
        if is_hugging_face(model):
            outputs = model(input_ids=ids, use_cache=True, **{cache_name: cache}, **_last_logits_only(model))
        else:
            outputs = model(ids)
        cache = getattr(outputs, cache_name, None)
        token = _sample_token(getattr(outputs, "logits", outputs)[0, -1], settings, codec, generator)
        if token in codec.stops:
            return
        tokens.append(token)
        yield token


def continuations(
    model: nn.Module, prompts: list[list[int]], settings: Generation, codec: TextCodec, context: int
) -> list[list[int]]:
    """Return what `continuation` yields for each prompt, but for rounding. Where it can, it generates them together."""
    takes_padding = is_hugging_face(model) and "position_ids" in parameters(model.forward)
    fitting = [index for index, prompt in enumerate(prompts) if 0 < len(prompt) <= context - settings.max_new_tokens]
    done: dict[int, list[int]] = {}
    if takes_padding and not getattr(model, "_is_stateful", False) and len(fitting) > 1:
        together = _generate_together(model, [prompts[index] for index in fitting], settings, codec)
        done = dict(zip(fitting, together, strict=True))
    return [
        done[index] if index in done else list(continuation(model, prompt, settings, codec, context))
        for index, prompt in enumerate(prompts)
    ]


@torch.no_grad()
def _generate_together(
    model: nn.Module, prompts: list[list[int]], settings: Generation, codec: TextCodec
) -> list[list[int]]:
    """Generate for a batch that is padded on the left. Each row has its own RNG, and leaves the batch when it stops."""
    device = next(model.parameters()).device
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    generators = [torch.Generator().manual_seed(settings.seed) for _ in prompts]
    results: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    cache_name = _cache_name(model)
    options = {"use_cache": True, cache_name: None, **_last_logits_only(model)}
    for _ in range(settings.max_new_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        outputs = model(input_ids=ids, attention_mask=mask, position_ids=positions, **options)
        cache = options[cache_name] = getattr(outputs, cache_name)
        kept = []
        for row, (index, logits) in enumerate(zip(active, outputs.logits[:, -1].cpu(), strict=True)):
            token = _sample_token(logits, settings, codec, generators[index])
            if token not in codec.stops:
                results[index].append(token)
                kept.append(row)
        if not kept:
            break
        if len(kept) < len(active):
            rows = torch.tensor(kept, device=device)
            cache.reorder_cache(rows)
            mask = mask[rows]
            active = [active[row] for row in kept]
        ids = torch.tensor([results[index][-1:] for index in active], device=device)
        mask = F.pad(mask, (0, 1), value=1)
    return results


@torch.no_grad()
def recurrent_continuation(
    model: nn.Module, prompt: list[int], settings: Generation, codec: TextCodec
) -> Iterator[int]:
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
        if token in codec.stops:
            return
        unread = [token]
        yield token


def is_hugging_face(model: nn.Module) -> bool:
    return hasattr(model, "save_pretrained")


def stop_tokens(architecture: Mapping[str, Any] | None) -> list[int]:
    """Return the tokens at which a Hugging Face model's own generation config stops."""
    stops = (architecture or {}).get("generation_config", {}).get("eos_token_id")
    return [token for token in (stops if isinstance(stops, list) else [stops]) if token is not None]


def _cache_name(model: nn.Module) -> str:
    return "cache" if "cache" in parameters(model.forward) else "past_key_values"  # transformers 5 renames it


def _last_logits_only(model: nn.Module) -> dict[str, Any]:
    return {"logits_to_keep": 1} if "logits_to_keep" in parameters(model.forward) else {}


def _sample_token(logits: torch.Tensor, settings: Generation, codec: TextCodec, generator: torch.Generator) -> int:
    """Sample a token from logits of shape (vocabulary,), with temperature and top-p."""
    logits = logits[: codec.size or None].float().cpu()
    temperature = settings.temperature_for(codec.responds)
    if not temperature:
        return int(logits.argmax())
    probabilities, tokens = (logits.nan_to_num() / temperature).softmax(0).nan_to_num(1).sort(descending=True)
    probabilities[1:][probabilities.cumsum(0)[:-1] >= settings.top_p] = 0
    return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])
