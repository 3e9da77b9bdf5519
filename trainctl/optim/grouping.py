"""Which of the user's groups each parameter is in, and what settings follow."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainctl.core.task import Task
from trainctl.models.parts import require_matching
from trainctl.optim.param_group import ParamGroup, patterns
from trainctl.utils.errors import InputError

REST = "rest"


class Grouping:
    """Groups may overlap, and their order never matters: settings add up, and a part overrules the whole."""

    def __init__(self, groups: Mapping[str, ParamGroup], task: Task) -> None:
        self._groups, self._names = groups, task.parameter_names()
        self._members: dict[str, set[nn.Parameter]] = {}
        self._known: dict[tuple[str, ...], tuple[str, dict[str, Any]]] = {}
        for name, group in sorted(groups.items()):
            self._members[name] = {
                parameter
                for pattern in patterns(name if group.match is None else group.match)
                for parameter in require_matching(pattern, self._names, task.model, f"param_groups.{name}")
            }

    def unused(self, trained: set[nn.Parameter]) -> list[str]:
        return [name for name, members in self._members.items() if not members & trained]

    def __call__(self, parameter: nn.Parameter) -> tuple[str, dict[str, Any]]:
        """The name of the parameter's group, and its settings as an optimizer's group holds them."""
        names = tuple(name for name, members in self._members.items() if parameter in members)
        if names not in self._known:
            self._known[names] = self._combine(names, self._names[parameter])
        return self._known[names]

    def _combine(self, names: tuple[str, ...], example: str) -> tuple[str, dict[str, Any]]:
        chosen = {name: _settings(self._groups[name]) for name in names}
        combined = {}
        for key in sorted({key for settings in chosen.values() for key in settings}):
            first, *others = self._narrowest([name for name in names if key in chosen[name]])
            if rivals := [name for name in others if chosen[name][key] != chosen[first][key]]:
                raise InputError(
                    f"'param_groups': {first} and {rivals[0]} both match {example}, and both set its {key}. "
                    "Narrow their patterns, so that they are apart or one lies within the other."
                )
            combined[key] = chosen[first][key]
        combined |= combined.pop("rate", {})
        return "+".join(self._narrowest(list(names))) or REST, combined

    def _narrowest(self, names: list[str]) -> list[str]:
        return [name for name in names if not any(self._members[other] < self._members[name] for other in names)]


def _settings(group: ParamGroup) -> dict[str, Any]:
    rate = {key: value for key, value in (("lr", group.lr), ("lr_scale", group.lr_scale)) if value is not None}
    named = {"rate": rate or None, "weight_decay": group.weight_decay, "schedule": group.scheduler}
    return {**group.options, **{key: value for key, value in named.items() if value is not None}}
