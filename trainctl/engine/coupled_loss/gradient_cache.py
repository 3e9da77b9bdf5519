"""The exact gradient of a coupled loss over microbatches and ranks: gradient caching (arXiv 2101.06983).

All microbatches but the last go forward without a graph. The last keeps its graph, and the loss is taken once, on the
outputs of all microbatches and ranks. Each earlier microbatch then goes forward again, with the same random numbers,
and backward from its outputs' gradient. Memory is that of one microbatch and the outputs.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from trainctl.core.batch import Batch, Microbatch
from trainctl.core.task import Loss
from trainctl.engine.compiler import Compiler
from trainctl.engine.coupled_loss.detection import Coupling, TaskLoss
from trainctl.engine.coupled_loss.gather import gather_batch, gather_nests
from trainctl.engine.coupled_loss.outputs import join_outputs
from trainctl.engine.device_batch import DeviceBatch
from trainctl.engine.microbatch import BatchNormGuard, ForwardRollback, PeerOutOfMemory, checked_loss, safe_divisor
from trainctl.engine.setup import PreparedJob
from trainctl.loading.sampler import part_of
from trainctl.utils.tree import map_tensors, tensors_in


class GradientCache:
    """Makes the passes of a step whose loss is coupled. A microbatch of size 0 is padding, which adds nothing."""

    def __init__(
        self,
        prepared: PreparedJob,
        coupling: Coupling,
        loss: TaskLoss,
        reseed: Callable[[int], None],
        compiler: Compiler,
    ) -> None:
        """`reseed(index)` seeds the generators for one of this step's microbatches."""
        self._state = prepared.state
        self._strategy = prepared.strategy
        self._precision = prepared.precision
        self._task = prepared.state.task
        self._coupling = coupling
        self._loss = loss
        self._compiler = compiler
        self._reseed = reseed
        self._auto = prepared.state.settings.microbatch_size == "auto"
        self._guard = BatchNormGuard(self._task, prepared.strategy.shares_batchnorm)
        self._before_passes = ForwardRollback(self._task)
        self._after_passes = ForwardRollback(self._task)
        self.loads_whole_batch = prepared.strategy.size > 1 and not prepared.samples_have_one_shape()
        """Whether every rank loads the whole batch, since the ranks' own parts could not be joined."""

    def microbatch_size(self, total: int) -> int | None:
        """Return the size by which a loaded batch is split, in a step of `total` samples."""
        size = self._state.microbatch_size
        if not self.loads_whole_batch:
            return size
        return min(size or total, math.ceil(total / self._strategy.size))

    def accumulate(self, batch: DeviceBatch, has_samples: bool, name: str) -> tuple[Any, Batch] | None:
        """Add the gradient of the step's mean loss to the parameters', and log the loss as `name`.

        Returns:
            The whole step's outputs and batch, if the task measures them in training.
        """
        *earlier, last = self._schedule(batch, has_samples)
        if earlier:
            self._before_passes.mark()
        cached = [self._forward_without_graph(index, part) for index, part in enumerate(earlier)]

        measured = []

        def whole_loss() -> Loss:
            with self._guard(last), self._unlogged_if_padding(last):
                outputs = self._forward(last)
            joined, whole = self._whole_step(batch, [*cached, outputs], [part.size for part in (*earlier, last)])
            result = checked_loss(self._loss(joined, whole))
            self._task.averages.add(name, result.sum, result.count)
            if self._task.train_metrics:
                measured.append((map_tensors(torch.Tensor.detach, joined), whole))
            return result if last.size else Loss(result.sum + _zero_from(outputs), result.count)

        self._reseed(len(earlier))
        with self._strategy.training_pass(all_reduce=not earlier and not self._auto) as run:
            self._phase("forward")
            with self._precision.autocast():
                result = run(whole_loss)
            self._phase("backward")
            self._precision.backward(result.sum, safe_divisor(result.count))

        if earlier:
            self._replay(earlier, cached)
        return measured[0] if measured else None

    def _schedule(self, batch: DeviceBatch, has_samples: bool) -> list[Microbatch]:
        """Return this rank's microbatches, after as much padding as it needs to keep pace with the others."""
        strategy = self._strategy
        parts = batch.parts(self.microbatch_size(batch.size))
        padding = Microbatch(parts[-1].batch, 0)
        if self.loads_whole_batch:
            parts = parts[slice(*part_of(len(parts), strategy.rank, strategy.size))]
        elif not has_samples:
            parts = []
        passes = strategy.max_over_ranks(len(parts)) if strategy.forward_is_collective else max(1, len(parts))
        return [padding] * (passes - len(parts)) + parts

    def _forward(self, part: Microbatch) -> Any:
        with self._compiler.for_pass(part.size):
            return self._task(part.batch)

    def _forward_without_graph(self, index: int, part: Microbatch) -> Any:
        self._reseed(index)
        self._phase("forward")
        with torch.no_grad(), self._guard(part), self._unlogged_if_padding(part), self._precision.autocast():
            outputs = self._strategy.forward(partial(self._forward, part))
        # A copy, since an output may be a view that keeps a larger activation alive.
        return map_tensors(lambda output: output.detach().clone().requires_grad_(output.is_floating_point()), outputs)

    def _whole_step(self, batch: DeviceBatch, outputs: list[Any], sizes: list[int]) -> tuple[Any, Batch]:
        """Join the outputs of this rank's passes and of the other ranks, and likewise the batches."""
        strategy = self._strategy
        layout = self._coupling.require_layout()
        outputs = [part_outputs for part_outputs, size in zip(outputs, sizes, strict=True) if size]
        sizes = [size for size in sizes if size]
        local_outputs = join_outputs(layout, outputs, sizes) if sizes else None
        if strategy.size == 1:
            return local_outputs, batch.whole
        # A rank that has run out of memory reports that in this collective, and would not join the all-gather below.
        failed_size = strategy.max_over_ranks(0) if self._auto else 0
        if failed_size:
            raise PeerOutOfMemory(failed_size)
        # Gradients are averaged over the ranks. Those of a rank's own outputs must be summed instead.
        local_outputs = map_tensors(partial(_with_scaled_gradient, factor=strategy.size), local_outputs)
        per_rank = gather_nests(strategy, (local_outputs, sum(sizes)))
        rank_sizes = [size for _, size in per_rank]
        nonempty_outputs = [rank_outputs for rank_outputs, size in per_rank if size]
        joined = join_outputs(layout, nonempty_outputs, [size for size in rank_sizes if size])
        if self.loads_whole_batch:
            return joined, batch.whole
        return joined, gather_batch(strategy, batch.whole, rank_sizes, lazy=not self._task.train_metrics)

    def _replay(self, parts: list[Microbatch], cached: list[Any]) -> None:
        """Run `parts` forward again with a graph, and backward from the gradients of their `cached` outputs.

        Buffers such as BatchNorm's statistics start as they did the first time, and end as they were.
        """
        self._after_passes.mark()
        self._before_passes.revert_state()
        for index, part in enumerate(parts):
            self._reseed(index)
            all_reduce = index == len(parts) - 1 and not self._auto
            with self._guard(part), self._strategy.training_pass(all_reduce) as run:
                self._phase("forward")
                with self._precision.autocast():
                    result = run(partial(self._surrogate_loss, part, cached[index]))
                self._phase("backward")
                if result.sum.requires_grad:
                    result.sum.backward()  # the cached gradients hold fp16's loss scale already
        self._after_passes.revert()

    def _surrogate_loss(self, part: Microbatch, cached: Any) -> Loss:
        """Return a sum whose gradient by each output is the cached one."""
        outputs = self._forward(part)
        terms = [
            (output * first.grad).sum().float()
            for output, first in zip(tensors_in(outputs), tensors_in(cached), strict=True)
            if first.grad is not None and output.requires_grad
        ]
        return Loss(torch.stack(terms).sum() if terms else _zero_from(outputs), 0)

    def _unlogged_if_padding(self, part: Microbatch) -> AbstractContextManager[None]:
        return nullcontext() if part.size else self._task.averages.discarding()

    def _phase(self, name: str) -> None:
        if self._state.phase:
            self._state.phase(name)


def _with_scaled_gradient(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    if not tensor.requires_grad:
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(lambda gradient: gradient * factor)
    return view


def _zero_from(outputs: Any) -> torch.Tensor:
    """Return zero, whatever the outputs' values are, with a graph that leads through all of them."""
    zeros = [output.flatten()[:0].sum().float() for output in tensors_in(outputs)]
    return torch.stack(zeros).sum()
