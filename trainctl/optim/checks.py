"""Refusing, before the first step, an optimizer that could not take it or would quietly do something else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainctl.core.hooks import Schedule
from trainctl.optim.decoupled import DecoupledAdamW, DecoupledSGDW
from trainctl.optim.grouping import REST
from trainctl.optim.muon import Muon
from trainctl.optim.param_group import ParamGroup
from trainctl.optim.schedules import ConstantSchedule
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.lazy import importing
from trainctl.utils.messages import log

Factory = Callable[..., Optimizer]

_STRONG_DECAY = 1e-3


def is_a(factory: Factory, kind: Any) -> bool:
    made = getattr(factory, "func", factory)
    return isinstance(made, type) and issubclass(made, kind)


def construct(factory: Factory, groups: list[Any], key: str, **arguments: Any) -> Optimizer:
    try:
        optimizer = factory(groups, **arguments)
    except (ValueError, TypeError, RuntimeError) as error:
        if not _is_known(factory) and not isinstance(error, ValueError):
            raise  # the user's own code keeps its traceback
        hint = " Use optimizer=muon, which takes every kind of parameter." if "Muon only" in str(error) else ""
        raise InputError(f"'{key}': {str(error).rstrip('.')}.{hint}") from None
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"'optimizer._target_' must make a torch optimizer, but made a {type(optimizer).__name__}.")
    if any(not isinstance(group.get("lr"), int | float | torch.Tensor) for group in optimizer.param_groups):
        raise InputError(
            f"'optimizer.lr' is required, for the schedule to multiply. {type(optimizer).__name__} has none."
        )
    return optimizer


def check_optimizer(factory: Factory) -> None:
    made = getattr(factory, "func", factory)
    if isinstance(made, type) and not issubclass(made, Optimizer):
        raise InputError(f"'optimizer._target_' must make a torch optimizer, which {made.__name__} is not.")
    closure = parameters(made.step).get("closure") if is_a(factory, Optimizer) else None  # type: ignore[union-attr]
    if closure and closure.default is closure.empty:
        raise InputError(
            f"'optimizer': {made.__name__} computes the loss again within its step, which does not go with "  # type: ignore[union-attr]
            "microbatches, mixed precision or clipping. Choose another; see `trainctl list optimizer`."
        )
    _try(factory, "optimizer")


def check_group(factory: Factory, name: str, group: ParamGroup) -> None:
    key = f"param_groups.{name}"
    if name == REST:
        raise InputError(f"'{key}': that is the name of what no group matches, which `optimizer` sets. Choose another.")
    if group.match == []:
        raise InputError(f"'{key}.match' is empty. Give it a pattern, or remove the group.")
    if group.lr is not None and group.lr_scale is not None:
        raise InputError(f"'{key}' has both lr and lr_scale. Set one of them to null.")
    if group.scheduler is not None and not isinstance(group.scheduler, Schedule):
        raise InputError(f"'{key}.scheduler' must be a trainctl.Schedule, not a {type(group.scheduler).__name__}.")
    if own := {"lr", "weight_decay", "params"} & set(group.options):
        raise InputError(f"'{key}.options' cannot hold {min(own)}. A group's own keys are lr, weight_decay and match.")
    given = {**group.options, **({} if group.weight_decay is None else {"weight_decay": group.weight_decay})}
    taken = parameters(factory)
    if not any(argument.kind is argument.VAR_KEYWORD for argument in taken.values()):
        for option in given.keys() - taken.keys():
            raise InputError(f"'{key}': the optimizer has no {option}. {suggest(option, taken.keys() - {'params'})}")
    _try(factory, key, **given)


def check_fit(optimizer: Optimizer, module: nn.Module) -> None:
    """What shows only with the parameters and the schedules at hand."""
    name, sparse = type(optimizer).__name__, sparse_parameters(module)
    for group in optimizer.param_groups:
        kinds = {parameter in sparse for parameter in group["params"]}
        if isinstance(optimizer, torch.optim.SparseAdam):
            if False in kinds:
                raise InputError("'optimizer': SparseAdam trains only embeddings with sparse=True. Use optimizer=adam.")
        elif True in kinds and _is_known(type(optimizer)) and not _takes_sparse(optimizer, group):
            raise InputError(
                f"'optimizer': {name} cannot train an embedding with sparse=True. Make it dense, or use SGD or "
                "Adagrad without weight decay."
            )
        if isinstance(optimizer, torch.optim.Rprop) and not _is_flat(group["schedule"]):
            raise InputError("'optimizer': Rprop reads its rate only once. Use scheduler=constant, with no warm-up.")
    decay = max(group.get("weight_decay") or 0 for group in optimizer.param_groups)
    if isinstance(optimizer, DecoupledSGDW | DecoupledAdamW) and decay >= _STRONG_DECAY:
        log.warning(
            f"{name} with weight_decay={decay:g} removes {decay:.1%} of each weight per step. A value meant for a "
            "torch optimizer must be multiplied by the learning rate."
        )
    if isinstance(optimizer, Muon) and not any(group["orthogonalize"] for group in optimizer.param_groups):
        companion = "SGD" if optimizer.defaults["companion"] == "sgd" else "AdamW"
        log.warning(f"Muon has no hidden weight matrix to train here, so it acts as {companion}.")


def sparse_parameters(module: nn.Module) -> set[nn.Parameter]:
    layers = [layer for layer in module.modules() if getattr(layer, "sparse", False) is True]
    return {parameter for layer in layers for parameter in layer.parameters() if parameter.requires_grad}


def _try(factory: Factory, key: str, **arguments: Any) -> None:
    """A constructor checks its arguments, but not those of a group, and the model does not exist yet."""
    if _is_known(factory):
        with importing("torch._dynamo"):  # as the first optimizer does
            construct(factory, [nn.Parameter(torch.zeros(2, 2))], key, **arguments)


def _is_known(factory: Factory) -> bool:
    return getattr(getattr(factory, "func", factory), "__module__", "").startswith(("torch.optim.", "trainctl."))


def _takes_sparse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    plain = isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad) and not group["weight_decay"]
    return plain or isinstance(optimizer, DecoupledSGDW)


def _is_flat(schedule: Schedule) -> bool:
    return type(schedule) is Schedule or (isinstance(schedule, ConstantSchedule) and not schedule.warmup.value)
