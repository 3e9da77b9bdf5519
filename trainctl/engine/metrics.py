"""A task's torchmetrics for one split, computed over all ranks."""

import copy
import warnings
from typing import Any

import torch

from trainctl.core.batch import Batch
from trainctl.core.task import Task
from trainctl.runtime.parallel import Parallel


class MetricSet:
    def __init__(self, task: Task, parallel: Parallel) -> None:
        self._task, self._parallel = task, parallel
        self.metrics = {name: copy.deepcopy(metric).to(parallel.device) for name, metric in task.metrics().items()}
        for metric in self.metrics.values():
            metric.dist_sync_fn = self._gather
            metric.reset()

    def update(self, outputs: Any, batch: Batch) -> None:
        with torch.no_grad():
            self._task.measure(outputs, batch, self.metrics)

    def take(self) -> dict[str, float]:
        """Compute and reset. A metric that gives a dict or a vector yields `name_key` or `name_0`, `name_1`, ..."""
        values: dict[str, float] = {}
        for name, metric in self.metrics.items():
            if any(self._parallel.gather(metric.update_called)):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The ``compute`` method")  # on a rank that had no samples
                    values |= _flatten(name, metric.compute())
            metric.reset()
        return values

    def state_dict(self) -> dict[str, Any]:
        return {name: metric.metric_state for name, metric in self.metrics.items() if metric.update_called}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in saved.keys() & self.metrics.keys():
            for key, value in saved[name].items():
                setattr(self.metrics[name], key, copy.deepcopy(value))
            self.metrics[name].to(self._parallel.device)._update_count = 1

    def _gather(self, tensor: torch.Tensor, group: object = None) -> list[torch.Tensor]:
        """torchmetrics' own way fails when a rank's state is empty, since that has another type and shape."""
        parts = self._parallel.gather(tensor.cpu())
        return [part.to(tensor.device) for part in [part for part in parts if part.numel()] or parts]


def _flatten(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.numel() != 1):
        parts = dict(enumerate(value)).items()
    else:
        return {name: float(value)}
    return {key: number for part, item in parts for key, number in _flatten(f"{name}_{part}", item).items()}
