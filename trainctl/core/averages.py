"""Logged values, averaged without making the step wait for the device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

Number = torch.Tensor | float
Entry = tuple[int, str, Any, Any]  # step, name, sum, count


class Averages:
    """Sums and counts on a device stay tensors until `sync`. They are added up in one order whenever that happens."""

    def __init__(self) -> None:
        self.step = 0  # the step that new entries belong to
        self.pending: list[Entry] = []
        self.totals: dict[str, list[float]] = {}

    def add(self, name: str, total: Number, count: Number = 1) -> None:
        self.pending.append((self.step, name, cheap(total), cheap(count)))

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """Drop what is logged in here."""
        logged = len(self.pending)
        try:
            yield
        finally:
            del self.pending[logged:]

    def sync(self, gather: Callable[[list[Entry]], list[list[Entry]]]) -> list[Entry]:
        """Read the pending entries of all ranks, with one wait for the device, and return them as numbers."""
        by_rank, self.pending = gather(_read(self.pending)), []
        entries = by_rank[0] if len(by_rank) == 1 else sorted(chain(*by_rank), key=lambda entry: entry[0])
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


def cheap(value: Number) -> Number:
    """A plain number if that takes no wait for a device, and else a tensor without its graph."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if value.is_cpu else value.detach()


def _read(entries: list[Entry]) -> list[Entry]:
    tensors = [part for entry in entries for part in entry[2:] if isinstance(part, torch.Tensor)]
    if not tensors:
        return entries
    values = iter(torch.stack([each.to(tensors[0].device, torch.float32).reshape(()) for each in tensors]).tolist())

    def number(part: Number) -> float:
        return next(values) if isinstance(part, torch.Tensor) else part

    return [(step, name, number(total), number(count)) for step, name, total, count in entries]
