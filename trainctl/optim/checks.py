"""Start-up checks that refuse an optimizer which would fail at its first step, or silently do something else."""

from collections.abc import Callable
from functools import cache, partial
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
from trainctl.utils.messages import log

Factory = Callable[..., Optimizer]

_STRONG_DECAY = 1e-3


def makes_instance_of(factory: Factory, kind: Any) -> bool:
    """Return whether `factory` is a subclass of `kind`, or a `partial` of one."""
    target = getattr(factory, "func", factory)
    return isinstance(target, type) and issubclass(target, kind)


def construct(factory: Factory, groups: list[Any], key: str, **arguments: Any) -> Optimizer:
    """Call the factory, and turn its complaints about arguments into an `InputError` for the config key `key`."""
    try:
        optimizer = factory(groups, **arguments)
    except (ValueError, TypeError, RuntimeError) as error:
        if not _is_builtin(factory) and not isinstance(error, ValueError):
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
    """Raise `InputError` unless `factory` makes a torch optimizer that can step without a closure."""
    target = getattr(factory, "func", factory)
    if isinstance(target, type) and not issubclass(target, Optimizer):
        raise InputError(f"'optimizer._target_' must make a torch optimizer, which {target.__name__} is not.")
    closure = parameters(target.step).get("closure") if makes_instance_of(factory, Optimizer) else None  # type: ignore[union-attr]
    if closure and closure.default is closure.empty:
        raise InputError(
            f"'optimizer': {target.__name__} computes the loss again within its step, which does not go with "  # type: ignore[union-attr]
            "microbatches, mixed precision or clipping. Choose another; see `trainctl list optimizer`."
        )
    _try_construct(factory, "optimizer")


def check_group(factory: Factory, name: str, group: ParamGroup) -> None:
    """Raise `InputError` if a parameter group's settings contradict each other or do not suit the optimizer."""
    key = f"param_groups.{name}"
    if name == REST:
        raise InputError(f"'{key}': that is the name of what no group matches, which `optimizer` sets. Choose another.")
    if group.match == []:
        raise InputError(f"'{key}.match' is empty. Give it a pattern, or remove the group.")
    if group.lr is not None and group.lr_scale is not None:
        raise InputError(f"'{key}' has both lr and lr_scale. Set one of them to null.")
    if group.scheduler is not None and not isinstance(group.scheduler, Schedule):
        raise InputError(f"'{key}.scheduler' must be a trainctl.Schedule, not a {type(group.scheduler).__name__}.")
    if reserved := {"lr", "weight_decay", "params"} & set(group.options):
        raise InputError(
            f"'{key}.options' cannot hold {min(reserved)}. A group's own keys are lr, weight_decay and match."
        )
    options = dict(group.options)
    if group.weight_decay is not None:
        options["weight_decay"] = group.weight_decay
    accepted = parameters(factory)
    if not any(argument.kind is argument.VAR_KEYWORD for argument in accepted.values()):
        for option in options.keys() - accepted.keys():
            raise InputError(f"'{key}': the optimizer has no {option}. {suggest(option, accepted.keys() - {'params'})}")
    _try_construct(factory, key, **options)


def check_built(optimizer: Optimizer, module: nn.Module) -> None:
    """Check a constructed optimizer against its parameters and schedules, and warn of likely mistakes."""
    name = type(optimizer).__name__
    sparse = sparse_parameters(module)
    for group in optimizer.param_groups:
        has_sparse = any(parameter in sparse for parameter in group["params"])
        has_dense = any(parameter not in sparse for parameter in group["params"])
        if isinstance(optimizer, torch.optim.SparseAdam):
            if has_dense:
                raise InputError("'optimizer': SparseAdam trains only embeddings with sparse=True. Use optimizer=adam.")
        elif has_sparse and _is_builtin(type(optimizer)) and not _takes_sparse(optimizer, group):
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
    """Return the trainable parameters that get sparse gradients."""
    layers = [layer for layer in module.modules() if getattr(layer, "sparse", False) is True]
    return {parameter for layer in layers for parameter in layer.parameters() if parameter.requires_grad}


def _try_construct(factory: Factory, key: str, **arguments: Any) -> None:
    """Construct a built-in optimizer on a dummy parameter, so that it validates `arguments`.

    A constructor checks its own arguments but not those of a group, and the model does not exist yet.
    """
    if not _is_builtin(factory):
        return
    if makes_instance_of(factory, Optimizer):
        bound = partial(factory)  # it takes over the class and the arguments of a `partial`
        factory = partial(_for_trial(bound.func), *bound.args, **bound.keywords)
    construct(factory, [nn.Parameter(torch.zeros(2, 2))], key, **arguments)


@cache
def _for_trial(kind: Any) -> type[Optimizer]:
    """Return a subclass of an optimizer that takes its groups unchecked.

    torch's own `add_param_group` imports its compiler, which takes over a second and which only training needs.
    """

    def add_param_group(self: Optimizer, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    return type(kind.__name__, (kind,), {"add_param_group": add_param_group, "__module__": kind.__module__})


def _is_builtin(factory: Factory) -> bool:
    return getattr(getattr(factory, "func", factory), "__module__", "").startswith(("torch.optim.", "trainctl."))


def _takes_sparse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    plain = isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad) and not group["weight_decay"]
    return plain or isinstance(optimizer, DecoupledSGDW)


def _is_flat(schedule: Schedule) -> bool:
    return type(schedule) is Schedule or (isinstance(schedule, ConstantSchedule) and not schedule.warmup.value)
