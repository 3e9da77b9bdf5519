"""Logged values, averaged without making the step wait for the device."""

import math
from collections.abc import Callable
from typing import Any

import torch

Number = torch.Tensor | float
Entry = tuple[int, str, Any, Any]  # step, name, sum, count


class Averages:
    """Sums and counts stay tensors until `settle`. They are added up in one order whenever that happens."""

    def __init__(self) -> None:
        self.step = 0  # the step that new entries belong to
        self.pending: list[Entry] = []
        self.totals: dict[str, list[float]] = {}

    def add(self, name: str, total: Number, count: Number = 1) -> None:
        self.pending.append((self.step, name, _detached(total), _detached(count)))

    def settle(self, gather: Callable[[list[Entry]], list[list[Entry]]]) -> list[Entry]:
        """Read the pending entries of all ranks, with one wait for the device, and return them as numbers."""
        values = iter(_read([part for entry in self.pending for part in entry[2:] if isinstance(part, torch.Tensor)]))

        def number(part: Number) -> float:
            return next(values) if isinstance(part, torch.Tensor) else part

        own = [(step, name, number(total), number(count)) for step, name, total, count in self.pending]
        self.pending = []
        entries = sorted((entry for rank in gather(own) for entry in rank), key=lambda entry: entry[0])
        for _, name, total, count in entries:
            sums = self.totals.setdefault(name, [0.0, 0.0])
            sums[0] += total
            sums[1] += count
        return entries

    def take(self) -> dict[str, float]:
        """The means of what was settled since the last call."""
        totals, self.totals = self.totals, {}
        return {name: total / count if count else math.nan for name, (total, count) in totals.items()}

    def state_dict(self) -> dict[str, Any]:
        return self.totals

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals = state


def _detached(value: Number) -> Number:
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _read(tensors: list[torch.Tensor]) -> list[float]:
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    if device is None:
        return [tensor.item() for tensor in tensors]
    return torch.stack([tensor.to(device, torch.float32).reshape(()) for tensor in tensors]).tolist()
