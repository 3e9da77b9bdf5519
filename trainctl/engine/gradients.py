"""The gradient of a whole step, however its samples are spread over microbatches and ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trainctl.core.averages import Number
from trainctl.core.batch import Batch, Microbatch
from trainctl.core.task import Loss
from trainctl.distributed.shards import local
from trainctl.engine.compiler import Compiler
from trainctl.engine.coupled_loss.gradient_cache import GradientCache
from trainctl.engine.device_batch import DeviceBatch
from trainctl.engine.microbatch import BatchNormGuard, ForwardRollback, PeerOutOfMemory, checked_loss
from trainctl.engine.setup import PreparedJob
from trainctl.runtime.device import is_out_of_memory, release_memory
from trainctl.utils.errors import RunError
from trainctl.utils.messages import log


class Gradients:
    """Accumulates over microbatches, and with `microbatch_size=auto` halves them until they fit."""

    def __init__(self, prepared: PreparedJob, compiler: Compiler) -> None:
        self._prepared = prepared
        self._compiler = compiler
        self._parameters = list(prepared.state.task.parameters())
        self._guard = BatchNormGuard(prepared.state.task, prepared.strategy.shares_batchnorm)
        self._auto = prepared.state.settings.microbatch_size == "auto"
        self._rollback = ForwardRollback(prepared.state.task)
        self.measured: list[tuple[Any, Batch]] = []
        """Outputs and batches for the training metrics. A loss function may add to it; padding is taken out."""

    def compute(
        self,
        batch: DeviceBatch,
        real: bool,
        total: int,
        loss: Callable[[Batch], Loss],
        cache: GradientCache | None,
        optimizer: str,
        restart: Callable[[], None],
    ) -> None:
        """Replace the gradients with those of the step's mean loss.

        Args:
            batch: This rank's samples.
            real: False if the rank has none, and `batch` only stands in for them.
            total: The number of samples in the step.
            loss: The loss of a microbatch.
            cache: For a loss that is coupled. It takes over whenever the step is more than one pass.
            optimizer: The name of the parameter set.
            restart: Called before each attempt, of which running out of memory can make several.
        """
        state, strategy = self._prepared.state, self._prepared.strategy
        name = f"loss_{optimizer}" if optimizer else "loss"
        strategy.prepare(optimizer)
        if self._auto:
            self._rollback.mark()
        # A rank that may yet run out of memory begins an exchange only if it could then finish it for the others.
        overlaps = not self._auto or (strategy.finishes_broken_exchange and cache is None)
        while True:
            count = None
            failed_size = 0
            reported = False
            try:
                self._reset(restart)
                if cache and (strategy.size > 1 or len(batch.parts(state.microbatch_size)) > 1):
                    measured = cache.accumulate(batch, real, name)
                    self.measured = [measured] if measured and strategy.rank == 0 else []
                else:
                    count = self._accumulate(batch, real, total, loss, name, overlaps)
            except PeerOutOfMemory as failure:
                failed_size = failure.size
                reported = True
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                failed_size = self._failed_size(batch, error)
            # Out here the exception is gone, and with it the references to the failed pass's activations.
            if overlaps and (failed_size or not (real or strategy.forward_is_collective or cache)):
                strategy.exchange_gradients()
            if self._auto and not reported:
                failed_size = int(max(strategy.all_gather_scalars(failed_size))[0])
            if not failed_size:
                break
            self._halve(failed_size)
        if not overlaps:
            strategy.exchange_gradients()
        if count is not None:
            self._rescale(total, count)

    def _reset(self, restart: Callable[[], None]) -> None:
        restart()
        self.measured = []
        for parameter in self._parameters:
            parameter.grad = None

    def _failed_size(self, batch: DeviceBatch, error: Exception) -> int:
        """The size of the microbatch that did not fit. Raises if no smaller one will be tried."""
        state = self._prepared.state
        size = min(batch.size, state.microbatch_size or batch.size)
        if self._auto and size > 1:
            return size
        smaller = (size + 1) // 2 if self._prepared.strategy.forward_is_collective else "auto"
        advice = "even with one sample per pass" if size == 1 else f"so try microbatch_size={smaller}"
        raise RunError(f"Out of memory at step {state.clock.step + 1}, {advice}. {error}") from error

    def _halve(self, failed_size: int) -> None:
        state = self._prepared.state
        state.microbatch_size = (failed_size + 1) // 2
        log.info(f"Out of memory: repeating step {state.clock.step + 1} with microbatch_size={state.microbatch_size}.")
        self._rollback.revert()
        release_memory(state.device)

    def _accumulate(
        self, batch: DeviceBatch, real: bool, total: int, loss: Callable[[Batch], Loss], name: str, overlaps: bool
    ) -> Number | None:
        """Returns this rank's count, or None if the gradient has been divided by the right one already.

        With `overlaps` the ranks exchange their gradients during the last backward pass.
        """
        prepared, strategy, averages = self._prepared, self._prepared.strategy, self._prepared.state.task.averages
        loaded = batch.parts(prepared.state.microbatch_size)
        parts = loaded if real else []
        passes = int(max(strategy.all_gather_scalars(len(parts)))[0]) if strategy.forward_is_collective else len(parts)
        alone, phase = passes == strategy.size == 1, prepared.state.phase
        count: Number = 0
        for index in range(passes):
            padding = index >= len(parts)
            logged = len(averages.pending)
            part = Microbatch(loaded[-1].batch, 0) if padding else parts[index]
            with self._guard(part), strategy.training_pass(exchange=overlaps and index == passes - 1) as run:
                if phase:
                    phase("forward")
                with prepared.precision.autocast(), self._compiler.for_pass(part.size):
                    result = checked_loss(run(partial(loss, part.batch)))
                if phase:
                    phase("backward")
                # The step's count is not known yet, so the number of samples stands in for it and keeps fp16 in range.
                divisor = _nonzero(result.count) if alone else total / strategy.size
                prepared.precision.backward(result.sum * 0 if padding else result.sum, divisor)
            if padding:
                del averages.pending[logged:]
                del self.measured[len(parts) :]
            else:
                averages.add(name, result.sum, result.count)
                count = count + result.count
        return None if alone else count

    def _rescale(self, total: int, count: Number) -> None:
        strategy = self._prepared.strategy
        if strategy.size > 1:
            count = strategy.sum(_on(strategy.device, count))
        elif not isinstance(count, torch.Tensor) and count == total:
            return
        gradients = [local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, total / _nonzero(count))  # type: ignore[arg-type]


def _nonzero(count: Number) -> Number:
    """A batch with nothing to learn from gives a zero gradient, not 0/0."""
    return count + (count == 0)


def _on(device: torch.device, count: Number) -> torch.Tensor:
    if isinstance(count, torch.Tensor):
        return count.detach().to(device, torch.float32, copy=True)
    return torch.full((), count, dtype=torch.float32, device=device)
