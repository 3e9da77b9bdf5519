"""The top-level keys for fine-tuning. Importing this must not import torch."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainctl.config import targets
from trainctl.config.groups import TARGET, Config
from trainctl.core import schema
from trainctl.core.settings import LocalBatch
from trainctl.optim.param_group import ParamGroup, Pattern
from trainctl.utils.errors import InputError


@dataclass(frozen=True)
class WeightSource:
    path: Path | str
    skip: Pattern | list[Pattern] = field(default_factory=list)
    rename: dict[str, Pattern] = field(default_factory=dict)


@dataclass(frozen=True)
class Finetuning:
    """`configs/finetuning.yaml` explains each key."""

    load_weights: Path | str | WeightSource | None = None
    freeze: Pattern | list[Pattern] | dict[str, Any] | None = None
    param_groups: dict[str, Any] | None = None
    layer_decay: LocalBatch | None = None
    decay_norm_and_bias: bool = True

    def groups(self) -> dict[str, ParamGroup]:
        """A null removes a recipe's group."""
        named = {name: group for name, group in (self.param_groups or {}).items() if group is not None}
        return {name: schema.coerce(group, ParamGroup, f"param_groups.{name}") for name, group in named.items()}


def finetuning(config: Config) -> Finetuning:
    return schema.load(Finetuning, {key: config[key] for key in Finetuning.__annotations__ if key in config})


def check_finetuning(config: Config, invented: Collection[str]) -> None:
    """What the types alone cannot check. Makes paths absolute and spells out groups' schedulers, in place."""
    chosen = finetuning(config)
    if isinstance(chosen.load_weights, WeightSource):
        config["load_weights"]["path"] = str(chosen.load_weights.path)
    elif chosen.load_weights is not None:
        config["load_weights"] = str(chosen.load_weights)
    for name, group in chosen.groups().items():
        key = f"param_groups.{name}"
        if group.options:
            targets.check({**config["optimizer"], **group.options}, f"{key}.options", ("params",))
        if group.scheduler is not None:
            config["param_groups"][name]["scheduler"] = node = _spelled_out(group.scheduler, f"{key}.scheduler")
            targets.check(group_scheduler(node, config), f"{key}.scheduler", invented=invented)


def group_scheduler(node: Config, config: Config) -> Config:
    """Keys with no `_target_` are changes to the job's own scheduler."""
    return node if TARGET in node else {**config["scheduler"], **node}


def _spelled_out(given: Any, key: str) -> Config:
    """An option's file is copied in, so that the run's config does not depend on it."""
    node = {"name": given} if isinstance(given, str) else given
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
