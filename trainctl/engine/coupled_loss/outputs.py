"""Joining the outputs of several forward passes into those that one pass on all their samples would give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainctl.utils.tree import children, rebuild


@dataclass(frozen=True)
class Concatenated:
    """A tensor or a list that grows with the number of samples, along `dim`."""

    dim: int = 0


@dataclass(frozen=True)
class Averaged:
    """A value of fixed size: one that all passes share, such as a temperature, or a mean over the samples."""


OutputLayout = Concatenated | Averaged | dict[Any, "OutputLayout"]


def output_layout(larger: Any, smaller: Any) -> OutputLayout:
    """Return how outputs are joined, by comparing those of two passes on different numbers of samples.

    Raises:
        ValueError: If they differ in more than their size.
    """
    if isinstance(larger, torch.Tensor) and isinstance(smaller, torch.Tensor) and larger.ndim == smaller.ndim:
        grown = [dim for dim in range(larger.ndim) if larger.shape[dim] != smaller.shape[dim]]
        return Concatenated(grown[0]) if grown else Averaged()
    if isinstance(larger, list | tuple) and isinstance(smaller, list | tuple) and len(larger) != len(smaller):
        return Concatenated()
    larger_children = children(larger)
    smaller_children = children(smaller)
    if (
        larger_children is not None
        and smaller_children is not None
        and larger_children.keys() == smaller_children.keys()
    ):
        return {key: output_layout(larger_children[key], smaller_children[key]) for key in larger_children}
    if isinstance(larger, str | int | float | None) and larger == smaller:
        return Averaged()
    raise ValueError(f"the outputs hold a {type(larger).__name__} that cannot be joined")


def join_outputs(layout: OutputLayout, outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Join the outputs of passes on `sizes` samples each. Gradients flow back to all of them."""
    first = outputs[0]
    if len(outputs) == 1:
        return first
    if isinstance(layout, dict):
        contents = [children(output) or {} for output in outputs]
        joined = {key: join_outputs(layout[key], [entry[key] for entry in contents], sizes) for key in contents[0]}
        return rebuild(first, joined)
    if isinstance(layout, Concatenated):
        if isinstance(first, torch.Tensor):
            return torch.cat(list(outputs), layout.dim)
        return type(first)(item for output in outputs for item in output)
    if isinstance(first, torch.Tensor) and first.is_floating_point():
        weighted = [output.float() * (size / sum(sizes)) for output, size in zip(outputs, sizes, strict=True)]
        return torch.stack(weighted).sum(0).to(first.dtype)
    return first
