"""Evaluating a split so that each sample's own results are seen."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import torch

from trainctl.core.batch import Batch, length, rows
from trainctl.core.state import State
from trainctl.engine.evaluate import Evaluator
from trainctl.engine.setup import PreparedJob
from trainctl.utils.errors import InputError
from trainctl.utils.tree import leaves


@dataclass
class ScoredBatch:
    """Some samples with the task's outputs, of which each sample's can be taken apart.

    Attributes:
        state: The evaluation's state.
        indices: Each sample's index in its split.
        batch: The samples, transformed and on the device.
        outputs: What the task's `forward` returned for them.
    """

    state: State
    indices: list[int]
    batch: Batch
    outputs: Any

    def sample(self, row: int) -> tuple[Any, Batch]:
        """Return the outputs and the batch of one sample."""
        if len(self.indices) == 1:
            return self.outputs, self.batch
        return rows(self.outputs, row, row + 1), rows(self.batch, row, row + 1)

    @cached_property
    def losses(self) -> list[float | None]:
        """Each sample's loss: the mean over its tokens or pixels, if it has several, and None if it has no target."""
        task = self.state.task
        with task.averages.discarding(), self.state.autocast():
            terms = [task.loss(*self.sample(row)) for row in range(len(self.indices))]
        totals = torch.stack([term.sum.float() for term in terms]).tolist()
        # An image without objects may count for nothing, and still have a loss.
        return [
            total / float(term.count) if term.count else total or None
            for total, term in zip(totals, terms, strict=True)
        ]


def evaluate_by_sample(prepared: PreparedJob, split: str, visit: Callable[[ScoredBatch], None]) -> dict[str, float]:
    """Return a split's metrics, and on the way give `visit` each of its samples once, in order. It takes one rank."""
    state = prepared.state
    evaluator = Evaluator(prepared, max_pass_size=None if state.stacked_batches else 1)
    if evaluator.coupling is not None:
        raise InputError("The task's loss is not a sum over samples, so a sample has no loss of its own.")
    indices = _evaluated_indices(prepared, split)

    def on_batch(state: State, split: str, batch: Batch, outputs: Any) -> None:
        size = length(batch) if state.stacked_batches else 1
        if size == 1 or _has_rows(outputs, size):
            visit(ScoredBatch(state, [next(indices) for _ in range(size)], batch, outputs))
            return
        for row in range(size):
            sample = rows(batch, row, row + 1)
            visit(ScoredBatch(state, [next(indices)], sample, state.try_forward(sample)))

    evaluator.on_batch.append(on_batch)
    return evaluator([split])


def _evaluated_indices(prepared: PreparedJob, split: str) -> Iterator[int]:
    if prepared.loaders.is_stream(split):
        return count()
    return map(int, prepared.loaders.used_indices(split, prepared.state.clock))


def _has_rows(outputs: Any, size: int) -> bool:
    """Return whether the outputs hold nothing but a row for each sample."""
    return all(
        leaf is None or (isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (size,)) for leaf in leaves(outputs)
    )
