"""What Hugging Face models need to train on a GPU without waiting for it, and without a network."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn


def without_padding(tokens: torch.Tensor) -> torch.Tensor:
    """Make an attention mask that `masks_left_unread` knows to be all true without reading it.

    Given no mask at all, a decoder would read its positions from the device to look for packed sequences.
    """
    return torch.ones((), dtype=torch.bool, device=tokens.device).expand(tokens.shape)


@contextmanager
def masks_left_unread() -> Iterator[None]:
    """Keep `transformers` from reading each batch's attention mask, which it does in the hope of dropping it."""
    masking = sys.modules.get("transformers.masking_utils")
    if masking is None:
        yield
        return
    make_mask = masking.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    masking.AttentionMaskInterface.register("sdpa", partial(_mask, make_mask))
    try:
        yield
    finally:
        masking.AttentionMaskInterface.register("sdpa", make_mask)


def use_torch_kernels(model: nn.Module) -> None:
    """Turn off a Hugging Face model's hub kernels, unless it has asked for them with a `kernel_config`.

    On a GPU, a model from `from_pretrained` would download them at each change of mode. That fails without a network,
    and a resumed run, whose model is built from its config, would round differently.
    """
    for module in model.modules():
        if getattr(module, "use_kernels", False) is True and getattr(module, "kernel_config", None) is None:
            module.use_kernels = False  # type: ignore[assignment]


def _mask(make_mask: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    padding = options.get("attention_mask")
    if padding is not None and padding.numel() > 1 and not any(padding.stride()):
        options["attention_mask"] = None
    elif padding is not None and not padding.is_cpu:
        options["allow_is_causal_skip"] = False
        options["allow_is_bidirectional_skip"] = False
    return make_mask(*arguments, **options)
