"""Joining the other ranks, with the strategy that the job asks for."""

import atexit
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from trainctl.core.settings import Settings
from trainctl.distributed.network import gloo_interface
from trainctl.distributed.strategy import Strategy
from trainctl.distributed.topology import RankInfo, outside_place, own_places
from trainctl.runtime.cuda import claim
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


def refuse_impossible(settings: Settings, place: RankInfo) -> None:
    options, fsdp = settings.distributed, settings.strategy == "fsdp"
    if settings.microbatch_size == "auto" and (fsdp or (options.sync_batchnorm and place.size > 1)):
        raise InputError(
            f"microbatch_size=auto cannot work with {'strategy=fsdp' if fsdp else 'distributed.sync_batchnorm'}: a "
            "rank that ran out of memory would leave the others waiting inside a pass. Give a number, or null."
        )
    if fsdp and place.device.type == "mps":
        raise InputError("strategy=fsdp needs CUDA or the CPU, not MPS.")
    if fsdp and settings.channels_last is True:
        raise InputError("strategy=fsdp cannot shard channels-last weights. Set channels_last=auto.")
    if fsdp and options.comm_hook:
        raise InputError("'distributed.comm_hook' is for strategy=ddp, not fsdp.")


@contextmanager
def joined(settings: Settings, place: RankInfo) -> Iterator[Strategy]:
    """After an exception the group is left open: closing it could hang, and would fail the others too early."""
    refuse_impossible(settings, place)
    claim(place.device)
    if place.size == 1 and settings.strategy != "fsdp":
        yield Strategy(place.device)
        return
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := gloo_interface(place)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    if ours := not dist.is_initialized():
        if place.rank == 0 and not (place.rendezvous or "file:").startswith("file:"):
            log.info(f"Waiting for {place.size} ranks at {place.rendezvous}")
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if place.device.type == "cuda" else "gloo",
            init_method=place.rendezvous if place.size > 1 else None,
            store=dist.HashStore() if place.size == 1 else None,
            rank=place.rank,
            world_size=place.size,
            timeout=timedelta(seconds=settings.distributed.timeout.value),
        )
    level = log.level
    log.setLevel(logging.CRITICAL if place.rank else level)
    try:
        if settings.strategy == "fsdp":
            from trainctl.distributed.fsdp import FSDP as Chosen
        else:
            from trainctl.distributed.ddp import DDP as Chosen  # type: ignore[assignment]
        yield (strategy := Chosen(place, settings))
    finally:
        log.setLevel(level)
    strategy.all_gather_scalars()
    # A group that a launcher's process may need again, for another fit from Python, stays open too.
    if ours and place.size == 1:
        dist.destroy_process_group()
    if ours:
        atexit.unregister(_leave)
        atexit.register(_leave)


def _leave() -> None:
    """Gloo's threads can outlive their group, and take the GIL to let go of the last collective's tensors.

    One that asks for it once Python has begun to shut down aborts the process, so they are given their turn first.
    """
    if dist.is_initialized():
        dist.destroy_process_group()
    time.sleep(0.1)


@contextmanager
def join_ranks(settings: Settings) -> Iterator[Strategy]:
    """For a job that is already built, and cannot be sent to new processes: one device, or a launcher's rank."""
    place = outside_place(settings) or own_places(settings)[0]
    if (place.size > 1 and outside_place(settings) is None) or settings.max_restarts:
        raise InputError(
            "From Python, several devices and restarts need a launcher: torchrun --nproc-per-node=N SCRIPT"
        )
    with joined(settings, place) as strategy:
        yield strategy
