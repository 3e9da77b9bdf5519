"""The gradient of a whole step, however its samples are spread over microbatches and ranks."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

from trainctl.core.averages import Number, cheap
from trainctl.core.batch import Batch, length, rows
from trainctl.core.errors import InputError, RunError
from trainctl.core.messages import log
from trainctl.core.task import Loss
from trainctl.engine.microbatch import Undo, batchnorms, lone_sample, split
from trainctl.engine.rig import Rig
from trainctl.runtime.device import is_out_of_memory, release_memory
from trainctl.runtime.shards import local


class Gradients:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._parameters = list(rig.state.task.parameters())
        self._batchnorms = [] if rig.parallel.shares_batchnorm else batchnorms(rig.state.task)
        self._auto = rig.state.settings.microbatch_size == "auto"
        self._undo = Undo(rig.state.task)

    def compute(
        self,
        batch: Batch,
        real: bool,
        total: int,
        loss: Callable[[Batch], Loss],
        optimizer: str,
        restart: Callable[[], None],
    ) -> None:
        """Replace the gradients. `total` samples make the step; unless `real`, this rank holds none of them.

        `restart` is called before each attempt, of which running out of memory can make several.
        """
        state, parallel = self._rig.state, self._rig.parallel
        parallel.prepare(optimizer)
        if self._auto:
            self._undo.mark()
        while True:
            restart()
            for parameter in self._parameters:
                parameter.grad = None
            try:
                count, failed = self._passes(batch, real, total, loss, optimizer), 0
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                count, failed = None, min(length(batch), state.microbatch_size or total)
                if not self._auto or failed == 1:
                    smaller = (failed + 1) // 2 if parallel.lockstep else "auto"
                    advice = "even with one sample per pass" if failed == 1 else f"so try microbatch_size={smaller}"
                    raise RunError(f"Out of memory at step {state.clock.step + 1}, {advice}. {error}") from error
            # Out here the exception is gone, and with it the references to the failed pass's activations.
            if not self._auto or not (failed := int(max(parallel.exchange(failed))[0])):
                break
            state.microbatch_size = (failed + 1) // 2
            log.info(
                f"Out of memory: repeating step {state.clock.step + 1} with microbatch_size={state.microbatch_size}."
            )
            self._undo.revert()
            release_memory(state.device)
        if self._auto or not (real or parallel.lockstep):
            parallel.exchange_gradients()
        if count is not None:
            self._rescale(total, count)

    def _passes(
        self, batch: Batch, real: bool, total: int, loss: Callable[[Batch], Loss], optimizer: str
    ) -> Number | None:
        """Returns this rank's count, or None if the gradient has been divided by the right one already."""
        rig, parallel, averages = self._rig, self._rig.parallel, self._rig.state.task.averages
        parts = split(batch, rig.state.microbatch_size) if real else []
        passes = int(max(parallel.exchange(len(parts)))[0]) if parallel.lockstep else len(parts)
        alone, phase = passes == parallel.size == 1, rig.state.phase
        count: Number = 0
        for index in range(passes):
            padding, logged = index >= len(parts), len(averages.pending)
            part = rows(batch, 0, 0 if parallel.shares_batchnorm else 1) if padding else parts[index]
            lone = lone_sample(self._batchnorms) if self._batchnorms and length(part) == 1 else nullcontext()
            # A rank that may yet run out of memory must not begin an exchange that the others would wait in.
            with lone, parallel.training_pass(exchange=index == passes - 1 and not self._auto) as run:
                if phase:
                    phase("forward")
                with rig.precision.autocast():
                    result = _checked(run(partial(loss, part)))
                if phase:
                    phase("backward")
                # The step's count is not known yet, so the number of samples stands in for it and keeps fp16 in range.
                divisor = _nonzero(result.count) if alone else total / parallel.size
                rig.precision.backward(result.sum * 0 if padding else result.sum, divisor)
            if padding:
                del averages.pending[logged:]
            else:
                averages.add(f"loss_{optimizer}" if optimizer else "loss", result.sum, result.count)
                count = count + result.count
        return None if alone else count

    def _rescale(self, total: int, count: Number) -> None:
        parallel = self._rig.parallel
        if parallel.size > 1:
            count = parallel.sum(_on(parallel.device, count))
        elif not isinstance(count, torch.Tensor) and count == total:
            return
        gradients = [local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, total / _nonzero(count))  # type: ignore[arg-type]


def _checked(result: Loss) -> Loss:
    if not isinstance(result, tuple) or len(result) != 2 or result[0].ndim:
        raise InputError(
            "A task's or algorithm's loss must return trainctl.Loss(sum, count): a scalar tensor and how many it sums."
        )
    return Loss(result[0], cheap(result[1]))


def _nonzero(count: Number) -> Number:
    """A batch with nothing to learn from gives a zero gradient, not 0/0."""
    return count + (count == 0)


def _on(device: torch.device, count: Number) -> torch.Tensor:
    if isinstance(count, torch.Tensor):
        return count.detach().to(device, torch.float32, copy=True)
    return torch.full((), count, dtype=torch.float32, device=device)
