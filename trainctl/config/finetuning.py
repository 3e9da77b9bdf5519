"""The top-level keys for fine-tuning. Importing this must not import torch."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainctl.config import targets
from trainctl.config.groups import TARGET, Config
from trainctl.core import schema
from trainctl.core.settings import PositiveFraction
from trainctl.optim.param_group import ParamGroup, Pattern
from trainctl.utils.errors import InputError


@dataclass(frozen=True)
class WeightSource:
    """The long form of `load_weights`: a file, the weights to skip, and those to rename."""

    path: Path | str
    skip: Pattern | list[Pattern] = field(default_factory=list)
    rename: dict[str, Pattern] = field(default_factory=dict)


@dataclass(frozen=True)
class Finetuning:
    """The top-level keys for fine-tuning. `configs/finetuning.yaml` explains each."""

    load_weights: Path | str | WeightSource | None = None
    inherit: list[str] = field(default_factory=list)
    freeze: Pattern | list[Pattern] | dict[str, Any] | None = None
    param_groups: dict[str, Any] | None = None
    layer_decay: PositiveFraction | None = None
    decay_norm_and_bias: bool = True

    def groups(self) -> dict[str, ParamGroup]:
        """Return the parameter groups by name. A null removes a recipe's group."""
        named = {name: group for name, group in (self.param_groups or {}).items() if group is not None}
        return {name: schema.coerce(group, ParamGroup, f"param_groups.{name}") for name, group in named.items()}


def finetuning(config: Config) -> Finetuning:
    """Return a config's fine-tuning keys, with their types checked."""
    return schema.load(Finetuning, {key: config[key] for key in Finetuning.__annotations__ if key in config})


def check_finetuning(config: Config, invented: Collection[str]) -> None:
    """Check what the types alone cannot. Make paths absolute and expand groups' schedulers, in place."""
    settings = finetuning(config)
    if isinstance(settings.load_weights, WeightSource):
        config["load_weights"]["path"] = str(settings.load_weights.path)
    elif settings.load_weights is not None:
        config["load_weights"] = str(settings.load_weights)
    for name, group in settings.groups().items():
        key = f"param_groups.{name}"
        if group.options:
            targets.check({**config["optimizer"], **group.options}, f"{key}.options", ("params",))
        if group.scheduler is not None:
            node = _expand_scheduler(group.scheduler, f"{key}.scheduler")
            config["param_groups"][name]["scheduler"] = node
            targets.check(group_scheduler(node, config), f"{key}.scheduler", invented=invented)


def group_scheduler(node: Config, config: Config) -> Config:
    """Return the config of a group's scheduler. Keys with no `_target_` are changes to the job's own scheduler."""
    return node if TARGET in node else {**config["scheduler"], **node}


def _expand_scheduler(scheduler: Any, key: str) -> Config:
    """Replace a scheduler's name by its option's keys, so that the run's config does not depend on that file."""
    node = {"name": scheduler} if isinstance(scheduler, str) else scheduler
    if not isinstance(node, dict):
        raise InputError(f"'{key}' must be a scheduler's name, or keys such as {{name: cosine, warmup: 1ep}}.")
    if TARGET in node or "name" not in node:
        return node

    from trainctl.config.layers import Library  # callers in Python have no need of Hydra

    try:
        option = Library().option("scheduler", str(node["name"]))["scheduler"]
    except InputError as error:
        raise InputError(f"'{key}': {error}") from None
    return option | {name: value for name, value in node.items() if name != "name"}
