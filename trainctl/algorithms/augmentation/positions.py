"""A check that an algorithm which moves pixels leaves no targets behind that refer to their positions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trainctl.algorithms.batches import images_in, is_aligned
from trainctl.core.state import State
from trainctl.utils.errors import InputError
from trainctl.utils.tree import children

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def require_movable(state: State, name: str, fixed_targets: bool | None = None) -> None:
    """Refuse a batch that may hold boxes, points or a coarser mask. A mask of the images' size moves with them.

    Args:
        state: The run.
        name: The algorithm's name, for the error message.
        fixed_targets: Whether the user declares that nothing in the batch depends on where the pixels are. None if the
            algorithm has no such option.
    """
    if fixed_targets:
        return
    batch = state.example
    images = images_in(batch)
    class_scores = batch[1] if state.task.output_spec().kind in ("classes", "labels") else None
    for path, values in _arrays(batch, "batch"):
        if values is images or (values.ndim <= 2 and values is class_scores):
            continue
        if state.stacked_batches and (is_aligned(values, images) or math.prod(values.shape[1:]) == 1):
            continue
        message = (
            f"{name} moves pixels, but cannot move {path}, of shape {list(values.shape)}, which may hold boxes, "
            "points or a mask."
        )
        if fixed_targets is not None:
            message += f" If it does not depend on them, set algorithm.{name}.fixed_targets=true."
        raise InputError(message)


def _arrays(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each array, and each list of numbers, in a nested batch with its path. Token inputs are left out."""
    if isinstance(node, torch.Tensor | np.ndarray):
        if node.ndim:
            yield path, node
        return
    if isinstance(node, list | tuple) and node and all(isinstance(item, int | float) for item in node):
        yield path, np.asarray(node)
    for key, child in (children(node) or {}).items():
        if not (isinstance(node, Mapping) and key in _TEXT_INPUTS):
            yield from _arrays(child, f"{path}[{key!r}]")
