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
from trainctl.algorithms.timing import fraction_of_run, planned_steps, require_countable
from trainctl.core.batch import Batch, length, map_columns, rows
from trainctl.core.draws import Draws
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Count, Range
from trainctl.core.state import State
from trainctl.utils.errors import InputError

PositiveFraction = Annotated[float, Range(0, 1, above=True)]


class SelectiveBackprop(Algorithm):
    """Selective backprop: each step trains on a random part of its batch, with a preference for high losses.

    This saves backward passes once most samples are easy. An extra forward pass, in evaluation mode and without
    gradients, gives the losses. Of N samples, the one with the r-th lowest loss is drawn with weight `((r + 0.5) / N)
    ** (1 / keep - 1)`. Paper: arXiv 1910.00762.

    Each rank chooses among its own samples, which keeps the ranks equally busy. A loss other than plain cross-entropy
    is called once per sample, which is slower.

    Args:
        start: When selection begins.
        end: When selection ends.
        keep: The fraction of each batch to train on.
        scale_factor: Images are shrunk by this factor for the extra forward pass.
        interrupt: Every this many steps of an epoch, one step trains on its whole batch. 0 means never.
    """

    rank = 500  # on the augmented images, and before their labels are mixed
    drops_samples = True

    def __init__(
        self,
        start: Duration | str = "0.5dur",
        end: Duration | str = "0.9dur",
        keep: PositiveFraction = 0.5,
        scale_factor: PositiveFraction = 1.0,
        interrupt: Count = 2,
    ) -> None:
        if interrupt == 1:
            raise InputError("'algorithm.selective_backprop.interrupt' is 1, which exempts every step. Use 0 for none.")
        self._start = Duration.parse(start)  # `start` is a hook's name
        self.end = Duration.parse(end)
        self.keep = keep
        self.scale_factor = scale_factor
        self.interrupt = interrupt

    def start(self, state: State) -> None:
        name = "selective_backprop"
        self._clock = state.clock
        require_plain_step(state, name)
        if not state.stacked_batches:
            raise InputError(f"{name} needs batches in which each entry has one row for each sample.")
        require_min_batch(state, name)
        require_independent_batches(state, name)
        require_countable(state, name, start=self._start, end=self.end)
        plan = planned_steps(state, self._start, self.end)
        if plan and plan[0] >= min(plan[1:]):
            raise InputError(
                f"{name} would act from {self._start} to {self.end}, which holds no step of this run of {plan[-1]:,}."
            )
        needs = f"{name} needs outputs with a row for each sample"
        if self.scale_factor < 1:
            require_images(state, f"'algorithm.{name}.scale_factor'")
            require_movable(state, f"'algorithm.{name}.scale_factor'")
            needs = f"'algorithm.{name}.scale_factor' needs a model that takes smaller images too"
        with trial(needs):
            self._sample_losses(state, state.example)

    def cost(self, progress: float) -> float:
        if not fraction_of_run(self._clock, self._start) <= progress < fraction_of_run(self._clock, self.end):
            return 1.0
        exempt = 1 / self.interrupt if self.interrupt else 0
        return exempt + (1 - exempt) * (self.keep + self.scale_factor**2 / 3)  # a forward pass is a third of a step

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        clock = state.clock
        size = length(batch)
        exempt = self.interrupt > 0 and (clock.step_in_epoch + 1) % self.interrupt == 0
        if exempt or self.keep == 1 or not clock.reached(self._start) or clock.reached(self.end):
            return batch
        losses = self._losses_by_microbatch(state, batch)
        positions = to_device_of(losses, self._positions_to_keep(size, draws))
        chosen = losses.argsort(stable=True)[positions].sort().values

        def take(column: Any) -> Any:
            if not getattr(column, "ndim", 1) or len(column) != size:
                return column
            return column[chosen] if isinstance(column, torch.Tensor) else [column[row] for row in chosen.tolist()]

        return map_columns(take, batch)

    def _positions_to_keep(self, size: int, draws: Draws) -> torch.Tensor:
        """Sample positions in the order of rising loss. Gumbel noise makes it sampling without replacement."""
        log_weights = (1 / self.keep - 1) * ((torch.arange(size) + 0.5) / size).log()
        noise = torch.from_numpy(draws.named(str(draws.start)).shared.gumbel(size=size))
        return (log_weights + noise).topk(max(1, int(self.keep * size + 1e-9))).indices

    def _losses_by_microbatch(self, state: State, batch: Batch) -> torch.Tensor:
        size = length(batch)
        microbatch_size = state.microbatch_size or size
        if state.ranks.sharded:
            # Each forward pass all-gathers the shards, so every rank must make as many as the busiest one.
            passes = math.ceil(size / microbatch_size)
            for _ in range(max(state.ranks.gather(passes)) - passes):
                self._sample_losses(state, rows(batch, 0, 1))
        starts = range(0, size, microbatch_size)
        return torch.cat([self._sample_losses(state, rows(batch, start, start + microbatch_size)) for start in starts])

    def _sample_losses(self, state: State, batch: Batch) -> torch.Tensor:
        """Return each sample's mean loss, with shape (batch,)."""
        task = state.task
        size = length(batch)
        if self.scale_factor < 1:
            batch = with_images(batch, F.interpolate(images_in(batch), scale_factor=self.scale_factor, mode="bilinear"))
        outputs = state.try_forward(batch)
        with unlogged(state):
            losses = task.sample_losses(outputs, batch)
            if losses is not None:
                return losses
            if length(outputs) != size:
                raise ValueError(f"got {length(outputs)} rows for {size} samples")
            # A task's loss is a sum, so in general a sample's own loss takes a call with that sample alone.
            sums = [task.loss(rows(outputs, row, row + 1), rows(batch, row, row + 1)) for row in range(size)]
            return torch.stack([total / _nonzero(count) for total, count in sums])


def _nonzero(count: torch.Tensor | float) -> torch.Tensor | float:
    """Replace a count of 0 with 1, without reading a tensor from the device."""
    if isinstance(count, torch.Tensor):
        return count.masked_fill(count == 0, 1)
    return count or 1
