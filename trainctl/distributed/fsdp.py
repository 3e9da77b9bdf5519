"""FSDP2: each rank holds a slice of every parameter, and a block is gathered only while it computes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.modules.batchnorm import _NormBase

from trainctl.core.settings import Settings
from trainctl.core.task import Loss, Task
from trainctl.distributed.blocks import find_blocks
from trainctl.distributed.collectives import CollectiveStrategy
from trainctl.distributed.deferred import materialize
from trainctl.distributed.shard_files import read_shards
from trainctl.distributed.topology import RankInfo
from trainctl.storage import tensors
from trainctl.storage.checkpoint import is_shard_file
from trainctl.utils.errors import InputError

T = TypeVar("T")


class FSDP(CollectiveStrategy):
    """The strategy that applies `fully_shard` to each of the model's blocks, and then to the whole task.

    As `hsdp` it shards within each node, and keeps a replica on every node.
    """

    sharded = True

    def __init__(self, rank_info: RankInfo, settings: Settings) -> None:
        super().__init__(rank_info, settings)
        self.name = settings.strategy
        self.defers_init = settings.distributed.deferred_init
        shards = self.local_size if self.name == "hsdp" else self.size
        if self.name == "hsdp" and (self.size % shards or len(set(self.gather(shards))) > 1):
            raise InputError("strategy=hsdp needs equally many ranks on each node.")
        if shards == self.size:
            self._mesh = init_device_mesh(self.device.type, (shards,), mesh_dim_names=("shard",))
        else:
            shape = (self.size // shards, shards)
            self._mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replica", "shard"))

    def place(self, task: Task, dtype: torch.dtype | None) -> None:
        materialize(task.buffers())
        super().place(task, dtype)
        _refuse_unshardable(task, self.name)
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32 if dtype else None)
        if dtype:  # BatchNorm's scale has to have the type of its running statistics
            for layer in task.modules():
                if isinstance(layer, _NormBase) and layer.affine:
                    self._shard(layer)
        for block in find_blocks(task.model, self._options.wrap):
            if not (dtype and isinstance(block, _NormBase)):
                self._shard(block, mp_policy=policy)
        # Between passes every parameter must be its shard again, for the optimizer and for checkpoints.
        self._shard(self._runner, mp_policy=policy, reshard_after_forward=True)

    def _shard(self, module: nn.Module, **options: Any) -> None:
        """Make the module's weights, if they are deferred, and keep only this rank's part of them."""
        materialize(module.parameters())
        fully_shard(module, mesh=self._mesh, **options)

    def sum_over_shards(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone()
        dist.all_reduce(total, group=self._mesh.get_group("shard"))
        return total

    def read_tensors(self, paths: list[Path]) -> tensors.Tensors:
        shard_files = [path for path in paths if is_shard_file(path.name)]
        return tensors.read(path for path in paths if path not in shard_files) | read_shards(shard_files, self._mesh)

    def forward(self, compute: Callable[[], T]) -> T:
        with torch.no_grad():
            return self._runner(compute)

    @contextmanager
    def training_pass(self, all_reduce: bool) -> Iterator[Callable[[Callable[[], Loss]], Loss]]:
        """Reduce every microbatch's gradients at once. Holding them back would keep whole gradients in memory."""
        yield self._runner


def _refuse_unshardable(task: Task, strategy: str) -> None:
    if len(task.parameter_sets()) > 1:
        raise InputError(f"strategy={strategy} cannot train a task with several optimizers. Use strategy=ddp.")
    for parameter, name in task.parameter_names().items():
        if nn.parameter.is_lazy(parameter) or not parameter.ndim:
            why = "is lazy" if nn.parameter.is_lazy(parameter) else "is a scalar; give it the shape (1,)"
            raise InputError(f"strategy={strategy} cannot shard {name}, which {why}.")
