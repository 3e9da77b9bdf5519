"""Matching the names in a weights file to a model's."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trainctl.utils.errors import InputError, abridge, suggest

Weights = dict[str, Any]

_WRAPPERS = ("module.", "model.", "module.model.", "model.module.")  # DDP's, and Lightning's convention
_INNER_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_ADAPTER_WRAPPERS = ("base_layer", "token_adapter")  # under which peft keeps a layer that it has adapted


def align_names(source: Weights, target: Weights, rename: Mapping[str, str]) -> tuple[Weights, str]:
    """Rename the saved tensors to the model's names.

    Args:
        source: The saved state dict.
        target: The model's state dict.
        rename: A mapping from prefixes in `source` to prefixes in `target`. If it is empty, one is guessed.

    Returns:
        The renamed state dict, and a few words on how the names were changed.
    """
    source = {name if name in target else _strip_wrappers(name): value for name, value in source.items()}
    inside_adapters = {_strip_wrappers(name, _ADAPTER_WRAPPERS): name for name in target}
    source = {name if name in target else inside_adapters.get(name, name): value for name, value in source.items()}
    renames = {_dotted(old): _dotted(new) for old, new in rename.items()} or _guess_renames(source, target)
    for old in renames:
        if not any(f"{name}.".startswith(old) for name in source):
            hint = suggest(old[:-1], {prefix[:-1] for name in source for prefix, _ in _splits(name) if prefix})
            raise InputError(f"'load_weights.rename': no name in the file starts with '{old[:-1]}'. {hint}")
    kept = {}
    renamed = {}
    for name, value in source.items():
        longest = max((old for old in renames if f"{name}.".startswith(old)), key=len, default=None)
        if longest is None:
            kept[name] = value
        else:
            renamed[(renames[longest] + f"{name}.".removeprefix(longest))[:-1]] = value
    return kept | renamed, _describe_renames(renames.items())


def summarise_names(names: list[str], among: Iterable[str]) -> str:
    """Abbreviate a list of tensor names. A module stands for its tensors if `names` has all that `among` has."""
    chosen = set(names)
    others = [name for name in among if name not in chosen and not name.endswith("num_batches_tracked")]
    mixed = {"", *(prefix for name in others for prefix, _ in _splits(name))}  # modules that hold other tensors too
    shortest = []
    for name in names:
        whole_modules = [prefix[:-1] for prefix, _ in _splits(name) if prefix not in mixed]
        shortest.append(whole_modules[0] if whole_modules else name)
    return abridge(dict.fromkeys(shortest))


def shape(value: Any) -> list[int] | None:
    """Return a tensor's shape, or None for a lazy parameter and for what is not a tensor."""
    return list(value.shape) if isinstance(value, torch.Tensor) and not is_lazy(value) else None


def _guess_renames(source: Weights, target: Weights) -> dict[str, str]:
    """Find the one change of prefix that makes the most tensors fit, if any beats leaving the names alone.

    The file may hold the model inside a wrapper, or hold a part of the model by itself.
    """
    endings: dict[str, list[str]] = {}
    for name in target:
        for prefix, rest in _splits(name):
            if not prefix or "." in rest:  # a bare `weight` would fit anywhere
                endings.setdefault(rest, []).append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for name, value in source.items():
        for old, rest in _splits(name):
            for new in endings.get(rest, ()):
                plausible = not old or not new or old in _WRAPPERS
                if plausible and shape(target[new + rest]) in (shape(value), None):
                    votes[old, new] += 1
    most = max(votes.values(), default=0)
    if most <= len(source.keys() & target.keys()):
        return {}
    best = [rename for rename, count in votes.items() if count == most]
    if len(best) > 1:
        old, new = (prefix[:-1] for prefix in best[0])
        raise InputError(
            f"'load_weights': the file fits the model in several ways: {_describe_renames(best)}. "
            f"Choose one, as in load_weights: {{path: ..., rename: {{{old!r}: {new!r}}}}}."
        )
    return dict(best)


def _describe_renames(renames: Iterable[tuple[str, str]]) -> str:
    return abridge((f"'{old}*' as '{new}*'" for old, new in renames), 4)


def _strip_wrappers(name: str, wrappers: tuple[str, ...] = _INNER_WRAPPERS) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers)


def _dotted(prefix: str) -> str:
    return f"{prefix.rstrip('.')}." if prefix else ""


def _splits(name: str) -> list[tuple[str, str]]:
    """Return every split of a name into a prefix and the rest: `a.b` gives `("", "a.b")` and `("a.", "b")`."""
    return [(name[:end], name[end:]) for end in range(len(name)) if not end or name[end - 1] == "."]
