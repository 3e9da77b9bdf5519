"""Conversion of `Trainer`'s arguments to a task and named parts, and of those to config nodes."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.optim import Optimizer

from trainctl.api.model_config import loss_node
from trainctl.api.object_config import PYTHON, name_of, object_node, plain, rebuildable
from trainctl.api.optimizers import ReadyOptimizers
from trainctl.config import targets
from trainctl.config.groups import TARGET, Config, bundled
from trainctl.core.hooks import Logger, Schedule
from trainctl.core.task import Task
from trainctl.tasks.supervised.base import Supervised
from trainctl.tasks.supervised.classification import Classification
from trainctl.utils.errors import InputError


def as_task(model: Any, loss: Callable[..., torch.Tensor] | None, metrics: Any) -> Task:
    """Return `model` if it is a task, else wrap it in `Classification` or, for another kind of loss, `Supervised`."""
    if not isinstance(model, nn.Module):
        hint = f" Build it first: {model.__name__}(...)." if hasattr(model, "__name__") and callable(model) else ""
        raise InputError(f"'model' must be a torch.nn.Module or a trainctl.Task, not a {type(model).__name__}.{hint}")
    if hasattr(model, "_orig_mod"):
        raise InputError("'model' is compiled, which would rename its weights. Pass it plain, with compile=True.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise InputError("trainctl spreads the model over devices itself. Pass model.module.")
    if isinstance(model, Task):
        if loss is not None or metrics is not None:
            raise InputError("A task brings its own loss and metrics. Drop 'loss' and 'metrics'.")
        return model
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise InputError("'loss' must be called as loss(outputs, targets), as torch.nn.MSELoss() is.")
    criterion = loss.func if isinstance(loss, partial) else loss
    if criterion in (None, F.cross_entropy, F.nll_loss) or isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
        return Classification(model, loss, _named_metrics(metrics))
    return Supervised(model, loss, _named_metrics(metrics))


def _named_metrics(metrics: Any) -> Any:
    """Return the metrics as a dict by name, or None. A metric without a name is named after its class."""
    if isinstance(metrics, nn.ModuleDict):  # a MetricCollection
        return dict(metrics.items())
    if metrics is None or isinstance(metrics, Mapping):
        return metrics
    if not isinstance(metrics, list | tuple):
        metrics = [metrics]
    names = [metric if isinstance(metric, str) else _snake_case(type(metric).__name__) for metric in metrics]
    return _with_unique_names(list(zip(names, metrics, strict=True)))


def task_node(task: Task) -> Config:
    """Describe a task as a config node.

    A loss or metrics that cannot be rebuilt must not keep the run from being opened, so the task keeps its `_target_`.
    """
    known: Config = {"model": None}
    is_builtin = type(task).__module__.startswith("trainctl.")
    if is_builtin and isinstance(task, Supervised):
        known |= {"loss": None, "metrics": None}
    node = {key: value for key, value in object_node(task, **known).items() if key not in known}
    if is_builtin and isinstance(task, Supervised):
        metrics = plain(task._metrics) or None
        node["loss"] = loss_node(task.criterion)
        node["metrics"] = metrics if rebuildable(metrics) else {PYTHON: ", ".join(task._metrics)}
    return node


def as_schedule(scheduler: Any) -> Schedule:
    """Check the `scheduler` argument, and return it or the default schedule."""
    if scheduler is None:
        return default_part("scheduler", "cosine")
    if not isinstance(scheduler, Schedule):
        raise InputError(
            "'scheduler' must be a trainctl.Schedule, such as trainctl.optim.CosineSchedule() or ConstantSchedule(), "
            f"not a {type(scheduler).__name__}."
        )
    return scheduler


def as_optimizer(optimizer: Any, schedule: Schedule) -> Callable[..., Optimizer] | ReadyOptimizers:
    """Check the `optimizer` argument, and return an optimizer factory or the optimizers that are already built."""
    if optimizer is None:
        return default_part("optimizer", "adamw")
    ready = {"": optimizer} if isinstance(optimizer, Optimizer) else optimizer
    if isinstance(ready, Mapping) and ready and all(isinstance(value, Optimizer) for value in ready.values()):
        return ReadyOptimizers(ready, schedule)
    if not callable(optimizer):
        raise InputError(f"'optimizer' must be like functools.partial(torch.optim.SGD, lr=0.1), not {optimizer!r}.")
    return optimizer


def default_loggers() -> list[Logger]:
    return [default_part("logger", name) for name in ("csv", "tensorboard")]


def named(argument: Iterable[Any] | Mapping[str, Any], kind: type, group: str) -> dict[str, Any]:
    """Check a collection of algorithms, callbacks or loggers, and return them by name.

    Parts without names get those of the command line, because an algorithm's RNG is seeded from its name.

    Args:
        argument: One part, an iterable of them, or a dict by name.
        kind: The class that each must be an instance of.
        group: Their config group, such as "algorithm".
    """
    if isinstance(argument, Mapping):
        parts = list(argument.values())
    elif isinstance(argument, Iterable) and not isinstance(argument, str):
        parts = list(argument)
    else:
        parts = [argument]
    for part in parts:
        if not isinstance(part, kind):
            hint = f" Build it first: {part.__name__}()." if isinstance(part, type) else ""
            raise InputError(f"'{group}s' must hold trainctl.{kind.__name__} objects, not {part!r}.{hint}")
    if isinstance(argument, Mapping):
        return {str(name): part for name, part in argument.items()}
    stems = (_bundled_names(group).get(name_of(type(part))) or _snake_case(type(part).__name__) for part in parts)
    return _with_unique_names(list(zip(stems, parts, strict=True)))


def observer_node(part: Any) -> Config:
    """Describe a callback or logger as a config node.

    For a user's own, only the class is recorded, since its attributes may be passwords.
    """
    is_builtin = type(part).__module__.startswith("trainctl.")
    return object_node(part) if is_builtin else {PYTHON: name_of(type(part))}


def default_part(group: str, name: str) -> Any:
    """Build a bundled option of a config group. An optimizer is returned as a factory that takes the parameters."""
    node = yaml.safe_load((bundled() / "configs" / group / f"{name}.yaml").read_bytes())
    return targets.bind(node, group) if group == "optimizer" else targets.build(node, group)


@cache
def _bundled_names(group: str) -> dict[str, str]:
    """Map each `_target_` in a config group to the name of its bundled option."""
    paths = sorted((bundled() / "configs" / group).glob("*.yaml"), reverse=True)
    return {yaml.safe_load(path.read_bytes()).get(TARGET): path.stem for path in paths}


def _with_unique_names(parts: list[tuple[str, Any]]) -> dict[str, Any]:
    """Turn (name, part) pairs into a dict, numbering repeated names: a second `ema` is `ema_2`."""
    entries: dict[str, Any] = {}
    for stem, part in parts:
        names = (stem, *(f"{stem}_{number}" for number in range(2, len(parts) + 1)))
        entries[next(name for name in names if name not in entries)] = part
    return entries


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().strip("_")
