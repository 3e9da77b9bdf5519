"""From `Trainer`'s arguments to a task and named entries, each with its config node."""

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
    bare = loss.func if isinstance(loss, partial) else loss
    classifies = bare in (None, F.cross_entropy, F.nll_loss) or isinstance(bare, nn.CrossEntropyLoss | nn.NLLLoss)
    return (Classification if classifies else Supervised)(model, loss, _named_metrics(metrics))


def _named_metrics(given: Any) -> Any:
    if isinstance(given, nn.ModuleDict):  # a MetricCollection
        return dict(given.items())
    if given is None or isinstance(given, Mapping):
        return given
    metrics = list(given) if isinstance(given, list | tuple) else [given]
    return _numbered([(each if isinstance(each, str) else _snake(type(each).__name__), each) for each in metrics])


def task_node(task: Task) -> Config:
    """A loss or metrics that cannot be rebuilt do not keep the run from being opened, so they leave the `_target_`."""
    known: Config = {"model": None}
    if ours := isinstance(task, Supervised) and type(task).__module__.startswith("trainctl."):
        known |= {"loss": None, "metrics": None}
    node = {key: value for key, value in object_node(task, **known).items() if key not in known}
    if ours and isinstance(task, Supervised):
        metrics = plain(task._metrics) or None
        node["loss"] = loss_node(task.criterion)
        node["metrics"] = metrics if rebuildable(metrics) else {PYTHON: ", ".join(task._metrics)}
    return node


def as_schedule(given: Any) -> Schedule:
    if given is not None and not isinstance(given, Schedule):
        raise InputError(
            "'scheduler' must be a trainctl.Schedule, such as trainctl.optim.CosineSchedule() or ConstantSchedule(), "
            f"not a {type(given).__name__}."
        )
    return default_part("scheduler", "cosine") if given is None else given


def as_optimizer(given: Any, schedule: Schedule) -> Callable[..., Optimizer] | ReadyOptimizers:
    ready = {"": given} if isinstance(given, Optimizer) else given
    if isinstance(ready, Mapping) and ready and all(isinstance(each, Optimizer) for each in ready.values()):
        return ReadyOptimizers(ready, schedule)
    if given is not None and not callable(given):
        raise InputError(f"'optimizer' must be like functools.partial(torch.optim.SGD, lr=0.1), not {given!r}.")
    return default_part("optimizer", "adamw") if given is None else given


def default_loggers() -> list[Logger]:
    return [default_part("logger", name) for name in ("csv", "tensorboard")]


def named(given: Iterable[Any] | Mapping[str, Any], kind: type, group: str) -> dict[str, Any]:
    """By the names that the command line gives them, since an algorithm's random draws follow from its name."""
    parts = list(given.values() if isinstance(given, Mapping) else given if isinstance(given, Iterable) else [given])
    for part in [given] if isinstance(given, str) else parts:
        if not isinstance(part, kind):
            hint = f" Build it first: {part.__name__}()." if isinstance(part, type) else ""
            raise InputError(f"'{group}s' must hold trainctl.{kind.__name__} objects, not {part!r}.{hint}")
    if isinstance(given, Mapping):
        return {str(name): part for name, part in given.items()}
    stems = (_bundled_names(group).get(name_of(type(part))) or _snake(type(part).__name__) for part in parts)
    return _numbered(list(zip(stems, parts, strict=True)))


def observer_node(part: Any) -> Config:
    """Of a user's callback or logger only the class is recorded: its attributes may be passwords."""
    ours = type(part).__module__.startswith("trainctl.")
    return object_node(part) if ours else {PYTHON: name_of(type(part))}


def default_part(group: str, name: str) -> Any:
    """One that the command line would use. An optimizer still lacks its parameters."""
    node = yaml.safe_load((bundled() / "configs" / group / f"{name}.yaml").read_bytes())
    return targets.bind(node, group) if group == "optimizer" else targets.build(node, group)


@cache
def _bundled_names(group: str) -> dict[str, str]:
    paths = sorted((bundled() / "configs" / group).glob("*.yaml"), reverse=True)
    return {yaml.safe_load(path.read_bytes()).get(TARGET): path.stem for path in paths}


def _numbered(parts: list[tuple[str, Any]]) -> dict[str, Any]:
    """By name. A second `ema` is `ema_2`."""
    entries: dict[str, Any] = {}
    for stem, part in parts:
        names = (stem, *(f"{stem}_{number}" for number in range(2, len(parts) + 1)))
        entries[next(name for name in names if name not in entries)] = part
    return entries


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().strip("_")
