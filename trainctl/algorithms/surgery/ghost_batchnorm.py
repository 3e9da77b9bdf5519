"""Ghost BatchNorm (arXiv 1705.08741)."""

import math
from functools import partial
from typing import Annotated

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from trainctl.algorithms.batches import largest_batch
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Range
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class GhostBatchNorm(Algorithm):
    """Ghost BatchNorm: each BatchNorm layer splits its input into near-equal parts and normalises each alone.

    This keeps the regularising noise of small batches in a large one. Evaluation is unchanged. It cannot be combined
    with `distributed.sync_batchnorm`. Paper: arXiv 1705.08741.

    Args:
        ghost_batch_size: The most samples in a part. No part is left with a single sample.
    """

    rank = 40

    def __init__(self, ghost_batch_size: Annotated[int, Range(2)] = 32) -> None:
        self.ghost_batch_size = ghost_batch_size

    def start(self, state: State) -> None:
        layers = [layer for layer in state.model.modules() if isinstance(layer, _BatchNorm)]
        if not layers:
            raise InputError(f"ghost_batchnorm finds no BatchNorm layer in {type(state.model).__name__}.")
        if state.settings.distributed.sync_batchnorm:
            raise InputError("ghost_batchnorm splits batches and 'distributed.sync_batchnorm' joins them. Keep one.")
        largest = largest_batch(state)
        if largest <= self.ghost_batch_size:
            raise InputError(
                f"ghost_batchnorm would not split a batch of {largest}. Lower "
                f"'algorithm.ghost_batchnorm.ghost_batch_size' from {self.ghost_batch_size}, or raise 'batch_size'."
            )
        for layer in layers:
            layer.forward = partial(_ghost_forward, layer, self.ghost_batch_size)  # type: ignore[method-assign]


def _ghost_forward(layer: _BatchNorm, size: int, features: torch.Tensor) -> torch.Tensor:
    """Run the layer on parts of at most `size` samples, with its momentum divided among them."""
    forward = type(layer).forward  # a subclass may add an activation, as timm's do
    momentum = layer.momentum
    # A part of one sample may have no variance.
    parts = min(math.ceil(len(features) / size), len(features) // 2) if layer.training else 1
    if parts <= 1:
        return forward(layer, features)
    layer.momentum = None if momentum is None else momentum / parts
    try:
        return torch.cat([forward(layer, part) for part in features.tensor_split(parts)])
    finally:
        layer.momentum = momentum
