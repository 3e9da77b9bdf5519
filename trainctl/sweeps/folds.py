"""`data.fold=all`, which stands for a sweep over every fold that the data has."""

import dataclasses
from collections.abc import Iterator

from trainctl.config import targets
from trainctl.config.compose import Composed
from trainctl.config.groups import TARGET, Config
from trainctl.reports.record import Trial
from trainctl.reports.results import HELD_OUT
from trainctl.sweeps.axes import Axis, refuse_many
from trainctl.sweeps.plan import Plan
from trainctl.utils.errors import InputError

KEY = "data.fold"


def wants_all_folds(config: Config) -> bool:
    return isinstance(config.get("data"), dict) and config["data"].get("fold") == "all"


def with_folds(plan: Plan, jobs: list[tuple[dict[str, str], Composed]]) -> Iterator[Trial]:
    """A validated trial for each job, or one per fold. The folds may depend on what else is swept."""
    known: dict[str, list[str]] = {}
    count = len(jobs)
    for point, composed in jobs:
        if not wants_all_folds(composed.config):
            yield plan.trial(point, composed)
            continue
        by_fold = _sweeping_folds(plan)
        data = plan.trial(point, composed).config["data"]
        if repr(data) not in known:
            known[repr(data)] = _fold_names(data)
        count += len(known[repr(data)]) - 1
        refuse_many(count)
        for fold, name in enumerate(known[repr(data)]):
            trial = by_fold.trial(point | {KEY: str(fold)})
            trial.values |= {HELD_OUT: name} if data.get("folds") == "groups" else {}
            yield trial


def _sweeping_folds(plan: Plan) -> Plan:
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
