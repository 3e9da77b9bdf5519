"""The keys that say how a model's weights start and move."""

from collections.abc import Callable
from dataclasses import replace

from torch.optim import Optimizer

from trainctl.algorithms.weights.freeze import Freeze
from trainctl.config import targets
from trainctl.config.finetuning import Finetuning, WeightSource, finetuning, group_scheduler
from trainctl.config.groups import TARGET, Config
from trainctl.core.hooks import Algorithm, Schedule
from trainctl.models.starting_weights import LoadWeights
from trainctl.optim.builder import OptimizerPlan
from trainctl.optim.param_group import ParamGroup, patterns
from trainctl.utils.errors import InputError


def optimization(
    config: Config,
    fresh: bool = True,
    optimizer: Callable[..., Optimizer] | None = None,
    schedule: Schedule | None = None,
) -> tuple[OptimizerPlan, dict[str, Algorithm], LoadWeights | None]:
    """The optimizers' plan, the algorithms that top-level keys stand for, and what loads the starting weights.

    A run that is not `fresh` has its weights in a checkpoint, so those that it started from may be long gone.
    A ready `optimizer` or `schedule` takes the place of the config's.
    """
    chosen = finetuning(config)
    freeze = None if chosen.freeze is None else Freeze(chosen.freeze)
    algorithms: dict[str, Algorithm] = {"freeze": freeze} if freeze and freeze.until else {}
    plan = OptimizerPlan(
        optimizer or targets.bind(config["optimizer"], "optimizer"),
        schedule or _schedule(config["scheduler"], "scheduler"),
        {str(name): _group(group, name, config) for name, group in chosen.groups().items()},
        chosen.layer_decay,
        chosen.decay_norm_and_bias,
    )
    return plan, algorithms, _initialiser(chosen) if fresh else None


def _group(group: ParamGroup, name: str, config: Config) -> ParamGroup:
    if not isinstance(group.scheduler, dict):
        return group
    node = group_scheduler(group.scheduler, config)
    return replace(group, scheduler=_schedule(node, f"param_groups.{name}.scheduler"))


def _schedule(node: Config, key: str) -> Schedule:
    if node[TARGET].startswith("torch.optim"):
        raise InputError(f"'{key}.{TARGET}' must make a trainctl.Schedule. See `trainctl list scheduler`.")
    try:
        schedule = targets.build(node, key)
    except InputError as error:  # a schedule does not know which group it is for
        raise InputError(str(error).replace("'scheduler.", f"'{key}.")) from None
    if not isinstance(schedule, Schedule):
        raise InputError(f"'{key}.{TARGET}' must make a trainctl.Schedule, but made a {type(schedule).__name__}.")
    return schedule


def _initialiser(chosen: Finetuning) -> LoadWeights | None:
    if chosen.load_weights is None:
        return None
    source = chosen.load_weights if isinstance(chosen.load_weights, WeightSource) else WeightSource(chosen.load_weights)
    load = LoadWeights(source.path, patterns(source.skip), {str(old): str(new) for old, new in source.rename.items()})
    load.open()
    return load
