"""A task's torchmetrics for one split, computed over all ranks."""

import copy
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.task import Task
from trainctl.distributed.strategy import Strategy


class MetricSet:
    """Copies of a task's torchmetrics, on the device.

    It merges the ranks' states itself, because torchmetrics' own sync fails when ranks have had unequally many batches.
    """

    def __init__(self, task: Task, strategy: Strategy) -> None:
        self._task = task
        self._strategy = strategy
        self.metrics: dict[str, Any] = {}
        for name, metric in task.metrics().items():
            if isinstance(metric, nn.ModuleDict):  # a MetricCollection
                members = {f"{name}_{key}": member for key, member in metric.items()}
            else:
                members = {name: metric}
            self.metrics |= {key: copy.deepcopy(member).to(strategy.device) for key, member in members.items()}
        for name, metric in self.metrics.items():
            for member in self._with_children(name).values():
                member.sync_on_compute = False
                member._to_sync = False
            metric.reset()

    def update(self, outputs: Any, batch: Batch) -> None:
        with torch.no_grad():
            self._task.measure(outputs, batch, self.metrics)

    def take(self) -> dict[str, float]:
        """Compute and reset. A metric that gives a dict or a vector yields `name_key` or `name_0`, `name_1`, ..."""
        values: dict[str, float] = {}
        if self.metrics and self._strategy.size > 1:
            self._merge(self._strategy.gather(_copy_to(self.state_dict(), torch.device("cpu"))))
        for name, metric in self.metrics.items():
            if any(member.update_called for member in self._with_children(name).values()):
                result = metric.compute()
                named = result if hasattr(metric, "value_names") else {name: result}
                for key, value in named.items():
                    values |= _flatten(key, value)
            metric.reset()
        return values

    def by_logged_name(self) -> dict[str, Any]:
        """Return each metric by its name, or by each of its `value_names` if it has them."""
        return {key: metric for name, metric in self.metrics.items() for key in getattr(metric, "value_names", [name])}

    def state_dict(self) -> dict[str, Any]:
        return {key: member.metric_state for key, member in self._all_metrics().items() if member.update_called}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for key, member in self._all_metrics().items():
            for name, value in _copy_to(saved.get(key, {}), self._strategy.device).items():
                setattr(member, name, value)
                member._update_count = 1

    def _merge(self, per_rank: list[dict[str, Any]]) -> None:
        """Replace each metric's state with the reduction of all ranks' states."""
        merged: dict[str, Any] = {}
        for key, member in self._all_metrics().items():
            states = [rank_states[key] for rank_states in per_rank if key in rank_states]
            if not states:
                continue
            merged[key] = {}
            for name, reduce in member._reductions.items():
                values = [state[name] for state in states]
                if isinstance(values[0], list):
                    merged[key][name] = [item for value in values for item in value]
                else:
                    merged[key][name] = reduce(torch.stack(values)) if reduce else torch.stack(values)
        self.load_state_dict(merged)

    def _with_children(self, name: str) -> dict[str, Any]:
        """Return the metric `name` and those that it wraps, by their paths."""
        modules = self.metrics[name].named_modules(prefix=name)
        return {key: module for key, module in modules if hasattr(module, "_reductions")}

    def _all_metrics(self) -> dict[str, Any]:
        return {key: member for name in self.metrics for key, member in self._with_children(name).items()}


def _copy_to(state: Any, device: torch.device) -> Any:
    if isinstance(state, dict):
        return {name: _copy_to(value, device) for name, value in state.items()}
    if isinstance(state, list):
        return [_copy_to(value, device) for value in state]
    return state.to(device, copy=True) if isinstance(state, torch.Tensor) else state


def _flatten(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.numel() != 1):
        parts = dict(enumerate(value)).items()
    else:
        return {name: float(value)}
    return {key: number for part, item in parts for key, number in _flatten(f"{name}_{part}", item).items()}
