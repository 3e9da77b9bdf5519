"""An optimizer that the user has already built."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from trainctl.api.object_config import PYTHON, name_of, plain
from trainctl.config.groups import Config
from trainctl.core.hooks import Schedule
from trainctl.core.task import Task
from trainctl.utils.errors import InputError, abridge


class ReadyOptimizers:
    """Lends them to the engine, by the name of their parameter set."""

    def __init__(self, optimizers: Mapping[str, Optimizer], schedule: Schedule) -> None:
        self._optimizers, self._schedule = dict(optimizers), schedule
        self._kept: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def node(self) -> Config:
        groups = {
            name: {key: plain(value) for key, value in group.items() if key not in ("params", "param_names")}
            for name, group in self._groups().items()
        }
        kinds = ", ".join(name_of(type(optimizer)) for optimizer in self._optimizers.values())
        return {PYTHON: kinds, **(next(iter(groups.values())) if len(groups) == 1 else groups)}

    def __call__(self, task: Task) -> dict[str, Optimizer]:
        sets, names = task.parameter_sets(), task.parameter_names()
        if sets.keys() != self._optimizers.keys():
            wanted = "{" + ", ".join(f'"{name}": ...' for name in sets) + "}" if len(sets) > 1 else "one optimizer"
            raise InputError(f"'optimizer' must be a class or a partial, or for this task {wanted}.")
        held = {parameter for group in self._groups().values() for parameter in group["params"]}
        trainable = [p for module in sets.values() for p in module.parameters() if p.requires_grad]
        advice = "Pass it unbuilt, as functools.partial(torch.optim.SGD, lr=0.1)"
        if not held <= names.keys():
            raise InputError(f"The optimizer has parameters that the model has not, or no longer has. {advice}.")
        if left_out := [names[parameter] for parameter in trainable if parameter not in held]:
            raise InputError(
                f"The optimizer lacks {abridge(left_out, 3)}. {advice}, or set requires_grad=False on what is to stay."
            )
        for name, group in self._groups().items():
            own = {"name": name, "lr": group["lr"], "initial_lr": group["lr"], "schedule": self._schedule}
            self._kept.append((group, {key: group.get(key) for key in own}))
            group.update(own)
        return self._optimizers

    def release(self) -> None:
        """Give the groups back with their own rates, where the schedule may have left 0."""
        while self._kept:
            group, kept = self._kept.pop()
            for key, value in kept.items():
                group[key] = value
                if value is None:
                    del group[key]

    def _groups(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for owner, optimizer in self._optimizers.items():
            for number, group in enumerate(optimizer.param_groups):
                name = str(group.get("name") or owner or ("all" if len(optimizer.param_groups) == 1 else "group0"))
                found[f"{name.removesuffix('0')}{number}" if name in found else name] = group
        return found
