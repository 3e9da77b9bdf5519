"""What DDP and FSDP have in common: collective operations between ranks."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from trainctl.core.settings import Settings
from trainctl.core.task import Task
from trainctl.distributed.strategy import Strategy
from trainctl.distributed.sync_batchnorm import synchronise
from trainctl.distributed.topology import RankInfo
from trainctl.utils.errors import InputError, TrainctlError

T = TypeVar("T")


class TaskRunner(nn.Module):
    """The module that DDP or FSDP wraps. It holds the task, and its `forward` calls any function.

    A task's code can then use the plain model, by any of its methods, and state dict keys get no prefix.
    """

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class CollectiveStrategy(Strategy):
    """A strategy with a process group.

    Tensors on a GPU travel by NCCL. All else travels by gloo, so that sharing a decision never waits for a device.
    """

    def __init__(self, rank_info: RankInfo, settings: Settings) -> None:
        super().__init__(rank_info.device)
        self.rank = rank_info.rank
        self.size = rank_info.size
        self.local_size = rank_info.local_size
        self._local_rank = rank_info.local_rank
        self._options = settings.distributed
        self.forward_is_collective = self.sharded or self._options.sync_batchnorm
        self.shares_batchnorm = self._options.sync_batchnorm

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_gather_scalars(self, *numbers: float) -> list[tuple[float, ...]]:
        table = torch.zeros(self.size, len(numbers) + 1, dtype=torch.float64)
        table[self.rank, 1:] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table)
        return [tuple(row[1:]) for row in table.tolist()]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone()
        dist.all_reduce(total)
        return total

    def run_on_rank_zero(self, work: Callable[[], T]) -> T:
        return self._run_where(work, self.rank == 0)

    def once_per_node(self, work: Callable[[], object]) -> None:
        def without_result() -> None:  # a result would have to be pickled
            work()

        self._run_where(without_result, self._local_rank == 0)

    def place(self, task: Task, dtype: torch.dtype | None) -> None:
        if self.shares_batchnorm and not synchronise(task.model, self.device):
            raise InputError("'distributed.sync_batchnorm' is true, but the model has no BatchNorm layer.")
        self._runner = TaskRunner(task)

    @torch.no_grad()
    def share_buffers(self) -> None:
        by_type = defaultdict(list)
        for buffer in self._runner.task.model.buffers():
            by_type[buffer.dtype].append(buffer)
        for buffers in by_type.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            dist.broadcast(flat.view(torch.uint8), 0)
            if self.rank:
                parts = flat.split([buffer.numel() for buffer in buffers])
                received = [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)]
                torch._foreach_copy_(buffers, received)

    def _run_where(self, work: Callable[[], Any], runs_here: bool) -> Any:
        """Call `work` on the ranks where `runs_here` is true, and return rank 0's result on all.

        A `TrainctlError` is raised on every rank. Any other exception ends its own rank, and with it the rest, and
        keeps its traceback.
        """
        try:
            outcome = work() if runs_here else None
        except TrainctlError as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, TrainctlError):
                raise outcome
        return outcomes[0]
