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
from trainctl.reports.tables import format_overrides, format_value
from trainctl.storage.sweep import Trial
from trainctl.sweeps.axes import Axis, read_axis, spelled
from trainctl.sweeps.launchers import chosen_launcher
from trainctl.utils.errors import InputError


class CachingLibrary(Library):
    """A library that caches each choice of config files.

    Trials mostly choose the same files, and reading them is the slow part of composing.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cache: dict[tuple[str, ...], tuple[Config, list[str]]] = {}

    def job(self, choices: list[str], notes: list[str]) -> Config:
        key = tuple(choices)
        if key not in self._cache:
            new_notes: list[str] = []
            self._cache[key] = super().job(choices, new_notes), new_notes
        config, cached_notes = self._cache[key]
        notes += cached_notes
        return copy.deepcopy(config)


@dataclass
class SweepPlan:
    """A job's overrides and the axes among them, which give a trial for any point.

    A point maps the key of each axis to one value, in override syntax.
    """

    library: Library
    overrides: list[str]  # the job's, in the order typed; a swept one appears as its axis's `text`
    axes: list[Axis]

    def overrides_at(self, point: dict[str, str]) -> list[str]:
        """Return the overrides with the point's values in place of the axes."""
        chosen = {axis.text: axis.override(point[axis.key]) for axis in self.axes}
        return [chosen.get(text, text) for text in self.overrides]

    def corner(self, end: int = 0) -> dict[str, str]:
        """Return the point with the first value of each axis, or the last if `end` is -1."""
        return {axis.key: axis.choices_or_bounds()[end] for axis in self.axes}

    def compose(self, point: dict[str, str]) -> Composed:
        return compose(self.overrides_at(point), self.library)

    def trial(self, point: dict[str, str], composed: Composed | None = None) -> Trial:
        """Return the validated trial at a point, with a placeholder for its name."""
        try:
            composed = composed or self.compose(point)
            validate(composed.config, composed.invented)
        except InputError as error:
            location = f"\nThis is in the trial with {format_overrides(point)}." if point else ""
            raise InputError(f"{error}{location}") from None
        values = {key: unquoted(key, value) for key, value in point.items()}
        return Trial("trial-0", self.overrides_at(point), composed.config | {"output_dir": None}, values)


@dataclass
class SweepRequest:
    """The parsed arguments of `trainctl fit -m` or `trainctl tune`."""

    plan: SweepPlan
    settings: dict[str, Any]  # the `sweep` keys
    launcher: dict[str, Any]
    name: str
    output_dir: Path | None


def read_request(arguments: list[str], with_space: bool = True) -> SweepRequest:
    """Sort a command's arguments into the sweep's own settings, the job's overrides, and the axes.

    With `with_space`, the keys in the config's `sweep.space` are swept too.
    """
    library = CachingLibrary()
    plan = SweepPlan(library, [], [])
    sweep_arguments = []
    for argument in map(overrides.concealed, arguments):
        key = overrides.split(argument)[1]
        axis = read_axis(argument, library)
        if not is_sweep_key(key):
            _add_override(plan, argument, key, axis)
        elif axis:
            raise InputError(f"'{argument}': '{key}' belongs to the whole sweep, so it takes one value.")
        else:
            sweep_arguments.append(argument)

    def compose_corner(end: int = 0) -> Composed:
        settings = [text for text in sweep_arguments if not overrides.split(text)[1].startswith("hydra/")]
        return compose([*plan.overrides_at(plan.corner(end)), *settings], library)

    if with_space:
        _add_space(plan, _configured_space(compose_corner()))
    composed = compose_corner()
    launcher = chosen_launcher(library, [*plan.overrides_at(plan.corner()), *sweep_arguments], composed.hydra)
    output_dir = composed.config.get("output_dir")
    if output_dir != compose_corner(-1).config.get("output_dir"):
        raise InputError("'output_dir' differs between the trials. It is the sweep's folder, and each gets one inside.")
    folder = absolute(str(output_dir)) if output_dir else None
    return SweepRequest(plan, composed.config.get("sweep", {}), launcher, str(composed.config["name"]), folder)


def sweep_settings(settings: dict[str, Any]) -> Sweep:
    """Validate the `sweep` keys."""
    return section(Sweeping, {"sweep": settings}).sweep


def is_sweep_key(key: str) -> bool:
    """Return whether a key belongs to the whole sweep and not to its trials."""
    return key == "output_dir" or key.replace("/", ".").partition(".")[0] in ("sweep", "hydra")


def unquoted(key: str, raw: str) -> str:
    """Return an override's value for a table: as typed, without its quotes."""
    value = overrides.parse(f"{key}={raw}").value
    return value if isinstance(value, str) else raw


def _configured_space(composed: Composed) -> Config:
    """Return what the config files ask to sweep, under `sweep.space` and under `hydra.sweeper.params`."""
    space = sweep_settings(composed.config.get("sweep", {})).space
    swept = flatten(space) if space else {}
    for key, value in flatten(composed.hydra).items():
        if key.startswith("sweeper.params."):
            swept[key.removeprefix("sweeper.params.")] = value
    return swept


def _add_space(plan: SweepPlan, space: Config) -> None:
    """Add an axis for each key of `space` that the command line does not set."""
    typed_keys = {overrides.split(text)[1] for text in plan.overrides}
    for prefixed_key, value in space.items():
        raw = f"choice({spelled(value)[1:-1]})" if isinstance(value, list) else format_value(value)
        argument = f"{prefixed_key}={raw}"
        key = overrides.split(argument)[1]
        if key in typed_keys:
            continue
        axis = read_axis(argument, plan.library)
        if axis is None or is_sweep_key(key):
            raise InputError(f"'sweep.space' cannot sweep '{argument}'. Give a job's key several values.")
        _add_override(plan, argument, key, axis)


def _add_override(plan: SweepPlan, argument: str, key: str, axis: Axis | None) -> None:
    edits_list = key in LIST_GROUPS and argument.startswith(("+", "~")) and not axis
    earlier = next((other for other in plan.axes if other.key == key), None)
    if earlier and not edits_list:
        raise InputError(f"'{argument}' would undo the sweep '{earlier.text}'. Give '{key}' once.")
    plan.overrides.append(argument)
    if axis:
        plan.axes.append(axis)
