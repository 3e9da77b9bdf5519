"""Walking nested tuples, lists, mappings and dataclasses, such as batches and a model's outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence


def children(node: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, position or field name. A leaf gives None."""
    if isinstance(node, torch.Tensor | PackedSequence):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, contents: dict[Any, Any]) -> Any:
    """Make a container of the same type as `node`. `contents` has the keys that `children` gives."""
    if isinstance(node, tuple | list):
        values = list(contents.values())
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if type(node) is dict or (isinstance(node, Mapping) and not isinstance(node, MutableMapping)):
        return contents
    rebuilt = copy.copy(node)
    for key, value in contents.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # the dataclass may be frozen
    return rebuilt


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """Make a nest of the same form, with `function` applied to everything that is not a container."""
    contents = children(node)
    if contents is None:
        return function(node)
    return rebuild(node, {key: map_leaves(function, child) for key, child in contents.items()})


def map_tensors(function: Callable[[torch.Tensor], Any], node: Any) -> Any:
    """Make a nest of the same form, with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, node)


def leaves(node: Any) -> Iterator[Any]:
    """Yield everything that is not a container, in the order in which `map_leaves` visits it."""
    contents = children(node)
    if contents is None:
        yield node
        return
    for child in contents.values():
        yield from leaves(child)


def tensors_in(node: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(node) if isinstance(leaf, torch.Tensor)]


def clone(node: Any) -> Any:
    """Copy a nest, to protect it from changes in place. Unlike `deepcopy`, it copies a view without its base."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else copy.copy(leaf), node)


def equal(first: Any, second: Any) -> bool:
    """Return whether two nests hold the same values. NaN equals NaN, and an unknown object equals only itself."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        if first.shape != second.shape or first.layout is not torch.strided:
            return False
        return first.is_meta or bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, np.ndarray | np.generic):
        return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    left = children(first)
    right = children(second)
    if left is None or right is None:
        return isinstance(first, str | bytes | int | float) and first == second
    return left.keys() == right.keys() and all(equal(left[key], right[key]) for key in left)
