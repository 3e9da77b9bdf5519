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
    """An optimizer factory that lends the user's optimizers to the engine.

    Args:
        optimizers: The optimizers, by the name of their parameter set in the task.
        schedule: The learning rate schedule of all their parameter groups.
    """

    def __init__(self, optimizers: Mapping[str, Optimizer], schedule: Schedule) -> None:
        self._optimizers = dict(optimizers)
        self._schedule = schedule
        self._originals: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each group, and its overwritten values

    def node(self) -> Config:
        """Describe the optimizers' classes and hyper-parameters, for the run's config."""
        groups = {
            name: {key: plain(value) for key, value in group.items() if key not in ("params", "param_names")}
            for name, group in self._groups().items()
        }
        class_names = ", ".join(name_of(type(optimizer)) for optimizer in self._optimizers.values())
        settings = next(iter(groups.values())) if len(groups) == 1 else groups
        return {PYTHON: class_names, **settings}

    def __call__(self, task: Task) -> dict[str, Optimizer]:
        """Check that the optimizers match the task's parameters, and give each group its name and schedule."""
        parameter_sets = task.parameter_sets()
        names = task.parameter_names()
        if parameter_sets.keys() != self._optimizers.keys():
            expected = "one optimizer"
            if len(parameter_sets) > 1:
                expected = "{" + ", ".join(f'"{name}": ...' for name in parameter_sets) + "}"
            raise InputError(f"'optimizer' must be a class or a partial, or for this task {expected}.")
        optimized = {parameter for group in self._groups().values() for parameter in group["params"]}
        trainable = [p for module in parameter_sets.values() for p in module.parameters() if p.requires_grad]
        advice = "Pass it unbuilt, as functools.partial(torch.optim.SGD, lr=0.1)"
        if not optimized <= names.keys():
            raise InputError(f"The optimizer has parameters that are not, or no longer, in the model. {advice}.")
        if missing := [names[parameter] for parameter in trainable if parameter not in optimized]:
            raise InputError(
                f"The optimizer lacks {abridge(missing, 3)}. {advice}, or set requires_grad=False to freeze them."
            )
        for name, group in self._groups().items():
            engine_keys = {"name": name, "lr": group["lr"], "initial_lr": group["lr"], "schedule": self._schedule}
            self._originals.append((group, {key: group.get(key) for key in engine_keys}))
            group.update(engine_keys)
        return self._optimizers

    def release(self) -> None:
        """Restore the groups' original keys, including the learning rate, which the schedule may have left at 0."""
        while self._originals:
            group, original = self._originals.pop()
            for key, value in original.items():
                if value is None:
                    group.pop(key, None)
                else:
                    group[key] = value

    def _groups(self) -> dict[str, dict[str, Any]]:
        """Return all parameter groups by name. A name that is taken gets the group's index."""
        groups: dict[str, dict[str, Any]] = {}
        for set_name, optimizer in self._optimizers.items():
            default_name = "all" if len(optimizer.param_groups) == 1 else "group0"
            for index, group in enumerate(optimizer.param_groups):
                name = str(group.get("name") or set_name or default_name)
                if name in groups:
                    name = f"{name.removesuffix('0')}{index}"
                groups[name] = group
        return groups
