"""What may change when a run is continued. A difference is applied or refused, never ignored."""

import os
import sys
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from trainctl.config.groups import TARGET, Config, flatten
from trainctl.config.imports import locate
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError

_ABSENT = "(not set)"
_PLACES = ("output_dir", "project_dir")  # a run may be moved
_FIXED = {
    "seed": "it decides the order of the data and every random draw",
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
    "checkpoint.dir": "the run's checkpoints are in the old folder",
}
# Whether a file still reads the same is told by its fingerprint.
_FREE_WITHIN_FIXED = ("data.augment", "data.cache", "data.encoding", "data.delimiter")
HARMLESS = (
    *("name", "display", "accelerator", "devices", "num_nodes", "strategy", "max_restarts", "distributed", "sweep"),
    *("loader.num_workers", "loader.pin_memory", "microbatch_size", "eval_batch_size", "compile", "checkpoint.retries"),
    "data.cache",
)
"""These change the speed and not the result, so a finished run has no quarrel with them."""


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {_shown(self.old)} -> {_shown(self.new)}"

    def under(self, *keys: str) -> bool:
        return any(self.key == key or self.key.startswith(f"{key}.") for key in keys)


def differences(old: Config, new: Config) -> list[Change]:
    before, after = ({key: value for key, value in flatten(config).items() if value != {}} for config in (old, new))
    changes = [Change(key, before.get(key, _ABSENT), after.get(key, _ABSENT)) for key in {**before, **after}]
    return [each for each in changes if each.old != each.new and not each.under(*_PLACES) and _is_real(each, old, new)]


def refuse_fixed(changes: list[Change], old: Config, new: Config, branch: bool = False) -> None:
    """A `branch` is a new run from another's checkpoint, so it keeps its own checkpoints and ranks them anew."""
    fixed = {key: why for key, why in _FIXED.items() if not (branch and key in ("monitor", "checkpoint.dir"))}
    for config in (old, new):
        for name, entry in (config.get("algorithm") or {}).items():
            if _operates(entry):
                fixed[f"algorithm.{name}"] = "it changes the model"
    refused = [
        f"  {change}  ({why})"
        for change in changes
        for key, why in fixed.items()
        if change.under(key) and not change.under(*_FREE_WITHIN_FIXED) and not _is_move(change)
    ]
    if refused:
        raise InputError(
            "These settings cannot change when a run is continued:\n" + "\n".join(refused) + "\n"
            "Leave them as they were, or start a new run with another 'output_dir'."
        )


def _is_real(change: Change, old: Config, new: Config) -> bool:
    """Some differences are only in the spelling."""
    if _ABSENT in (change.old, change.new):  # as when an option has gained a key since the run began
        value = change.new if change.old is _ABSENT else change.old
        default = _default(change.key, old, new)
        return value != (list(default) if isinstance(default, tuple) else default) and value is not None
    if isinstance(change.old, str) and old.get("project_dir"):  # a path is stored whole only once it exists
        return os.path.normpath(PurePath(old["project_dir"], change.old)) != change.new
    return True


def _default(key: str, old: Config, new: Config) -> Any:
    """What the part that holds `key` takes when the key is left out, if both configs have that part."""
    target = None
    below: list[str] = []
    for name in key.split("."):
        if isinstance(new, dict) and TARGET in new:
            target, below = new[TARGET] if isinstance(old, dict) and old.get(TARGET) == new[TARGET] else None, []
        below.append(name)
        old, new = (node.get(name) if isinstance(node, dict) else None for node in (old, new))  # type: ignore[assignment]
    found = _loaded(target)
    if found is None or (parameter := parameters(found).get(below[0])) is None:
        return _ABSENT
    value = parameter.default
    for name in below[1:]:
        value = getattr(value, name, _ABSENT)
    return value if isinstance(value, str | int | float | list | tuple | None) else _ABSENT


def _loaded(target: object) -> Any:
    """What a target names, unless that takes importing others' code. A checkpoint's config has not been admitted."""
    if not isinstance(target, str):
        return None
    parts = target.split(".")
    ours = len(parts) == 3 and parts[0] == "trainctl" and not any(part.startswith("_") for part in parts)
    if not ours and not callable(getattr(sys.modules.get(".".join(parts[:-1])), parts[-1], None)):
        return None
    try:
        return locate(target, TARGET)
    except InputError:
        return None


def _is_move(change: Change) -> bool:
    """Data may move. Its fingerprint shows whether it is still the same."""
    paths = all(isinstance(value, str) and PurePath(value).is_absolute() for value in (change.old, change.new))
    return change.under("data") and (paths or change.key == "data.root")


def _operates(entry: object) -> bool:
    from trainctl.core.hooks import Algorithm

    target = _loaded(entry.get(TARGET)) if isinstance(entry, dict) else None
    return getattr(target, "modify_model", Algorithm.modify_model) is not Algorithm.modify_model


def _shown(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
