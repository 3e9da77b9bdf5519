"""Which training passes of a job run compiled, and with what kind of graph.

The choice follows from the job and the step, never from earlier steps, so a resumed run makes the same one.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from trainctl.core.batch import Batch
from trainctl.core.task import Loss, Task
from trainctl.engine.setup import PreparedJob
from trainctl.runtime.compilation import Compiled, CompiledNetworks

_EAGER = nullcontext()


class Compiler:
    """Compiles the forward pass and the loss as one graph where the task allows that, and otherwise the model."""

    def __init__(self, prepared: PreparedJob, plain_loss: bool) -> None:
        """`plain_loss` says that each pass is the task's `forward` and then its `loss`, with nothing between."""
        self._state = state = prepared.state
        self._enabled = bool(state.settings.compile)
        self._is_short_step = False
        self._forward_and_loss: Compiled | None = None
        self.whole_pass: Compiled | None = None
        """The compiled `_forward_and_loss`. Set only inside `for_pass`."""
        if not self._enabled:
            return
        torch.compiler.reset()  # the graphs of an earlier job in this process would count against the limits
        mode = None if state.settings.compile is True else str(state.settings.compile)
        varies_shapes = any(algorithm.varies_shapes for algorithm in prepared.job.algorithms.values())
        dynamic = varies_shapes or not prepared.samples_have_one_shape()
        if plain_loss and state.task.compiles_with_loss and not prepared.strategy.sharded:
            self._forward_and_loss = Compiled(_forward_and_loss, mode, dynamic)
        else:
            self._networks = CompiledNetworks(state.task.networks(), mode, dynamic)
        self._dynamic = dynamic

    def begin_step(self, samples: int) -> None:
        """Note whether this step, of `samples` samples, is the short one at the end of an epoch."""
        if self._enabled:
            clock = self._state.clock
            self._is_short_step = not self._dynamic and samples < clock.batch_size and clock.step_in_epoch > 0

    def for_pass(self, size: int) -> AbstractContextManager[None]:
        """Return the context for a pass on `size` samples.

        What is left at an epoch's end runs eagerly, since it is not worth a graph of its own.
        """
        if not self._enabled or (self._is_short_step and size != self._state.microbatch_size):
            return _EAGER
        return self._whole_in_use() if self._forward_and_loss else self._networks.in_use()

    @contextmanager
    def _whole_in_use(self) -> Iterator[None]:
        self.whole_pass = self._forward_and_loss
        try:
            yield
        finally:
            self.whole_pass = None


def _forward_and_loss(task: Task, batch: Batch, with_outputs: bool) -> tuple[Any, Loss]:
    """Return the task's outputs on `batch`, or None unless `with_outputs`, and their loss.

    Outputs that nothing reads stay inside the graph, where they need not be written to memory.
    """
    outputs = task(batch)
    return outputs if with_outputs else None, task.loss(outputs, batch)
