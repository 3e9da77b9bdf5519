"""Joining the other ranks, with the strategy that the job asks for."""

import atexit
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import torch.distributed as dist

from trainctl.core.settings import Settings
from trainctl.distributed.network import gloo_interface
from trainctl.distributed.strategy import Strategy
from trainctl.distributed.topology import RankInfo, launcher_rank, node_ranks
from trainctl.runtime.allocator import returning_memory
from trainctl.runtime.cuda import claim
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


def refuse_impossible(settings: Settings, rank_info: RankInfo) -> None:
    """Raise `InputError` for settings that the strategy or the device cannot support."""
    options = settings.distributed
    fsdp = settings.shards_model
    strategy = f"strategy={settings.strategy}"
    if settings.microbatch_size == "auto" and (fsdp or (options.sync_batchnorm and rank_info.size > 1)):
        raise InputError(
            f"microbatch_size=auto cannot work with {strategy if fsdp else 'distributed.sync_batchnorm'}: a "
            "rank that ran out of memory would leave the others waiting inside a pass. Give a number, or null."
        )
    if fsdp and rank_info.device.type == "mps":
        raise InputError(f"{strategy} needs CUDA or the CPU, not MPS.")
    if fsdp and settings.channels_last is True:
        raise InputError(f"{strategy} cannot shard channels-last weights. Set channels_last=auto.")
    if fsdp and options.comm_hook:
        raise InputError(f"'distributed.comm_hook' is for strategy=ddp, not {settings.strategy}.")


@contextmanager
def joined(settings: Settings, rank_info: RankInfo) -> Iterator[Strategy]:
    """Claim the device, join the process group if the job needs one, and yield the strategy.

    After an exception the group is left open: closing it could hang, and would fail the other ranks too early.
    """
    refuse_impossible(settings, rank_info)
    claim(rank_info.device)
    if rank_info.size == 1 and not settings.shards_model:
        yield Strategy(rank_info.device)
        return
    interface = None if "GLOO_SOCKET_IFNAME" in os.environ else gloo_interface(rank_info)
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    owns_group = not dist.is_initialized()
    if owns_group:
        if rank_info.rank == 0 and not (rank_info.rendezvous or "file:").startswith("file:"):
            log.info(f"Waiting for {rank_info.size} ranks at {rank_info.rendezvous}")
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if rank_info.device.type == "cuda" else "gloo",
            init_method=rank_info.rendezvous if rank_info.size > 1 else None,
            store=dist.HashStore() if rank_info.size == 1 else None,
            rank=rank_info.rank,
            world_size=rank_info.size,
            timeout=timedelta(seconds=settings.distributed.timeout.value),
        )
    level = log.level
    log.setLevel(logging.CRITICAL if rank_info.rank else level)
    try:
        if settings.shards_model:
            from trainctl.distributed.fsdp import FSDP as Chosen
        else:
            from trainctl.distributed.ddp import DDP as Chosen  # type: ignore[assignment]
        strategy = Chosen(rank_info, settings)
        with returning_memory() if strategy.sharded else nullcontext():
            yield strategy
    finally:
        log.setLevel(level)
    strategy.all_gather_scalars()  # a barrier
    # A group that a launcher's process may need again, for another fit from Python, stays open too.
    if owns_group and rank_info.size == 1:
        dist.destroy_process_group()
    if owns_group:
        atexit.unregister(_destroy_group_at_exit)
        atexit.register(_destroy_group_at_exit)


def _destroy_group_at_exit() -> None:
    """Destroy the process group, and give gloo's threads time to end.

    They can outlive their group, and take the GIL to release the last collective's tensors. One that asks for it once
    Python has begun to shut down aborts the process.
    """
    if dist.is_initialized():
        dist.destroy_process_group()
    time.sleep(0.1)


@contextmanager
def join_ranks(settings: Settings) -> Iterator[Strategy]:
    """Yield the strategy for one device, or for a rank that a launcher started.

    This is for a job that is already built, and so cannot be sent to new processes.
    """
    rank_info = launcher_rank(settings) or node_ranks(settings)[0]
    if (rank_info.size > 1 and launcher_rank(settings) is None) or settings.max_restarts:
        raise InputError(
            "From Python, several devices and restarts need a launcher: torchrun --nproc-per-node=N SCRIPT"
        )
    with joined(settings, rank_info) as strategy:
        yield strategy
