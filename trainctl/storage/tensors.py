"""Nested state as JSON plus safetensors, so that opening a checkpoint never unpickles anything."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from trainctl.utils.errors import InputError

Tensors = dict[str, torch.Tensor]

_SHARDING_KEY = "DCP_SHARDING_INFO"  # where torch.distributed.checkpoint notes each shard's place in its tensor


def split(tree: Any, path: str, tensors: Tensors) -> Any:
    """Return `tree` as JSON values, and add its tensors to `tensors` under keys that start with `path`.

    A type that JSON lacks becomes `{"$kind": ...}`.
    """
    if isinstance(tree, np.generic):
        tree = tree.item()
    if tree is None or isinstance(tree, bool | int | float | str):
        return tree
    if isinstance(tree, torch.Tensor) and tree.is_sparse:  # not coalesced, which would change how later sums round
        return {"$sparse": split([tree._indices(), tree._values(), list(tree.shape)], path, tensors)}
    if isinstance(tree, torch.Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = tree
        return {"$tensor": path}
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf":
        return {"$array": split(torch.from_numpy(tree.copy()), path, tensors)}
    if isinstance(tree, bytes):
        return {"$bytes": tree.hex()}
    if isinstance(tree, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in tree):
            return {key: split(item, f"{path}/{key}", tensors) for key, item in tree.items()}
        return {"$dict": split([list(pair) for pair in tree.items()], path, tensors)}
    if isinstance(tree, list | tuple | set):
        items = [split(item, f"{path}/{index}", tensors) for index, item in enumerate(tree)]
        if isinstance(tree, list):
            return items
        return {"$tuple" if isinstance(tree, tuple) else "$set": items}
    raise InputError(
        f"Cannot save '{path}', a {type(tree).__name__}. A state_dict may hold tensors, arrays, numbers, text and "
        "bytes, in dicts, lists, tuples and sets."
    )


def join(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Rebuild the tree that `split` took apart."""
    if isinstance(tree, list):
        return [join(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    kinds: dict[str, Callable[[Any], Any]] = {
        "$tensor": tensors.__getitem__,
        "$sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
        "$array": torch.Tensor.numpy,
        "$bytes": bytes.fromhex,
        "$dict": dict,
        "$tuple": tuple,
        "$set": set,
    }
    joined = {key: join(item, tensors) for key, item in tree.items()}
    kind = next(iter(joined), None)
    return kinds[kind](joined[kind]) if kind in kinds else joined


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy in CPU memory that training cannot change."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def write(tensors: Tensors, path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library makes its files private, whatever the umask


def read(paths: Iterable[Path]) -> Tensors:
    """Load safetensors files, and join the shards of each tensor that several ranks have written.

    The files are memory-mapped, so of a tensor that is stored whole only what is used is read.
    """
    pieces: dict[str, dict[int, torch.Tensor]] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            shards = json.loads((file.metadata() or {}).get(_SHARDING_KEY, "{}"))
        for name, tensor in load_file(path).items():
            first_row = shards[name]["saved_offsets"][0] if name in shards else 0
            pieces.setdefault(name, {})[first_row] = tensor
    return {
        name: by_row[0] if len(by_row) == 1 else torch.cat([by_row[row] for row in sorted(by_row)])
        for name, by_row in pieces.items()
    }


def names_in(paths: Iterable[Path]) -> list[str]:
    """Return the names of the tensors in safetensors files, each once."""
    names: list[str] = []
    for path in paths:
        with safe_open(path, "pt") as file:
            names += file.keys()
    return list(dict.fromkeys(names))


def read_tree(path: Path, tensors: Mapping[str, torch.Tensor]) -> Any:
    return join(json.loads(path.read_text(encoding="utf-8")), tensors)
