"""Names for the tensors of a nest, as columns of `predict` and as inputs and outputs of an exported file."""

from typing import Any

import torch

from trainctl.utils.tree import children


def named_tensors(nest: Any, stem: str) -> dict[str, torch.Tensor]:
    """Name each tensor by the keys or fields that lead to it, joined by `_`.

    A lone tensor is called `stem`, and the tensors of a plain tuple `stem_0`, `stem_1` and so on.
    """
    found: dict[str, torch.Tensor] = {}
    _collect(nest, stem, "", found)
    return found


def _collect(node: Any, stem: str, path: str, found: dict[str, torch.Tensor]) -> None:
    if isinstance(node, torch.Tensor):
        name = path or stem
        while name in found:
            name += "_"
        found[name] = node
        return
    contents = node._asdict() if hasattr(node, "_asdict") else children(node)
    for key, child in (contents or {}).items():
        parent = path or (stem if isinstance(key, int) else "")
        _collect(child, stem, f"{parent}_{key}" if parent else str(key), found)
