"""The keys that say how a model's weights start and move."""

from collections.abc import Callable

from torch import nn

from trainctl.config import targets
from trainctl.config.groups import Config
from trainctl.core.errors import InputError
from trainctl.core.hooks import Algorithm, Schedule
from trainctl.optim.plan import OptimizerPlan


def optimization(config: Config) -> tuple[OptimizerPlan, dict[str, Algorithm], Callable[[nn.Module], None] | None]:
    """The optimizers' plan, the algorithms that top-level keys stand for, and what loads the starting weights."""
    if config["scheduler"]["_target_"].startswith("torch.optim"):
        raise InputError("'scheduler._target_' must make a trainctl.Schedule. See `trainctl list scheduler`.")
    schedule = targets.build(config["scheduler"], "scheduler")
    if not isinstance(schedule, Schedule):
        raise InputError(f"'scheduler._target_' must make a trainctl.Schedule, but made a {type(schedule).__name__}.")
    return OptimizerPlan(targets.bind(config["optimizer"], "optimizer"), schedule), {}, None
