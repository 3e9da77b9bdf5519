"""`data.fold=all`, which stands for a sweep over every fold that the data has."""

import dataclasses
from collections.abc import Iterator

from trainctl.config import targets
from trainctl.config.compose import Composed
from trainctl.config.groups import TARGET, Config
from trainctl.storage.results import HELD_OUT
from trainctl.storage.sweep import Trial
from trainctl.sweeps.axes import Axis, check_trial_count
from trainctl.sweeps.plan import SweepPlan
from trainctl.utils.errors import InputError

KEY = "data.fold"


def wants_all_folds(config: Config) -> bool:
    return isinstance(config.get("data"), dict) and config["data"].get("fold") == "all"


def expand_folds(plan: SweepPlan, jobs: list[tuple[dict[str, str], Composed]]) -> Iterator[Trial]:
    """Yield a validated trial for each job, or one for each fold of a job with `data.fold=all`.

    Each job is a point of the grid with its composed config. The folds may depend on what else is swept.
    """
    names_by_data: dict[str, list[str]] = {}
    count = len(jobs)
    for point, composed in jobs:
        if not wants_all_folds(composed.config):
            yield plan.trial(point, composed)
            continue
        fold_plan = _with_fold_axis(plan)
        data = plan.trial(point, composed).config["data"]
        if repr(data) not in names_by_data:
            names_by_data[repr(data)] = _fold_names(data)
        names = names_by_data[repr(data)]
        count += len(names) - 1
        check_trial_count(count)
        for fold, name in enumerate(names):
            trial = fold_plan.trial(point | {KEY: str(fold)})
            if data.get("folds") == "groups":
                trial.values[HELD_OUT] = name
            yield trial


def _with_fold_axis(plan: SweepPlan) -> SweepPlan:
    if any(axis.key == KEY for axis in plan.axes):
        return plan
    axis = Axis("", KEY, f"{KEY}=all")
    others = [text for text in plan.overrides if not text.lstrip("+").startswith(f"{KEY}=")]
    return dataclasses.replace(plan, overrides=[*others, axis.text], axes=[*plan.axes, axis])


def _fold_names(node: Config) -> list[str]:
    data = targets.build(node, "data")
    if not hasattr(data, "fold_names"):
        raise InputError(f"'{KEY}=all' needs data that can list its folds, and {node[TARGET]} has no fold_names().")
    data.prepare()
    return [str(name) for name in data.fold_names()]
