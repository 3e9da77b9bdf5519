"""Building the optimizer plan, freezing and the starting weights from a config."""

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
    """Build what the optimizer, scheduler and fine-tuning keys describe.

    Args:
        config: A validated config.
        fresh: Whether the run starts at step 0. Otherwise its weights are in a checkpoint, and the file that it
            started from may be long gone.
        optimizer: An optimizer factory, to use in place of the config's.
        schedule: A schedule, to use in place of the config's.

    Returns:
        The optimizer plan, the algorithms that top-level keys stand for, and the loader of the starting weights.
    """
    settings = finetuning(config)
    freeze = None if settings.freeze is None else Freeze(settings.freeze)
    algorithms: dict[str, Algorithm] = {"freeze": freeze} if freeze and freeze.until else {}
    plan = OptimizerPlan(
        optimizer or targets.bind(config["optimizer"], "optimizer"),
        schedule or _schedule(config["scheduler"], "scheduler"),
        {str(name): _group(group, name, config) for name, group in settings.groups().items()},
        settings.layer_decay,
        settings.decay_norm_and_bias,
    )
    return plan, algorithms, _weight_loader(settings) if fresh else None


def _group(group: ParamGroup, name: str, config: Config) -> ParamGroup:
    """Return a parameter group with its scheduler built, if it has its own."""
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


def _weight_loader(settings: Finetuning) -> LoadWeights | None:
    """Return the loader for `load_weights` with its file opened, or None if that key is not set."""
    source = settings.load_weights
    if source is None:
        return None
    if not isinstance(source, WeightSource):
        source = WeightSource(source)
    rename = {str(old): str(new) for old, new in source.rename.items()}
    loader = LoadWeights(source.path, patterns(source.skip), rename)
    loader.open()
    return loader
