"""The differences between two configs, and which of them a resumed run allows.

A difference is applied or refused, never ignored.
"""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from trainctl.config.groups import TARGET, Config, flatten
from trainctl.config.imports import locate
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError

_ABSENT = "(not set)"
_LOCATION_KEYS = ("output_dir", "project_dir")  # a run may be moved
_FIXED = {
    "seed": "it decides the order of the data and all other randomness",
    "model": "the saved weights are the old model's",
    "data": "the position in the epoch is the old data's",
    "task._target_": "the saved state is the old task's",
    "optimizer._target_": "the saved state is the old optimizer's",
    "task.python": "the saved state is the old task's",
    "optimizer.python": "the saved state is the old optimizer's",
    "optimizer.amsgrad": "the saved state was made for the old setting",
    "optimizer.centered": "the saved state was made for the old setting",
    "monitor": "the checkpoints were ranked by the old one",
    "load_weights": "it acts only at the start",
    "loader.shuffle": "the position in the epoch is the old order's",
    "loader.balance_classes": "the position in the epoch is the old order's",
    "loader.repeats": "the position in the epoch is the old order's",
    "checkpoint.dir": "the run's checkpoints are in the old folder",
}
# These may change under `data`. The fingerprint shows whether a file still reads the same.
_FREE_WITHIN_FIXED = ("data.augment", "data.cache", "data.encoding", "data.delimiter")
LABEL_KEYS = ("tags", "note")
"""Keys that only describe a run."""
SPEED_KEYS = (
    *LABEL_KEYS,
    *("name", "display", "accelerator", "devices", "num_nodes", "strategy", "max_restarts", "distributed", "sweep"),
    *("loader.num_workers", "loader.pin_memory", "microbatch_size", "eval_batch_size", "compile", "checkpoint.retries"),
    *("data.cache", "time_limit"),
)
"""Keys that may change on a finished run, since they affect the speed and not the result."""


@dataclass(frozen=True)
class Change:
    """One dotted key whose value differs between two configs."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {_shown(self.old)} -> {_shown(self.new)}"

    def under(self, *keys: str) -> bool:
        """Return whether the changed key is one of `keys`, or is nested below one."""
        return any(self.key == key or self.key.startswith(f"{key}.") for key in keys)


def differences(old: Config, new: Config) -> list[Change]:
    """List the keys whose values differ, except for the run's location and for differences only in spelling."""
    before = _flat_values(old)
    after = _flat_values(new)
    changes = []
    for key in before | after:
        change = Change(key, before.get(key, _ABSENT), after.get(key, _ABSENT))
        if change.old != change.new and not change.under(*_LOCATION_KEYS) and _is_real(change, old, new):
            changes.append(change)
    return changes


def refuse_fixed(changes: list[Change], old: Config, new: Config, weights: str, branch: bool = False) -> None:
    """Raise `InputError` for the changes that a resumed run cannot take, with the reason for each.

    Args:
        changes: The differences between `old` and `new`.
        old: The run's stored config.
        new: The config to continue with.
        weights: The run or checkpoint that a new run could take its weights from.
        branch: Whether this is a new run from another's checkpoint, which keeps its own checkpoints and ranks
            them anew.
    """
    fixed = dict(_FIXED)
    if branch:
        del fixed["monitor"]
        del fixed["checkpoint.dir"]
    else:
        task = _locate_safely((new.get("task") or {}).get(TARGET))
        for name in getattr(task, "loss_options", ()):
            fixed[f"task.{name}"] = "the checkpoints were ranked by the old loss"
    for config in (old, new):
        for name, entry in (config.get("algorithm") or {}).items():
            if modifies_model(entry):
                fixed[f"algorithm.{name}"] = "it changes the model"
    refused = []
    for change in changes:
        if not change.under(*_FREE_WITHIN_FIXED) and not _is_data_move(change):
            refused += [f"  {change}  ({reason})" for key, reason in fixed.items() if change.under(key)]
    if not refused:
        return
    advice = "Leave them as they were, or start a new run with another 'output_dir'."
    if not any(change.under("load_weights", "checkpoint.dir") for change in changes):
        argument = shlex.quote(f"load_weights={weights}")
        advice += f"\nTo start that from these weights, add {argument} to its `trainctl fit` command."
    raise InputError("\n".join(["These settings cannot change when a run is continued:", *refused, advice]))


def _flat_values(config: Config) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if value != {}}


def _is_real(change: Change, old: Config, new: Config) -> bool:
    """Return False for a difference only in spelling: a default written out, or a path made absolute."""
    if change.old is _ABSENT and _is_switched_off(change.key, new):
        return False
    if _ABSENT in (change.old, change.new):  # as when an option has gained a key since the run began
        value = change.new if change.old is _ABSENT else change.old
        default = _default(change.key, old, new)
        if isinstance(default, tuple):
            default = list(default)
        return value != default and value is not None
    if isinstance(change.old, str) and old.get("project_dir"):  # a path is made absolute only once it exists
        return os.path.normpath(PurePath(old["project_dir"], change.old)) != change.new
    return True


def _is_switched_off(key: str, config: Config) -> bool:
    """Return whether `key` belongs to a part that does nothing, as its class's `off_when` says."""
    node: Any = config
    for name in key.split(".")[:-1]:
        node = node.get(name) if isinstance(node, dict) else None
    switch = getattr(_locate_safely(node.get(TARGET)), "off_when", None) if isinstance(node, dict) else None
    return switch is not None and switch.items() <= node.items()


def _default(key: str, old: Config, new: Config) -> Any:
    """Return the constructor's default for `key`, if both configs have the same `_target_` above it."""
    target = None
    path: list[str] = []  # from the innermost `_target_` down to the key
    old_node: Any = old
    new_node: Any = new
    for name in key.split("."):
        if isinstance(new_node, dict) and TARGET in new_node:
            is_same_target = isinstance(old_node, dict) and old_node.get(TARGET) == new_node[TARGET]
            target = new_node[TARGET] if is_same_target else None
            path = []
        path.append(name)
        old_node = old_node.get(name) if isinstance(old_node, dict) else None
        new_node = new_node.get(name) if isinstance(new_node, dict) else None
    constructor = _locate_safely(target)
    if constructor is None:
        return _ABSENT
    parameter = parameters(constructor).get(path[0])
    if parameter is None:
        return _ABSENT
    value = parameter.default
    for name in path[1:]:
        value = getattr(value, name, _ABSENT)
    return value if isinstance(value, str | int | float | list | tuple | None) else _ABSENT


def _locate_safely(target: object) -> Any:
    """Return what a `_target_` names, or None if finding it would import code other than trainctl's.

    A checkpoint's config has not passed the trust check.
    """
    if not isinstance(target, str):
        return None
    parts = target.split(".")
    is_bundled = len(parts) == 3 and parts[0] == "trainctl" and not any(part.startswith("_") for part in parts)
    imported_module = sys.modules.get(".".join(parts[:-1]))
    if not is_bundled and not callable(getattr(imported_module, parts[-1], None)):
        return None
    try:
        return locate(target, TARGET)
    except InputError:
        return None


def _is_data_move(change: Change) -> bool:
    """Return whether only the data's path has changed. Its fingerprint shows whether it is still the same data."""
    are_locations = _is_location(change.old) and _is_location(change.new)
    return change.under("data") and (are_locations or change.key == "data.root")


def _is_location(value: Any) -> bool:
    """Return whether a value is an absolute path, a URL, or a list of those."""
    if isinstance(value, list):
        return bool(value) and all(map(_is_location, value))
    return isinstance(value, str) and (PurePath(value).is_absolute() or "://" in value)


def modifies_model(entry: object) -> bool:
    """Return whether a config's entry under `algorithm` does surgery, as far as that is known without trust."""
    from trainctl.core.hooks import Algorithm

    target = _locate_safely(entry.get(TARGET)) if isinstance(entry, dict) else None
    return getattr(target, "modify_model", Algorithm.modify_model) is not Algorithm.modify_model


def _shown(value: Any) -> str:
    """Spell a value as the command line does."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
