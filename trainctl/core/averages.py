"""Logged values, averaged without making the step wait for the device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch

Number = torch.Tensor | float


class Entry(NamedTuple):
    """One logged value: a sum, and how many samples or tokens it covers. Either may be a tensor on a device."""

    step: int
    name: str
    total: Any
    count: Any  # type: ignore[assignment]


class Averages:
    """Running means of logged values.

    A new entry is pending: it may hold tensors on the device, and can still be discarded. `sync` reads the pending
    entries and adds them to the totals, in an order that does not depend on when it is called.
    """

    def __init__(self) -> None:
        self.step = 0  # the step that new entries belong to
        self._pending: list[Entry] = []
        self._totals: dict[str, list[float]] = {}

    def add(self, name: str, total: Number, count: Number = 1) -> None:
        """Log a scalar `total` that is summed over `count` samples or tokens."""
        self._pending.append(Entry(self.step, name, detach_scalar(total), detach_scalar(count)))

    def mark(self) -> int:
        """Return a position to pass to `entries` or `discard`. It is valid until the next `sync`."""
        return len(self._pending)

    def entries(self, since: int = 0) -> list[Entry]:
        """Return the pending entries: all of them, or those added since a `mark`."""
        return self._pending[since:]

    def discard(self, since: int = 0) -> None:
        """Drop the pending entries: all of them, or those added since a `mark`."""
        del self._pending[since:]

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """Drop whatever is logged inside this context."""
        mark = self.mark()
        try:
            yield
        finally:
            self.discard(since=mark)

    def sync(self, gather: Callable[[list[Entry]], list[list[Entry]]]) -> list[Entry]:
        """Add the pending entries of all ranks to the totals, with one wait for the device.

        Args:
            gather: Returns every rank's entries, given this rank's.

        Returns:
            Those entries as plain numbers, ordered by step.
        """
        per_rank = gather(_read_from_device(self._pending))
        self._pending = []
        entries = per_rank[0] if len(per_rank) == 1 else sorted(chain(*per_rank), key=lambda entry: entry.step)
        for _, name, total, count in entries:
            sums = self._totals.setdefault(name, [0.0, 0.0])
            sums[0] += total
            sums[1] += count
        return entries

    def take(self) -> dict[str, float]:
        """Return the means of the synced values, and reset the totals."""
        totals = self._totals
        self._totals = {}
        return {name: total / count if count else math.nan for name, (total, count) in totals.items()}

    def state_dict(self) -> dict[str, Any]:
        return self._totals

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = state


def detach_scalar(value: Number) -> Number:
    """Return a plain number if that needs no wait for a device, and otherwise a tensor without its graph."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if value.is_cpu else value.detach()


def _read_from_device(entries: list[Entry]) -> list[Entry]:
    """Replace the tensors in `entries` with numbers, in one transfer."""
    tensors = [value for entry in entries for value in (entry.total, entry.count) if isinstance(value, torch.Tensor)]
    if not tensors:
        return entries
    device = tensors[0].device
    numbers = iter(torch.stack([tensor.to(device, torch.float32).reshape(()) for tensor in tensors]).tolist())

    def as_number(value: Number) -> float:
        return next(numbers) if isinstance(value, torch.Tensor) else value

    return [Entry(step, name, as_number(total), as_number(count)) for step, name, total, count in entries]
