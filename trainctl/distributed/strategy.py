"""The interface through which the engine uses its ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch

from trainctl.core.task import Loss, Task
from trainctl.storage import tensors

T = TypeVar("T")


class Strategy:
    """How a step is spread over processes. This class is the case of one, and `DDP` and `FSDP` override it.

    Every rank must call the methods that communicate, in the same order.
    """

    name = "single"
    rank = 0
    size = 1
    local_size = 1  # ranks on this node
    sharded = False  # parameters are spread over the ranks
    defers_init = False  # the model is built without its weights, which `place` then makes block by block
    forward_is_collective = False  # a forward pass communicates, so all must make equally many
    shares_batchnorm = False  # BatchNorm statistics are taken over all ranks
    completes_interrupted_all_reduce = False  # `all_reduce_gradients` can finish for a backward pass that raised

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def gather(self, value: T) -> list[T]:
        """All-gather a picklable `value`: return every rank's, in rank order."""
        return [value]

    def all_gather_scalars(self, *numbers: float) -> list[tuple[float, ...]]:
        """Return every rank's `numbers`, in rank order. It is cheap enough for every step, and uses no device."""
        return [numbers]

    def max_over_ranks(self, number: int) -> int:
        """Return the largest `number` of any rank."""
        return int(max(self.all_gather_scalars(number))[0])

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-reduce a tensor on the device: return its sum over ranks, without waiting for it."""
        return tensor

    def sum_over_shards(self, tensor: torch.Tensor) -> torch.Tensor:
        """Like `sum`, but over the ranks that together hold one copy of the parameters."""
        return tensor

    def read_tensors(self, paths: list[Path]) -> tensors.Tensors:
        """Load the tensors in a checkpoint's files. A sharded strategy reads only its own part of each shard file."""
        return tensors.read(paths)

    def run_on_rank_zero(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 only. Every rank gets its result, or its `TrainctlError`."""
        return work()

    def once_per_node(self, work: Callable[[], object]) -> None:
        """Call `work` on each node's first rank, while the others wait."""
        work()

    def place(self, task: Task, dtype: torch.dtype | None) -> None:
        """Put the task on the device, before any optimizer sees its parameters."""
        task.to(self.device)

    def inspect(self, outputs: Any, partial_gradients: bool) -> None:
        """Learn from a trial forward pass whether steps will leave parameters without a gradient."""

    def forward(self, compute: Callable[[], T]) -> T:
        """Return `compute()`, a forward pass that needs no gradients."""
        return compute()

    def prepare(self, optimizer: str) -> None:
        """Get ready for the passes of one of the task's optimizers. This may leave gradients behind."""

    def training_pass(self, all_reduce: bool) -> AbstractContextManager[Callable[[Callable[[], Loss]], Loss]]:
        """Return the context for a forward pass, made through the function that it yields, and its backward pass.

        With `all_reduce`, the gradients accumulated so far are averaged over the ranks during that backward pass.
        """
        return nullcontext(self.forward)

    def all_reduce_gradients(self) -> None:
        """Join the all-reduce of gradients without a pass of one's own, or after one that failed."""

    def share_buffers(self) -> None:
        """Broadcast rank 0's model buffers, such as BatchNorm statistics."""

    def use_comm_hook(self, hook: Callable[..., Any]) -> None:
        """Replace DDP's all-reduce of gradients with a communication hook. One process has none."""
