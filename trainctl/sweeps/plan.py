"""From a command's arguments to validated trials."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainctl.config import overrides
from trainctl.config.compose import Composed, compose
from trainctl.config.groups import LIST_GROUPS, Config, flatten
from trainctl.config.layers import Library
from trainctl.config.sweep import Sweep, Sweeping
from trainctl.config.validate import section, validate
from trainctl.core.schema import absolute
from trainctl.reports.record import Trial
from trainctl.reports.tables import shown
from trainctl.sweeps.axes import Axis, read_axis, spelled
from trainctl.sweeps.launchers import chosen_launcher
from trainctl.utils.errors import InputError


class RememberingLibrary(Library):
    """Trials mostly choose the same files, and reading them is the slow part of composing."""

    def __init__(self) -> None:
        super().__init__()
        self._jobs: dict[tuple[str, ...], tuple[Config, list[str]]] = {}

    def job(self, choices: list[str], notes: list[str]) -> Config:
        if (key := tuple(choices)) not in self._jobs:
            own: list[str] = []
            self._jobs[key] = super().job(choices, own), own
        notes += self._jobs[key][1]
        return copy.deepcopy(self._jobs[key][0])


@dataclass
class Plan:
    library: Library
    overrides: list[str]  # the job's, in the order typed; a swept one stands as its axis's `text`
    axes: list[Axis]

    def overrides_at(self, point: dict[str, str]) -> list[str]:
        chosen = {axis.text: axis.set_to(point[axis.key]) for axis in self.axes}
        return [chosen.get(text, text) for text in self.overrides]

    def corner(self, end: int = 0) -> dict[str, str]:
        """The first value of each axis, or with -1 the last."""
        return {axis.key: axis.landmarks()[end] for axis in self.axes}

    def compose(self, point: dict[str, str]) -> Composed:
        return compose(self.overrides_at(point), self.library)

    def trial(self, point: dict[str, str], composed: Composed | None = None) -> Trial:
        """Validated, and not yet numbered."""
        try:
            composed = composed or self.compose(point)
            validate(composed.config, composed.invented)
        except InputError as error:
            raise InputError(f"{error}\nThis is in the trial with {described(point)}." if point else error) from None
        values = {key: label(key, value) for key, value in point.items()}
        return Trial("trial-0", self.overrides_at(point), composed.config | {"output_dir": None}, values)


@dataclass
class Request:
    """What a command asks for."""

    plan: Plan
    settings: dict[str, Any]  # the `sweep` keys
    launcher: dict[str, Any]
    name: str
    output_dir: Path | None


def read_request(arguments: list[str], with_space: bool = True) -> Request:
    """`with_space` also sweeps what the config's `sweep.space` names."""
    library, own = RememberingLibrary(), []
    plan = Plan(library, [], [])
    for argument in map(overrides.concealed, arguments):
        key, axis = overrides.split(argument)[1], read_axis(argument, library)
        if is_the_sweeps(key):
            if axis:
                raise InputError(f"'{argument}': '{key}' belongs to the whole sweep, so it takes one value.")
            own.append(argument)
        else:
            _add(plan, argument, key, axis)

    def whole(end: int = 0) -> Composed:
        settings = [text for text in own if not overrides.split(text)[1].startswith("hydra/")]
        return compose([*plan.overrides_at(plan.corner(end)), *settings], library)

    composed = whole()
    typed = {overrides.split(text)[1] for text in plan.overrides}
    for key, value in _space(composed).items() if with_space else ():
        argument = f"{key}={f'choice({spelled(value)[1:-1]})' if isinstance(value, list) else shown(value)}"
        if (bare := overrides.split(argument)[1]) not in typed:  # what is typed wins over a recipe's space
            if (axis := read_axis(argument, library)) is None or is_the_sweeps(bare):
                raise InputError(f"'sweep.space' cannot sweep '{argument}'. Give a job's key several values.")
            _add(plan, argument, bare, axis)
    composed = whole()
    launcher = chosen_launcher(library, [*plan.overrides_at(plan.corner()), *own], composed.hydra)
    output_dir = composed.config.get("output_dir")
    if output_dir != whole(-1).config.get("output_dir"):
        raise InputError("'output_dir' differs between the trials. It is the sweep's folder, and each gets one inside.")
    folder = absolute(str(output_dir)) if output_dir else None
    return Request(plan, composed.config.get("sweep", {}), launcher, str(composed.config["name"]), folder)


def sweep_settings(settings: dict[str, Any]) -> Sweep:
    return section(Sweeping, {"sweep": settings}).sweep


def is_the_sweeps(key: str) -> bool:
    return key == "output_dir" or key.replace("/", ".").partition(".")[0] in ("sweep", "hydra")


def label(key: str, raw: str) -> str:
    """A value for a table: as typed, less its quotes."""
    value = overrides.parse(f"{key}={raw}").value
    return value if isinstance(value, str) else raw


def described(values: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _space(composed: Composed) -> Config:
    """What the config's files ask to sweep, under our key and under Hydra's."""
    ours, prefix = sweep_settings(composed.config.get("sweep", {})).space, "sweeper.params."
    theirs = {key.removeprefix(prefix): each for key, each in flatten(composed.hydra).items() if key.startswith(prefix)}
    return (flatten(ours) if ours else {}) | theirs


def _add(plan: Plan, argument: str, key: str, axis: Axis | None) -> None:
    adds_entries = key in LIST_GROUPS and argument.startswith(("+", "~")) and not axis
    if (earlier := next((each for each in plan.axes if each.key == key), None)) and not adds_entries:
        raise InputError(f"'{argument}' would undo the sweep '{earlier.text}'. Give '{key}' once.")
    plan.overrides.append(argument)
    plan.axes += [axis] if axis else []
