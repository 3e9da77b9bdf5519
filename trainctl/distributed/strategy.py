"""How a step is spread over processes. This class is the case of one; `ddp` and `fsdp` have the others."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from trainctl.core.task import Loss, Task

T = TypeVar("T")


class Strategy:
    name = "single"
    rank = 0
    size = 1
    local_size = 1  # ranks on this node
    sharded = False  # parameters are spread over the ranks
    forward_is_collective = False  # a forward pass talks to the other ranks, so all must make equally many
    shares_batchnorm = False  # BatchNorm statistics are taken over all ranks
    finishes_broken_exchange = False  # `exchange_gradients` completes the exchange of a pass that raised

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def gather(self, value: T) -> list[T]:
        return [value]

    def all_gather_scalars(self, *numbers: float) -> list[tuple[float, ...]]:
        """Like `gather` for a few numbers, and cheap enough for every step. The device takes no part."""
        return [numbers]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def run_on_rank_zero(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or its error."""
        return work()

    def once_per_node(self, work: Callable[[], object]) -> None:
        work()

    def place(self, task: Task, dtype: torch.dtype | None) -> None:
        """Put the task on the device, before any optimizer sees its parameters."""
        task.to(self.device)

    def inspect(self, outputs: Any, partial_gradients: bool) -> None:
        """Learn from a trial forward pass whether steps will leave parameters without a gradient."""

    def forward(self, compute: Callable[[], T]) -> T:
        """A pass without gradients."""
        return compute()

    def prepare(self, optimizer: str) -> None:
        """Every rank calls this before the passes for one of the task's optimizers. It may leave gradients behind."""

    def training_pass(self, exchange: bool) -> AbstractContextManager[Callable[[Callable[[], Loss]], Loss]]:
        """Holds a forward pass, made through the function that it gives, and its backward pass.

        With `exchange` the gradients so far are then averaged over the ranks.
        """
        return nullcontext(self.forward)

    def exchange_gradients(self) -> None:
        """Join the exchange without a pass of one's own, or after one that failed."""

    def share_buffers(self) -> None:
        """Give every rank the model buffers of rank 0, such as BatchNorm statistics."""

    def use_comm_hook(self, hook: Callable[..., Any]) -> None:
        """Replace DDP's exchange of gradients. One process has none."""
