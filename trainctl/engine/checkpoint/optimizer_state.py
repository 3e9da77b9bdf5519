"""An optimizer's state by parameter name, so that it survives other groups, rates and devices."""

import copy
from typing import Any

import torch
from torch import nn

from trainctl.distributed.shards import like

_ENGINE_KEYS = ("params", "param_names", "lr", "schedule")


class OptimizerState:
    """The `state_dict` of an optimizer, keyed by parameter name.

    Hyper-parameters come from the config, so of a group's settings only those that the optimizer itself has changed are
    saved.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, names: dict[nn.Parameter, str]) -> None:
        self._optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._names = [names[parameter] for parameter in self._parameters]
        self._configured = [copy.deepcopy(_group_settings(group)) for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        saved = dict(self._optimizer.state_dict())
        saved["state"] = {
            self._names[key] if isinstance(key, int) else key: value for key, value in saved["state"].items()
        }
        saved["param_groups"] = {}
        for group, configured in zip(self._optimizer.param_groups, self._configured, strict=True):
            settings = _group_settings(group)
            changed = {key: value for key, value in settings.items() if not _same(configured.get(key), value)}
            saved["param_groups"][group["name"]] = changed
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        optimizer = self._optimizer
        groups = list(self._optimizer.param_groups)
        current = optimizer.state_dict()
        state = dict(current["state"])
        index = {name: number for number, name in enumerate(self._names)}
        for name, entries in saved["state"].items():
            if name in index:
                parameter = self._parameters[index[name]]
                state[index[name]] = {key: _to_device_of(parameter, key, value) for key, value in entries.items()}
        packed = [{**group, "schedule": None} for group in current["param_groups"]]
        optimizer.load_state_dict({**saved, "state": state, "param_groups": packed})
        # Loading puts copies in place of the groups, and the step holds the originals.
        optimizer.param_groups = groups
        for group in groups:
            group.update(saved["param_groups"].get(group["name"], {}))


def _group_settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _ENGINE_KEYS}


def _same(first: Any, second: Any) -> bool:
    return not isinstance(first, torch.Tensor) and not isinstance(second, torch.Tensor) and first == second


def _to_device_of(parameter: nn.Parameter, key: str, value: Any) -> Any:
    """Copy a state tensor, with the parameter's device, memory layout and sharding if it has its shape.

    Fused kernels walk a parameter and its state in memory order, so both must have the same layout.
    """
    if not isinstance(value, torch.Tensor):
        return value
    matches_parameter = key != "step" and value.shape == parameter.shape and not value.is_sparse
    return like(parameter.detach(), value) if matches_parameter else value.clone()
