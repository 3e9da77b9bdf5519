"""Lining up the names in a weights file with a model's."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trainctl.utils.errors import InputError, abridge, suggest

Weights = dict[str, Any]

_WRAPPERS = ("module.", "model.", "module.model.", "model.module.")  # DDP's, and the custom in Lightning
_INNER_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def aligned(source: Weights, own: Weights, rename: Mapping[str, str]) -> tuple[Weights, str]:
    """`source` under the model's names, and a few words on how they were changed."""
    source = {name if name in own else _unwrapped(name): value for name, value in source.items()}
    moves = {_dotted(old): _dotted(new) for old, new in rename.items()} or _guess(source, own)
    for old in moves:
        if not any(f"{name}.".startswith(old) for name in source):
            hint = suggest(old[:-1], {prefix[:-1] for name in source for prefix, _ in _splits(name) if prefix})
            raise InputError(f"'load_weights.rename': no name in the file starts with '{old[:-1]}'. {hint}")
    kept, renamed = {}, {}
    for name, value in source.items():
        longest = max((old for old in moves if f"{name}.".startswith(old)), key=len, default=None)
        if longest is None:
            kept[name] = value
        else:
            renamed[(moves[longest] + f"{name}.".removeprefix(longest))[:-1]] = value
    return kept | renamed, _described(moves.items())


def summarised(names: list[str], among: Iterable[str]) -> str:
    """`names` in few words: a module stands for its tensors where all of them are meant."""
    chosen = set(names)
    others = [name for name in among if name not in chosen and not name.endswith("num_batches_tracked")]
    mixed = {"", *(prefix for name in others for prefix, _ in _splits(name))}
    shortest = (next((prefix[:-1] for prefix, _ in _splits(name) if prefix not in mixed), name) for name in names)
    return abridge(dict.fromkeys(shortest))


def shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, torch.Tensor) and not is_lazy(value) else None


def _guess(source: Weights, own: Weights) -> dict[str, str]:
    """The file may hold the model inside a wrapper, or hold a part of the model by itself."""
    endings: dict[str, list[str]] = {}
    for name in own:
        for prefix, rest in _splits(name):
            if not prefix or "." in rest:  # a bare `weight` would fit anywhere
                endings.setdefault(rest, []).append(prefix)
    votes = Counter(
        (old, new)
        for name, value in source.items()
        for old, rest in _splits(name)
        for new in endings.get(rest, ())
        if not old or not new or old in _WRAPPERS
        if shape(own[new + rest]) in (shape(value), None)
    )
    most = max(votes.values(), default=0)
    if most <= sum(name in own for name in source):
        return {}
    best = [move for move, count in votes.items() if count == most]
    if len(best) > 1:
        old, new = (prefix[:-1] for prefix in best[0])
        raise InputError(
            f"'load_weights': the file fits the model in several ways: {_described(best)}. "
            f"Choose one, as in load_weights: {{path: ..., rename: {{{old!r}: {new!r}}}}}."
        )
    return dict(best)


def _described(moves: Iterable[tuple[str, str]]) -> str:
    return abridge((f"'{old}*' as '{new}*'" for old, new in moves), 4)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _INNER_WRAPPERS)


def _dotted(prefix: str) -> str:
    return f"{prefix.rstrip('.')}." if prefix else ""


def _splits(name: str) -> list[tuple[str, str]]:
    """`a.b` as `("", "a.b")` and `("a.", "b")`."""
    return [(name[:end], name[end:]) for end in range(len(name)) if not end or name[end - 1] == "."]
