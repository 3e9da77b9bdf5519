"""A model's repeated blocks: the units of sharding and of activation checkpointing."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainctl.utils.errors import InputError, suggest


def find_blocks(model: nn.Module, wrap: list[str] | str) -> list[nn.Module]:
    """Return the modules of the classes in `wrap`, inner ones first; for `auto`, the outermost lists' members."""
    if isinstance(wrap, str):
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        # A parameter that is tied to one elsewhere has to stay with the root.
        return [
            block for block in _repeated_blocks(model) if all(uses[parameter] == 1 for parameter in block.parameters())
        ]
    present = {type(module).__name__ for module in model.modules()}
    for name in wrap:
        if name not in present:
            raise InputError(f"'distributed.wrap': the model has no module of class '{name}'. {suggest(name, present)}")
    return [module for module in reversed(list(model.modules())) if type(module).__name__ in wrap]


def checkpoint_activations(model: nn.Module, wrap: list[str] | str) -> None:
    """Keep only each block's input, and compute the rest again in the backward pass."""
    blocks = find_blocks(model, wrap)
    if not blocks:
        raise InputError(
            "'distributed.activation_checkpointing' found no blocks. Name their class in distributed.wrap."
        )
    for block in blocks:
        if getattr(block.forward, "func", None) is not _checkpointed:
            block.forward = partial(_checkpointed, block, block.forward)


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    with_parameters = [child for child in module.children() if next(child.parameters(), None) is not None]
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(with_parameters) > 1
    for child in with_parameters:
        has_children = next(child.children(), None) is not None
        if is_list and has_children and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _repeated_blocks(child)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (block.training and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    return checkpoint(
        forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _BuffersRestored(block)), **kwargs
    )


class _BuffersRestored:
    """Keeps the recomputed forward pass from counting in BatchNorm's running statistics."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block

    def __enter__(self) -> None:
        self._saved = [buffer.data.clone() for buffer in self._block.buffers()]

    def __exit__(self, *error: object) -> None:
        for buffer, saved in zip(self._block.buffers(), self._saved, strict=True):
            buffer.data.copy_(saved)
