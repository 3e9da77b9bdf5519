"""What may change when a run is continued. A difference is applied or refused, never ignored."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from trainctl.config.groups import TARGET, Config, flatten
from trainctl.config.imports import locate
from trainctl.core.errors import InputError

_ABSENT = "(not set)"
_PLACES = ("output_dir", "project_dir")  # a run may be moved
_FIXED = {
    "seed": "it decides the order of the data and every random draw",
    "model": "the saved weights are the old model's",
    "data": "the position in the epoch is the old data's",
    "task._target_": "the saved state is the old task's",
    "optimizer._target_": "the saved state is the old optimizer's",
    "monitor": "the checkpoints were ranked by the old one",
    "load_weights": "it acts only at the start",
    "loader.shuffle": "the position in the epoch is the old order's",
    "checkpoint.dir": "the run's checkpoints are in the old folder",
}
_FREE_WITHIN_FIXED = ("data.augment",)
HARMLESS = (
    *("name", "display", "accelerator", "devices", "num_nodes", "strategy", "max_restarts", "distributed", "sweep"),
    *("loader.num_workers", "loader.pin_memory", "microbatch_size", "eval_batch_size", "compile", "checkpoint.retries"),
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
    return [each for each in changes if each.old != each.new and not each.under(*_PLACES) and _is_real(each)]


def refuse_fixed(changes: list[Change], old: Config, new: Config, branch: bool = False) -> None:
    """A `branch` is a new run from another's checkpoint, so it keeps its own checkpoints and ranks them anew."""
    fixed = {key: why for key, why in _FIXED.items() if not (branch and key in ("monitor", "checkpoint.dir"))}
    for config in (old, new):
        for name, entry in config.get("algorithm", {}).items():
            if _operates(entry, name):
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


def _is_real(change: Change) -> bool:
    """A null in place of no key at all is no difference, as when an option has gained a key since the run began."""
    return not all(value is None or value is _ABSENT for value in (change.old, change.new))


def _is_move(change: Change) -> bool:
    """Data may move. Its fingerprint shows whether it is still the same."""
    paths = all(isinstance(value, str) and PurePath(value).is_absolute() for value in (change.old, change.new))
    return change.under("data") and (paths or change.key == "data.root")


def _operates(entry: Config, name: str) -> bool:
    from trainctl.core.hooks import Algorithm

    target = locate(entry[TARGET], f"algorithm.{name}.{TARGET}")
    return getattr(target, "modify_model", Algorithm.modify_model) is not Algorithm.modify_model


def _shown(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
