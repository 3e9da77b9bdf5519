"""The gradient of a whole step, however its samples are spread over microbatches and ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trainctl.core.averages import Number
from trainctl.core.batch import Batch, Microbatch
from trainctl.core.hooks import Algorithm, overriding
from trainctl.core.task import Loss
from trainctl.distributed.shards import local
from trainctl.engine.compiler import Compiler
from trainctl.engine.coupled_loss.gradient_cache import GradientCache
from trainctl.engine.device_batch import DeviceBatch
from trainctl.engine.microbatch import BatchNormGuard, ForwardRollback, PeerOutOfMemory, checked_loss, safe_divisor
from trainctl.engine.setup import PreparedJob
from trainctl.runtime.device import is_out_of_memory, release_memory
from trainctl.utils.errors import RunError
from trainctl.utils.messages import log


class Gradients:
    """Accumulates the gradient over microbatches, and with `microbatch_size=auto` halves them until they fit."""

    def __init__(self, prepared: PreparedJob, compiler: Compiler) -> None:
        self._state = prepared.state
        self._task = prepared.state.task
        self._strategy = prepared.strategy
        self._precision = prepared.precision
        self._compiler = compiler
        self._parameters = list(self._task.parameters())
        self._guard = BatchNormGuard(self._task, self._strategy.shares_batchnorm)
        self._auto = prepared.state.settings.microbatch_size == "auto"
        self._before_pass = overriding(prepared.job.algorithms.values(), Algorithm, "before_pass")
        self._rollback = ForwardRollback(self._task)
        self.measured: list[tuple[Any, Batch]] = []
        """Outputs and batches for the training metrics. A loss function may add to it; padding is taken out."""

    def compute(
        self,
        batch: DeviceBatch,
        has_samples: bool,
        global_size: int,
        loss: Callable[[Batch], Loss],
        cache: GradientCache | None,
        optimizer: str,
        restart: Callable[[], None],
    ) -> None:
        """Replace the gradients with those of the step's mean loss.

        Args:
            batch: This rank's samples.
            has_samples: False if the rank has none, and `batch` only stands in for them.
            global_size: The number of samples in the step, over all ranks.
            loss: The loss of a microbatch.
            cache: For a loss that is coupled. It takes over whenever the step is more than one pass.
            optimizer: The name of the parameter set.
            restart: Called before each attempt, of which running out of memory can make several.
        """
        state = self._state
        strategy = self._strategy
        name = f"loss_{optimizer}" if optimizer else "loss"
        strategy.prepare(optimizer)
        if self._auto:
            self._rollback.mark()
        # The all-reduce overlaps the backward pass only if a rank that runs out of memory there could still finish it.
        overlaps = not self._auto or (strategy.completes_interrupted_all_reduce and cache is None)
        while True:
            count = None
            failed_size = 0
            reported = False
            try:
                self._reset(restart)
                if cache and (strategy.size > 1 or len(batch.parts(state.microbatch_size)) > 1):
                    measured = cache.accumulate(batch, has_samples, name)
                    self.measured = [measured] if measured and strategy.rank == 0 else []
                else:
                    count = self._accumulate(batch, has_samples, global_size, loss, name, overlaps)
            except PeerOutOfMemory as failure:
                failed_size = failure.size
                reported = True
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                failed_size = self._failed_size(batch, error)
            # Out here the exception is gone, and with it the references to the failed pass's activations.
            made_no_pass = not (has_samples or strategy.forward_is_collective or cache)
            if overlaps and (failed_size or made_no_pass):
                strategy.all_reduce_gradients()
            if self._auto and not reported:
                failed_size = strategy.max_over_ranks(failed_size)
            if not failed_size:
                break
            self._halve(failed_size)
        if not overlaps:
            strategy.all_reduce_gradients()
        if count is not None:
            self._rescale(global_size, count)

    def _reset(self, restart: Callable[[], None]) -> None:
        restart()
        self.measured = []
        for parameter in self._parameters:
            parameter.grad = None

    def _failed_size(self, batch: DeviceBatch, error: Exception) -> int:
        """Return the size of the microbatch that did not fit, or raise if no smaller one will be tried."""
        state = self._state
        size = min(batch.size, state.microbatch_size or batch.size)
        if self._auto and size > 1:
            return size
        smaller = (size + 1) // 2 if self._strategy.forward_is_collective else "auto"
        advice = "even with one sample per pass" if size == 1 else f"so try microbatch_size={smaller}"
        raise RunError(f"Out of memory at step {state.clock.step + 1}, {advice}. {error}") from error

    def _halve(self, failed_size: int) -> None:
        """Halve the microbatch size, and undo the failed attempt."""
        state = self._state
        state.microbatch_size = (failed_size + 1) // 2
        log.info(f"Out of memory: repeating step {state.clock.step + 1} with microbatch_size={state.microbatch_size}.")
        self._rollback.revert()
        release_memory(state.device)

    def _accumulate(
        self,
        batch: DeviceBatch,
        has_samples: bool,
        global_size: int,
        loss: Callable[[Batch], Loss],
        name: str,
        overlaps: bool,
    ) -> Number | None:
        """Run the forward and backward pass of each microbatch, and log its loss as `name`.

        With `overlaps`, the gradients are all-reduced during the last backward pass.

        Returns:
            This rank's count of samples or tokens, or None if the gradient is already divided by the step's count.
        """
        strategy = self._strategy
        precision = self._precision
        averages = self._task.averages
        phase = self._state.phase
        loaded = batch.parts(self._state.microbatch_size)
        parts = loaded if has_samples else []
        passes = strategy.max_over_ranks(len(parts)) if strategy.forward_is_collective else len(parts)
        is_only_pass = passes == 1 and strategy.size == 1
        count: Number = 0
        first = batch.start
        for index in range(passes):
            is_padding = index >= len(parts)
            log_mark = averages.mark()
            part = Microbatch(loaded[-1].batch, 0) if is_padding else parts[index]
            for hook in self._before_pass:
                hook(self._state, first)
            first += part.size
            with self._guard(part), strategy.training_pass(all_reduce=overlaps and index == passes - 1) as run:
                if phase:
                    phase("forward")
                with precision.autocast(), self._compiler.for_pass(part.size):
                    result = checked_loss(run(partial(loss, part.batch)))
                if phase:
                    phase("backward")
                # The step's count is not known yet, so the number of samples stands in for it and keeps fp16 in range.
                divisor = safe_divisor(result.count) if is_only_pass else global_size / strategy.size
                precision.backward(result.sum * 0 if is_padding else result.sum, divisor)
            if is_padding:
                averages.discard(since=log_mark)
                del self.measured[len(parts) :]
            else:
                averages.add(name, result.sum, result.count)
                count = count + result.count
        return None if is_only_pass else count

    def _rescale(self, global_size: int, count: Number) -> None:
        """Turn gradients that were divided by the number of samples into ones divided by the step's count."""
        strategy = self._strategy
        if strategy.size > 1:
            count = strategy.sum(_count_tensor(strategy.device, count))
        elif not isinstance(count, torch.Tensor) and count == global_size:
            return
        gradients = [local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, global_size / safe_divisor(count))  # type: ignore[arg-type]


def _count_tensor(device: torch.device, count: Number) -> torch.Tensor:
    if isinstance(count, torch.Tensor):
        return count.detach().to(device, torch.float32, copy=True)
    return torch.full((), count, dtype=torch.float32, device=device)
