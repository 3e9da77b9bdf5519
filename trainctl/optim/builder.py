"""Making a task's optimizers, once its parameters are on the device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainctl.core.hooks import Schedule
from trainctl.core.task import Task
from trainctl.distributed.shards import is_sharded
from trainctl.models import parts
from trainctl.optim import checks
from trainctl.optim.grouping import REST, Grouping
from trainctl.optim.muon import Muon
from trainctl.optim.param_group import ParamGroup
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

Group = dict[str, Any]


@dataclass
class OptimizerPlan:
    optimizer: Callable[..., Optimizer]
    """An optimizer class with its arguments bound, all but the parameters."""
    schedule: Schedule
    param_groups: Mapping[str, ParamGroup] = field(default_factory=dict)
    layer_decay: float | None = None
    """Each layer's rate is this share of the rate of the layer above it."""
    decay_norm_and_bias: bool = True

    def __post_init__(self) -> None:
        checks.check_optimizer(self.optimizer)
        for name, group in self.param_groups.items():
            checks.check_group(self.optimizer, name, group)

    def __call__(self, task: Task) -> dict[str, Optimizer]:
        grouping, sets = Grouping(self.param_groups, task), task.parameter_sets()
        trained = {
            parameter for module in sets.values() for parameter in module.parameters() if parameter.requires_grad
        }
        for name in grouping.unused(trained):
            log.warning(f"'param_groups.{name}' has no effect, since its parameters are frozen.")
        optimizers = {}
        for name, module in sets.items():
            groups = self._groups(name, module, task.model if module is task else module, grouping)
            if not groups:
                raise InputError(f"The {name or 'model'} has no trainable parameters. Is all of it under 'freeze'?")
            optimizers[name] = self._build(groups, module)
        return optimizers

    def _groups(self, owner: str, module: nn.Module, network: nn.Module, grouping: Grouping) -> list[Group]:
        """One for each combination of settings. `network` is `module` without the task around it."""
        exempt = set() if self.decay_norm_and_bias else parts.norms_and_biases(module)
        heights = parts.heights(network) if self.layer_decay not in (None, 1) else {}
        top = max(heights.values(), default=0)
        matrices = parts.hidden_matrices(network) if checks.is_a(self.optimizer, Muon) else None
        groups: dict[str, Group] = {}
        for parameter in module.parameters():
            if not parameter.requires_grad:
                continue
            name, chosen = grouping(parameter)
            words, group = [name] * bool(self.param_groups), {"schedule": self.schedule, "lr_scale": 1.0, **chosen}
            if self.layer_decay and heights:
                height = heights.get(parameter, 0)
                words.append(f"depth{top - height}")
                group["lr_scale"] *= self.layer_decay**height
            if matrices is not None:
                group["orthogonalize"] = parameter in matrices
                words.append("muon" if parameter in matrices else self._setting(group, "companion") or "adamw")
            if parameter in exempt and self._setting(group, "weight_decay"):
                words.append("no_decay")
                group["weight_decay"] = 0.0
            name = ".".join(words if words[:1] == [owner] or not owner else [owner, *words]) or "all"
            groups.setdefault(name, {**group, "name": name, "params": []})["params"].append(parameter)
        if "all" in groups and len(groups) > 1 and not self.param_groups:
            groups["all"]["name"] = REST
        return list(groups.values())

    def _setting(self, group: Group, key: str) -> Any:
        argument = parameters(self.optimizer).get(key)
        return group.get(key, getattr(self.optimizer, "keywords", {}).get(key, argument and argument.default))

    def _build(self, groups: list[Group], module: nn.Module) -> Optimizer:
        scales = {group["name"]: group.pop("lr_scale") for group in groups}
        schedules = {group["name"]: group.pop("schedule") for group in groups}
        fused = {"fused": True} if self._can_fuse(groups, module) else {}
        optimizer = checks.construct(self.optimizer, groups, "optimizer", **fused)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] = group["lr"] * scales[group["name"]]
            group["schedule"] = schedules[group["name"]]
            _start_momentum(optimizer, group)
        optimizer.param_groups.sort(key=lambda group: -group["lr"])  # the first one's is logged as `lr`
        checks.check_fit(optimizer, module)
        return optimizer

    def _can_fuse(self, groups: list[Group], module: nn.Module) -> bool:
        given: list[Group] = [getattr(self.optimizer, "keywords", {}), *groups]
        if "fused" not in parameters(self.optimizer) or checks.sparse_parameters(module):
            return False
        for settings in given:
            if settings.get("dampening") or any(settings.get(key) is not None for key in ("fused", "foreach")):
                return False
        devices = ("cpu",) if checks.is_a(self.optimizer, torch.optim.Adagrad) else ("cpu", "cuda", "mps")
        shardable = checks.is_a(self.optimizer, torch.optim.Adam | torch.optim.AdamW)
        return all(
            weight.device.type in devices and weight.is_floating_point() and (shardable or not is_sharded(weight))
            for group in groups
            for weight in group["params"]
        )


def _start_momentum(optimizer: Optimizer, group: Group) -> None:
    """Fused SGD cannot start some momenta later than others, as after a thaw or a step that fp16 skipped.

    From zeros, the update is the same.
    """
    if isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"] and not group["dampening"]:
        for weight in group["params"]:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
