"""Dividing this machine among the trials that run at once."""

import os
import sys
from dataclasses import dataclass, field

import psutil

from trainctl.config.groups import Config
from trainctl.config.validate import check_settings
from trainctl.runtime import processes
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_PRELOADED_PACKAGES = ("trainctl", "torchvision", "torchmetrics", "timm")


@dataclass(frozen=True)
class TrialSlot:
    """The part of this machine that one running trial gets."""

    env: dict[str, str] = field(default_factory=dict)  # sets its GPUs and its number of threads
    cores: tuple[int, ...] = ()  # its CPU affinity; empty for any core


def prepare_slots(configs: list[Config], count: int) -> list[TrialSlot]:
    """Return `count` slots, and have the fork server preload the libraries that the trials need.

    The `configs` must have been validated, since that is what imports those libraries.
    """
    # Users' own modules are left out: one that touches CUDA or holds state must be imported anew by each trial.
    processes.preload(name for name in list(sys.modules) if name.count(".") < 3 and _can_preload(name))
    if count == 1:
        return [TrialSlot()]

    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return divide(count, [config["devices"] for config in configs], _usable_gpus(configs), cores)


def gpu_slots(configs: list[Config]) -> list[TrialSlot]:
    """Return a slot for each trial of a launcher that runs on this machine, so that not all take the first GPU."""
    gpus = _usable_gpus(configs)
    devices = [config["devices"] for config in configs]
    if not gpus:
        return [TrialSlot()] * len(configs)
    if any(isinstance(setting, list) for setting in devices):  # these are indices into the GPUs that the command sees
        return [TrialSlot({_VISIBLE: ",".join(gpus)})] * len(configs)
    return [TrialSlot({_VISIBLE: slot.env[_VISIBLE]}) for slot in divide(len(configs), devices, gpus, [])]


def divide(count: int, devices: list[int | list[int] | str], gpus: list[str], cores: list[int]) -> list[TrialSlot]:
    """Divide GPUs and cores among slots.

    Args:
        count: The number of slots.
        devices: Each trial's `devices` setting. Every slot is sized for the largest.
        gpus: The GPUs, as CUDA_VISIBLE_DEVICES names them.
        cores: The CPU cores, or an empty list where a process cannot be pinned to cores.
    """
    if gpus and any(isinstance(setting, list) for setting in devices):
        raise InputError(
            "With sweep.parallel, 'devices' is how many GPUs each trial gets, not a list. "
            "Choose the GPUs to share out with CUDA_VISIBLE_DEVICES."
        )
    ranks = max(_num_ranks(setting, auto=max(1, len(gpus) // count)) for setting in devices)
    if gpus and ranks > len(gpus):
        raise InputError(f"'devices' is {ranks}, but this machine has {len(gpus)} GPUs.")
    if gpus and ranks * count > len(gpus):
        log.warning(f"{count} trials at a time want {ranks * count} GPUs, and there are {len(gpus)}, so they share.")

    logical = len(cores) or psutil.cpu_count() or 1
    physical = min(logical, psutil.cpu_count(logical=False) or logical)
    cores_per_slot = max(1, logical // count)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, physical // count // ranks))
    # Pinning trials to cores that they have to share would only leave some idle.
    pin = count * int(threads.split(",")[0]) <= len(cores)
    slots = []
    for index in range(count):
        env = {"OMP_NUM_THREADS": threads}
        if gpus:
            env[_VISIBLE] = ",".join(gpus[(index * ranks + rank) % len(gpus)] for rank in range(ranks))
        pinned = cores[index * cores_per_slot : (index + 1) * cores_per_slot] if pin else []
        slots.append(TrialSlot(env, tuple(pinned)))
    return slots


def _usable_gpus(configs: list[Config]) -> list[str]:
    """Return the GPUs to divide, as CUDA_VISIBLE_DEVICES names them. `devices=auto` takes only those now idle."""
    import torch

    from trainctl.distributed.topology import free_gpus
    from trainctl.runtime.device import accelerator

    all_settings = [check_settings(dict(config)) for config in configs]
    if not any(accelerator(settings) == "cuda" for settings in all_settings):
        return []
    count = torch.cuda.device_count()
    names = os.environ[_VISIBLE].split(",") if os.environ.get(_VISIBLE) else [str(index) for index in range(count)]
    usable = free_gpus() if all(settings.devices == "auto" for settings in all_settings) else range(count)
    return [names[index] for index in usable]


def _num_ranks(devices: int | list[int] | str, auto: int) -> int:
    if isinstance(devices, list):
        return len(devices)
    return devices if isinstance(devices, int) else auto


def _can_preload(module: str) -> bool:
    return module.partition(".")[0] in _PRELOADED_PACKAGES and not module.endswith("__main__")
