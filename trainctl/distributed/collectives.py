"""What DDP and FSDP have in common: talking to the other ranks."""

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


class Call(nn.Module):
    """What gets wrapped. A task's code then uses the plain model, by any of its methods, and keys get no prefix."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class CollectiveStrategy(Strategy):
    """Tensors on a GPU travel by NCCL. All else travels by gloo, so that agreeing never waits for a device."""

    def __init__(self, place: RankInfo, settings: Settings) -> None:
        super().__init__(place.device)
        self.rank, self.size, self.local_size = place.rank, place.size, place.local_size
        self._local_rank, self._options = place.local_rank, settings.distributed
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
        dist.all_reduce(tensor := tensor.clone())
        return tensor

    def run_on_rank_zero(self, work: Callable[[], T]) -> T:
        return self._delegate(work, self.rank == 0)

    def once_per_node(self, work: Callable[[], object]) -> None:
        self._delegate(lambda: work() and None, self._local_rank == 0)

    def place(self, task: Task, dtype: torch.dtype | None) -> None:
        if self.shares_batchnorm and not synchronise(task.model, self.device):
            raise InputError("'distributed.sync_batchnorm' is true, but the model has no BatchNorm layer.")
        self._call = Call(task)

    @torch.no_grad()
    def share_buffers(self) -> None:
        by_type = defaultdict(list)
        for buffer in self._call.task.model.buffers():
            by_type[buffer.dtype].append(buffer)
        for buffers in by_type.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            dist.broadcast(flat.view(torch.uint8), 0)
            if self.rank:
                parts = flat.split([buffer.numel() for buffer in buffers])
                torch._foreach_copy_(buffers, [part.view(to.shape) for part, to in zip(parts, buffers, strict=True)])

    def _delegate(self, work: Callable[[], Any], here: bool) -> Any:
        """Any other exception ends this rank, and with it the rest, and keeps its traceback."""
        try:
            outcome = work() if here else None
        except TrainctlError as error:
            outcome = error
        outcomes = self.gather(outcome)
        for each in outcomes:
            if isinstance(each, TrainctlError):
                raise each
        return outcomes[0]
