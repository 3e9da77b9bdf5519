"""Selective backprop (arXiv 1910.00762)."""

import math
from typing import Annotated, Any

import torch
import torch.nn.functional as F

from trainctl.algorithms.augmentation.positions import require_movable
from trainctl.algorithms.batches import (
    images_in,
    require_images,
    require_independent_batches,
    require_min_batch,
    require_plain_step,
    to_device_of,
    trial,
    unlogged,
    with_images,
)
from trainctl.algorithms.timing import planned, require_countable, share_of_run
from trainctl.core.batch import Batch, length, map_columns, rows
from trainctl.core.draws import Draws
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Count, Range
from trainctl.core.state import State
from trainctl.tasks.supervised.classification import Classification
from trainctl.utils.errors import InputError

LocalBatch = Annotated[float, Range(0, 1, above=True)]


class SelectiveBackprop(Algorithm):
    """Scores a batch without gradients and trains on a part of it, drawn with a preference for high losses.

    Each rank chooses among its own samples, which keeps the ranks equally busy.
    """

    rank = 500  # on the augmented images, and before their labels are mixed

    def __init__(
        self,
        start: Duration | str = "0.5dur",
        end: Duration | str = "0.9dur",
        keep: LocalBatch = 0.5,
        scale_factor: LocalBatch = 1.0,
        interrupt: Count = 2,
    ) -> None:
        if interrupt == 1:
            raise InputError("'algorithm.selective_backprop.interrupt' is 1, which exempts every step. Use 0 for none.")
        self._start, self.end = Duration.parse(start), Duration.parse(end)  # `start` is a hook's name
        self.keep, self.scale_factor, self.interrupt = keep, scale_factor, interrupt

    def start(self, state: State) -> None:
        name, self._clock = "selective_backprop", state.clock
        require_plain_step(state, name)
        if not state.stacked_batches:
            raise InputError(f"{name} needs batches in which each entry has one row for each sample.")
        require_min_batch(state, name)
        require_independent_batches(state, name)
        require_countable(state, name, start=self._start, end=self.end)
        if (plan := planned(state, self._start, self.end)) and plan[0] >= min(plan[1:]):
            raise InputError(
                f"{name} would act from {self._start} to {self.end}, which holds no step of this run of {plan[-1]:,}."
            )
        needs = f"{name} needs outputs with a row for each sample"
        if self.scale_factor < 1:
            require_images(state, f"'algorithm.{name}.scale_factor'")
            require_movable(state, f"'algorithm.{name}.scale_factor'")
            needs = f"'algorithm.{name}.scale_factor' needs a model that takes smaller images too"
        with trial(needs):
            self._losses(state, state.example)

    def cost(self, progress: float) -> float:
        if not share_of_run(self._clock, self._start) <= progress < share_of_run(self._clock, self.end):
            return 1.0
        exempt = 1 / self.interrupt if self.interrupt else 0
        return exempt + (1 - exempt) * (self.keep + self.scale_factor**2 / 3)  # a forward pass is a third of a step

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        clock, size = state.clock, length(batch)
        exempt = self.interrupt and (clock.step_in_epoch + 1) % self.interrupt == 0
        if exempt or self.keep == 1 or not clock.reached(self._start) or clock.reached(self.end):
            return batch
        losses = self._scores(state, batch)
        chosen = losses.argsort(stable=True)[to_device_of(losses, self.places(size, draws))].sort().values

        def take(column: Any) -> Any:
            if not getattr(column, "ndim", 1) or len(column) != size:
                return column
            return column[chosen] if isinstance(column, torch.Tensor) else [column[row] for row in chosen.tolist()]

        return map_columns(take, batch)

    def places(self, size: int, draws: Draws) -> torch.Tensor:
        """Which places to keep in the order of rising loss. Gumbel noise makes it a draw without replacement."""
        log_weights = (1 / self.keep - 1) * ((torch.arange(size) + 0.5) / size).log()
        noise = torch.from_numpy(draws.named(str(draws.start)).shared.gumbel(size=size))
        return (log_weights + noise).topk(max(1, int(self.keep * size + 1e-9))).indices

    def _scores(self, state: State, batch: Batch) -> torch.Tensor:
        size = length(batch)
        most = state.microbatch_size or size
        passes = math.ceil(size / most)
        for _ in range(max(state.ranks.gather(passes)) - passes if state.ranks.sharded else 0):
            self._losses(state, rows(batch, 0, 1))  # the other ranks need this one's shards
        return torch.cat([self._losses(state, rows(batch, first, first + most)) for first in range(0, size, most)])

    def _losses(self, state: State, batch: Batch) -> torch.Tensor:
        """Each sample's mean loss."""
        task, size = state.task, length(batch)
        if self.scale_factor < 1:
            batch = with_images(batch, F.interpolate(images_in(batch), scale_factor=self.scale_factor, mode="bilinear"))
        outputs = state.try_forward(batch)
        with unlogged(state):
            plain = type(task).loss is Classification.loss and task.criterion is None
            if plain and outputs.ndim == 2 and batch[1].ndim == 1:
                return F.cross_entropy(outputs.float(), batch[1].long(), reduction="none")
            if length(outputs) != size:
                raise ValueError(f"got {length(outputs)} rows for {size} samples")
            # A task's loss is a sum, so in general the only way to a sample's own is to ask for it alone.
            losses = [task.loss(rows(outputs, row, row + 1), rows(batch, row, row + 1)) for row in range(size)]
            return torch.stack([total / (count + (count == 0)) for total, count in losses])
