"""Building a task's optimizers, once its parameters are on the device."""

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
from trainctl.utils.lazy import importing
from trainctl.utils.messages import log

Group = dict[str, Any]


@dataclass
class OptimizerPlan:
    """The optimizer settings of a job. They are checked at once, and calling the plan builds the optimizers."""

    optimizer: Callable[..., Optimizer]
    """An optimizer class with its arguments bound, all but the parameters."""
    schedule: Schedule
    param_groups: Mapping[str, ParamGroup] = field(default_factory=dict)
    layer_decay: float | None = None
    """Each layer's rate is this fraction of the rate of the layer above it."""
    decay_norm_and_bias: bool = True

    def __post_init__(self) -> None:
        checks.check_optimizer(self.optimizer)
        for name, group in self.param_groups.items():
            checks.check_group(self.optimizer, name, group)

    def __call__(self, task: Task) -> dict[str, Optimizer]:
        """Build an optimizer for each of the task's parameter sets, keyed by the set's name."""
        grouping = Grouping(self.param_groups, task)
        sets = task.parameter_sets()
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
        """Return a parameter group for each combination of settings.

        Args:
            owner: The parameter set's name, which is empty for a task with one optimizer.
            module: The module that holds the set.
            network: `module` without the task around it.
            grouping: The user's groups.
        """
        exempt = set() if self.decay_norm_and_bias else parts.norms_and_biases(module)
        heights = parts.heights(network) if self.layer_decay not in (None, 1) else {}
        top = max(heights.values(), default=0)
        matrices = parts.hidden_matrices(network) if checks.makes_instance_of(self.optimizer, Muon) else None
        groups: dict[str, Group] = {}
        for parameter in module.parameters():
            if not parameter.requires_grad:
                continue
            name, settings = grouping(parameter)
            name_parts = [name] if self.param_groups else []
            group = {"schedule": self.schedule, "lr_scale": 1.0, **settings}
            if self.layer_decay and heights:
                height = heights.get(parameter, 0)
                name_parts.append(f"depth{top - height}")
                group["lr_scale"] *= self.layer_decay**height
            if matrices is not None:
                group["orthogonalize"] = parameter in matrices
                if parameter in matrices:
                    name_parts.append("muon")
                else:
                    name_parts.append(self._setting(group, "companion") or "adamw")
            if parameter in exempt and self._setting(group, "weight_decay"):
                name_parts.append("no_decay")
                group["weight_decay"] = 0.0
            if owner and name_parts[:1] != [owner]:
                name_parts.insert(0, owner)
            name = ".".join(name_parts) or "all"
            groups.setdefault(name, {**group, "name": name, "params": []})["params"].append(parameter)
        if "all" in groups and len(groups) > 1 and not self.param_groups:
            groups["all"]["name"] = REST
        return list(groups.values())

    def _setting(self, group: Group, key: str) -> Any:
        """Return the group's value for `key`, else the optimizer's bound argument, else its default."""
        if key in group:
            return group[key]
        bound = getattr(self.optimizer, "keywords", {})
        if key in bound:
            return bound[key]
        argument = parameters(self.optimizer).get(key)
        return None if argument is None else argument.default

    def _build(self, groups: list[Group], module: nn.Module) -> Optimizer:
        scales = {group["name"]: group.pop("lr_scale") for group in groups}
        schedules = {group["name"]: group.pop("schedule") for group in groups}
        fused = {"fused": True} if self._can_fuse(groups, module) else {}
        with importing("torch._dynamo"):  # as every torch optimizer does
            optimizer = checks.construct(self.optimizer, groups, "optimizer", **fused)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] = group["lr"] * scales[group["name"]]
            group["schedule"] = schedules[group["name"]]
            _start_momentum(optimizer, group)
        optimizer.param_groups.sort(key=lambda group: -group["lr"])  # the first one's is logged as `lr`
        checks.check_built(optimizer, module)
        return optimizer

    def _can_fuse(self, groups: list[Group], module: nn.Module) -> bool:
        """Return whether torch has a fused kernel for these parameters, and the user has not chosen a kernel."""
        all_settings: list[Group] = [getattr(self.optimizer, "keywords", {}), *groups]
        if "fused" not in parameters(self.optimizer) or checks.sparse_parameters(module):
            return False
        for settings in all_settings:
            if settings.get("dampening") or any(settings.get(key) is not None for key in ("fused", "foreach")):
                return False
        devices = ("cpu",) if checks.makes_instance_of(self.optimizer, torch.optim.Adagrad) else ("cpu", "cuda", "mps")
        shardable = checks.makes_instance_of(self.optimizer, torch.optim.Adam | torch.optim.AdamW)
        return all(
            weight.device.type in devices and weight.is_floating_point() and (shardable or not is_sharded(weight))
            for group in groups
            for weight in group["params"]
        )


def _start_momentum(optimizer: Optimizer, group: Group) -> None:
    """Create fused SGD's momentum buffers as zeros, which gives the same update.

    Fused SGD cannot start some buffers later than others, as it would after a thaw or a step that fp16 skipped.
    """
    if isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"] and not group["dampening"]:
        for weight in group["params"]:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
