"""An optimizer's state by parameter name, so that it survives other groups, rates and devices."""

import copy
from typing import Any

import torch
from torch import nn

from trainctl.distributed.shards import like

_ENGINE_KEYS = ("params", "param_names", "lr", "schedule")


class OptimizerState:
    """Hyper-parameters come from the config, so of a group only what the optimizer has itself changed is saved."""

    def __init__(self, optimizer: torch.optim.Optimizer, names: dict[nn.Parameter, str]) -> None:
        self._optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._names = [names[parameter] for parameter in self._parameters]
        self._configured = [copy.deepcopy(_settings(group)) for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        saved = dict(self._optimizer.state_dict())
        saved["state"] = {self._names[key] if isinstance(key, int) else key: v for key, v in saved["state"].items()}
        saved["param_groups"] = {
            group["name"]: {key: v for key, v in _settings(group).items() if not _same(configured.get(key), v)}
            for group, configured in zip(self._optimizer.param_groups, self._configured, strict=True)
        }
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        optimizer, groups = self._optimizer, list(self._optimizer.param_groups)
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


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _ENGINE_KEYS}


def _same(first: Any, second: Any) -> bool:
    return not isinstance(first, torch.Tensor) and not isinstance(second, torch.Tensor) and first == second


def _to_device_of(parameter: nn.Parameter, key: str, value: Any) -> Any:
    """Fused kernels walk a parameter and its state in memory order, so both must have the same layout."""
    if not isinstance(value, torch.Tensor):
        return value
    twin = key != "step" and value.shape == parameter.shape and not value.is_sparse
    return like(parameter.detach(), value) if twin else value.clone()
