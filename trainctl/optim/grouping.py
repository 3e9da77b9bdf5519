"""Assigning each parameter to the user's `param_groups`, and combining their settings."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainctl.core.task import Task
from trainctl.models.parts import require_matching
from trainctl.optim.param_group import ParamGroup, patterns
from trainctl.utils.errors import InputError

REST = "rest"


class Grouping:
    """A lookup from a parameter to its group's name and settings.

    Groups may overlap, and their order never matters: settings add up, and a group overrides one that contains it.
    """

    def __init__(self, groups: Mapping[str, ParamGroup], task: Task) -> None:
        self._groups = groups
        self._names = task.parameter_names()
        self._members: dict[str, set[nn.Parameter]] = {}
        self._cache: dict[tuple[str, ...], tuple[str, dict[str, Any]]] = {}
        for name, group in sorted(groups.items()):
            self._members[name] = set()
            for pattern in patterns(name if group.match is None else group.match):
                self._members[name] |= require_matching(pattern, self._names, task.model, f"param_groups.{name}")

    def unused(self, trained: set[nn.Parameter]) -> list[str]:
        """Return the names of the groups that contain none of the `trained` parameters."""
        return [name for name, members in self._members.items() if not members & trained]

    def __call__(self, parameter: nn.Parameter) -> tuple[str, dict[str, Any]]:
        """Return the name of the parameter's group, and its settings as an optimizer's group holds them."""
        names = tuple(name for name, members in self._members.items() if parameter in members)
        if names not in self._cache:
            self._cache[names] = self._combine(names, self._names[parameter])
        return self._cache[names]

    def _combine(self, names: tuple[str, ...], example: str) -> tuple[str, dict[str, Any]]:
        """Merge the settings of overlapping groups. `example` names one of their parameters for an error message."""
        settings_of = {name: _settings(self._groups[name]) for name in names}
        combined = {}
        for key in sorted({key for settings in settings_of.values() for key in settings}):
            first, *others = self._narrowest([name for name in names if key in settings_of[name]])
            if conflicts := [name for name in others if settings_of[name][key] != settings_of[first][key]]:
                raise InputError(
                    f"'param_groups': {first} and {conflicts[0]} both match {example}, and both set its {key}. "
                    "Narrow their patterns, so that they are apart or one lies within the other."
                )
            combined[key] = settings_of[first][key]
        combined |= combined.pop("rate", {})
        return "+".join(self._narrowest(list(names))) or REST, combined

    def _narrowest(self, names: list[str]) -> list[str]:
        """Return the groups among `names` that contain none of the others as a proper subset."""
        return [name for name in names if not any(self._members[other] < self._members[name] for other in names)]


def _settings(group: ParamGroup) -> dict[str, Any]:
    """Return what a group sets. `lr` and `lr_scale` replace each other, so they share the key `rate`."""
    rate = {key: value for key, value in (("lr", group.lr), ("lr_scale", group.lr_scale)) if value is not None}
    named = {"rate": rate or None, "weight_decay": group.weight_decay, "schedule": group.scheduler}
    return {**group.options, **{key: value for key, value in named.items() if value is not None}}
