"""The structure, shapes and types of a job's batches, as JSON, and random batches that match them.

It lets a model on a user's own data be exported from its checkpoint alone. No value of a sample is kept.

A spec is `{"batch": NODE, "sizes": {AXIS: [least, most]}}`. A node is `{"dict": {key: NODE}}`, `{"tuple": [NODE]}`,
`{"dtype": ..., "shape": [...]}` for a tensor, or None for anything else. A shape names the axes whose size varies.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainctl.core.batch import Batch, is_column
from trainctl.utils.errors import InputError

BatchSpec = dict[str, Any]
BATCH_AXIS = "batch"
_FULL_LENGTH = 8


class _Irregular(Exception):
    """The batches differ in structure, or hold containers that could not be rebuilt."""


def describe_batches(batches: Sequence[Batch], sizes: Sequence[int]) -> BatchSpec | None:
    """Describe what some batches of different sizes have in common. Returns None if that is no fixed structure."""
    axis_names = {tuple(sizes): BATCH_AXIS}
    try:
        node = _describe(batches, axis_names)
    except _Irregular:
        return None
    ranges = {name: [min(seen), max(seen)] for seen, name in axis_names.items() if name != BATCH_AXIS}
    return {"batch": node, "sizes": ranges}


def random_batch(spec: BatchSpec, count: int, length: int = _FULL_LENGTH) -> Batch:
    """Make a batch of `count` samples, always the same.

    Args:
        spec: From `describe_batches`.
        count: The batch size.
        length: From 8 on, varying axes have the largest size that was seen. Each step below takes one off.
    """
    shortening = max(0, _FULL_LENGTH - length)
    sizes = {name: max(least, most - shortening) for name, (least, most) in spec["sizes"].items()}
    return _random(spec["batch"], sizes | {BATCH_AXIS: count}, np.random.default_rng(count))


def random_tensor(shape: Sequence[int], dtype: torch.dtype, rng: np.random.Generator) -> torch.Tensor:
    """Draw normal floats, or else zeros and ones, which every embedding has rows for.

    Rows of whole numbers start with a 1, so that a mask hides no sample wholly and a length is not zero.
    """
    if dtype.is_floating_point:
        return torch.from_numpy(np.asarray(rng.standard_normal(shape))).to(dtype)
    values = np.ones(shape, dtype=np.int64)
    if len(shape) > 1:
        values[..., 1:] = rng.integers(2, size=values[..., 1:].shape)
    return torch.from_numpy(values).to(dtype)


def varying_axes(spec: BatchSpec) -> list[dict[int, str]]:
    """List the names of the varying axes of each tensor, in the order in which a batch holds the tensors."""
    found: list[dict[int, str]] = []

    def note(leaf: dict[str, Any]) -> None:
        found.append({axis: size for axis, size in enumerate(leaf["shape"]) if isinstance(size, str)})

    _build(spec["batch"], note)
    return found


def input_node(spec: BatchSpec | None) -> dict[str, Any] | None:
    """Return the node of the first part of a batch `(input, ...)`, if that is one tensor."""
    parts = spec and spec["batch"] and spec["batch"].get("tuple")
    return parts[0] if parts and parts[0] and "shape" in parts[0] else None


def dtype_named(name: str) -> torch.dtype:
    """Return the type that a checkpoint names."""
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"The checkpoint gives its inputs the unknown type '{name}'.")
    return dtype


def _describe(nodes: Sequence[Any], axis_names: dict[tuple[int, ...], str]) -> Any:
    first = nodes[0]
    if any(type(node) is not type(first) for node in nodes):
        raise _Irregular
    if isinstance(first, torch.Tensor):
        if len({node.ndim for node in nodes}) > 1:
            raise _Irregular
        shape = [_axis(seen, axis_names) for seen in zip(*(node.shape for node in nodes), strict=True)]
        return {"dtype": str(first.dtype).removeprefix("torch."), "shape": shape}
    if isinstance(first, Mapping):
        if any(node.keys() != first.keys() for node in nodes) or not all(isinstance(key, str) for key in first):
            raise _Irregular
        return {"dict": {key: _describe([node[key] for node in nodes], axis_names) for key in first}}
    if type(first) in (tuple, list) and not is_column(first):
        if len({len(node) for node in nodes}) > 1:
            raise _Irregular
        return {"tuple": [_describe(parts, axis_names) for parts in zip(*nodes, strict=True)]}
    if is_column(first) or isinstance(first, str | bytes | int | float | None):
        return None
    raise _Irregular


def _axis(seen: tuple[int, ...], axis_names: dict[tuple[int, ...], str]) -> int | str:
    """Axes whose sizes agree in every batch share a name."""
    if seen in axis_names:
        return axis_names[seen]
    if len(set(seen)) == 1:
        return seen[0]
    axis_names[seen] = "sequence" if len(axis_names) == 1 else f"sequence_{len(axis_names)}"
    return axis_names[seen]


def _random(node: Any, sizes: dict[str, int], rng: np.random.Generator) -> Batch:
    def tensor(leaf: dict[str, Any]) -> torch.Tensor:
        shape = [sizes[size] if isinstance(size, str) else size for size in leaf["shape"]]
        return random_tensor(shape, dtype_named(leaf["dtype"]), rng)

    return _build(node, tensor)


def _build(node: Any, make_leaf: Callable[[dict[str, Any]], Any]) -> Any:
    if node is None:
        return None
    if "dict" in node:
        return {key: _build(child, make_leaf) for key, child in node["dict"].items()}
    if "tuple" in node:
        return tuple(_build(child, make_leaf) for child in node["tuple"])
    return make_leaf(node)
