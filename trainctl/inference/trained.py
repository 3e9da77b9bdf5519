"""A trained model, with what it takes to go from raw inputs to labels."""

from typing import Any

import torch
from torch import nn

from trainctl.core.batch import to_device
from trainctl.core.info import DataInfo
from trainctl.core.task import Task


class TrainedModel:
    """What `trainctl.load` returns. Calling it runs the model on tensors that are already preprocessed."""

    def __init__(self, task: Task, info: DataInfo, device: torch.device) -> None:
        self.task, self.info, self.device = task.to(device).eval(), info, device

    @property
    def model(self) -> nn.Module:
        return self.task.model

    @property
    def classes(self) -> list[str] | None:
        return self.info.classes

    @torch.no_grad()
    def __call__(self, *inputs: Any, **named: Any) -> Any:
        moved = [to_device(each, self.device) for each in inputs]
        return self.model(*moved, **to_device(named, self.device))

    @torch.no_grad()
    def predict(self, inputs: Any, top_k: int = 1) -> list[dict[str, Any]]:
        return self.task.predict(self.task((to_device(torch.as_tensor(inputs), self.device), None)), top_k)
