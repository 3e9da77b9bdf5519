"""FSDP2: each rank holds a slice of every parameter, and a block is gathered only while it computes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.modules.batchnorm import _NormBase

from trainctl.core.task import Loss, Task
from trainctl.distributed.blocks import find_blocks
from trainctl.distributed.collectives import CollectiveStrategy
from trainctl.utils.errors import InputError

T = TypeVar("T")


class FSDP(CollectiveStrategy):
    """The strategy that applies `fully_shard` to each of the model's blocks, and then to the whole task."""

    name = "fsdp"
    sharded = True

    def place(self, task: Task, dtype: torch.dtype | None) -> None:
        super().place(task, dtype)
        _refuse_unshardable(task)
        mesh = init_device_mesh(self.device.type, (self.size,))
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32 if dtype else None)
        if dtype:  # BatchNorm's scale has to have the type of its running statistics
            for layer in task.modules():
                if isinstance(layer, _NormBase) and layer.affine:
                    fully_shard(layer, mesh=mesh)
        for block in find_blocks(task.model, self._options.wrap):
            if not (dtype and isinstance(block, _NormBase)):
                fully_shard(block, mesh=mesh, mp_policy=policy)
        # Between passes every parameter must be its shard again, for the optimizer and for checkpoints.
        fully_shard(self._runner, mesh=mesh, mp_policy=policy, reshard_after_forward=True)

    def forward(self, compute: Callable[[], T]) -> T:
        with torch.no_grad():
            return self._runner(compute)

    @contextmanager
    def training_pass(self, all_reduce: bool) -> Iterator[Callable[[Callable[[], Loss]], Loss]]:
        """Reduce every microbatch's gradients at once. Holding them back would keep whole gradients in memory."""
        yield self._runner


def _refuse_unshardable(task: Task) -> None:
    if len(task.parameter_sets()) > 1:
        raise InputError("strategy=fsdp cannot train a task with several optimizers. Use strategy=ddp.")
    for parameter, name in task.parameter_names().items():
        if nn.parameter.is_lazy(parameter) or not parameter.ndim:
            why = "is lazy" if nn.parameter.is_lazy(parameter) else "is a scalar; give it the shape (1,)"
            raise InputError(f"strategy=fsdp cannot shard {name}, which {why}.")
