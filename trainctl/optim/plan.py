"""Making a task's optimizers, once its parameters are on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainctl.core.calling import parameters
from trainctl.core.errors import InputError
from trainctl.core.hooks import Schedule
from trainctl.core.task import Task
from trainctl.runtime.shards import is_sharded


@dataclass
class OptimizerPlan:
    optimizer: Callable[..., Optimizer]
    """An optimizer class with its arguments bound, all but the parameters."""
    schedule: Schedule

    def __call__(self, task: Task) -> dict[str, Optimizer]:
        return {name: self._build(name, module) for name, module in task.parameter_sets().items()}

    def _build(self, name: str, module: nn.Module) -> Optimizer:
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trainable:
            raise InputError("The model has no trainable parameters.")
        groups = [{"params": trainable, "name": name or "all"}]
        try:
            optimizer = self.optimizer(groups, **({"fused": True} if self._can_fuse(module) else {}))
        except ValueError as error:
            raise InputError(f"'optimizer': {error}") from None
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
            group.setdefault("schedule", self.schedule)
            _start_momentum(optimizer, group)
        return optimizer

    def _can_fuse(self, module: nn.Module) -> bool:
        given: dict[str, Any] = getattr(self.optimizer, "keywords", {})
        if "fused" not in parameters(self.optimizer) or any(given.get(key) is not None for key in ("fused", "foreach")):
            return False
        if given.get("dampening") or any(getattr(layer, "sparse", False) is True for layer in module.modules()):
            return False
        kind = getattr(self.optimizer, "func", self.optimizer)
        devices = ("cpu",) if kind is torch.optim.Adagrad else ("cpu", "cuda", "mps")
        shardable = kind in (torch.optim.Adam, torch.optim.AdamW)
        return all(
            weight.device.type in devices and weight.is_floating_point() and (shardable or not is_sharded(weight))
            for weight in module.parameters()
        )


def _start_momentum(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Fused SGD leaves its momentum uninitialised if fp16 skips the first step. From zeros, the update is the same."""
    if isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"] and not group["dampening"]:
        for weight in group["params"]:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
