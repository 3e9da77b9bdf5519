"""A task's torchmetrics for one split, computed over all ranks."""

import copy
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.task import Task
from trainctl.distributed.strategy import Strategy


class MetricSet:
    """It merges the ranks' states itself: torchmetrics' own way fails when ranks have had unequally many batches."""

    def __init__(self, task: Task, strategy: Strategy) -> None:
        self._task, self._strategy = task, strategy
        self.metrics: dict[str, Any] = {}
        for name, given in task.metrics().items():
            members = (
                {f"{name}_{key}": each for key, each in given.items()}
                if isinstance(given, nn.ModuleDict)
                else {name: given}
            )
            self.metrics |= {key: copy.deepcopy(each).to(strategy.device) for key, each in members.items()}
        for name, metric in self.metrics.items():
            for part in self._parts(name).values():
                part.sync_on_compute = part._to_sync = False
            metric.reset()

    def update(self, outputs: Any, batch: Batch) -> None:
        with torch.no_grad():
            self._task.measure(outputs, batch, self.metrics)

    def take(self) -> dict[str, float]:
        """Compute and reset. A metric that gives a dict or a vector yields `name_key` or `name_0`, `name_1`, ..."""
        values: dict[str, float] = {}
        if self.metrics and self._strategy.size > 1:
            self._merge(self._strategy.gather(_moved(self.state_dict(), torch.device("cpu"))))
        for name, metric in self.metrics.items():
            if any(part.update_called for part in self._parts(name).values()):
                values |= _flatten(name, metric.compute())
            metric.reset()
        return values

    def state_dict(self) -> dict[str, Any]:
        return {key: part.metric_state for key, part in self._all_parts().items() if part.update_called}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for key, part in self._all_parts().items():
            for name, value in _moved(saved.get(key, {}), self._strategy.device).items():
                setattr(part, name, value)
                part._update_count = 1

    def _merge(self, by_rank: list[dict[str, Any]]) -> None:
        merged: dict[str, Any] = {}
        for key, part in self._all_parts().items():
            states = [rank[key] for rank in by_rank if key in rank]
            for name, reduce in part._reductions.items() if states else ():
                values = [state[name] for state in states]
                if isinstance(values[0], list):
                    merged.setdefault(key, {})[name] = [item for value in values for item in value]
                else:
                    merged.setdefault(key, {})[name] = reduce(torch.stack(values)) if reduce else torch.stack(values)
        self.load_state_dict(merged)

    def _parts(self, name: str) -> dict[str, Any]:
        """The metric, and those that it wraps."""
        modules = self.metrics[name].named_modules(prefix=name)
        return {key: module for key, module in modules if hasattr(module, "_reductions")}

    def _all_parts(self) -> dict[str, Any]:
        return {key: part for name in self.metrics for key, part in self._parts(name).items()}


def _moved(state: Any, device: torch.device) -> Any:
    if isinstance(state, dict):
        return {name: _moved(value, device) for name, value in state.items()}
    if isinstance(state, list):
        return [_moved(value, device) for value in state]
    return state.to(device, copy=True) if isinstance(state, torch.Tensor) else state


def _flatten(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.numel() != 1):
        parts = dict(enumerate(value)).items()
    else:
        return {name: float(value)}
    return {key: number for part, item in parts for key, number in _flatten(f"{name}_{part}", item).items()}
