"""Dividing this machine among the trials that run at once."""

import os
import sys

import psutil

from trainctl.config.groups import Config
from trainctl.config.validate import check_settings
from trainctl.runtime import processes
from trainctl.sweeps.trial import Slot
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_LIBRARIES = ("trainctl", "torchvision", "torchmetrics", "timm")


def prepare_slots(configs: list[Config], count: int) -> list[Slot]:
    """`configs` are validated, which has imported what the trials need."""
    # Users' own modules are left out: one that touches CUDA or holds state must be imported anew by each trial.
    processes.preload(name for name in list(sys.modules) if name.count(".") < 3 and _is_shared(name))
    if count == 1:
        return [Slot()]

    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return divide(count, [config["devices"] for config in configs], _gpus_for(configs), cores)


def gpu_slots(configs: list[Config]) -> list[Slot]:
    """A slot for each trial of a launcher that runs them on this machine, so that not all take the first GPU."""
    gpus, devices = _gpus_for(configs), [config["devices"] for config in configs]
    if not gpus:
        return [Slot()] * len(configs)
    if any(isinstance(each, list) for each in devices):  # they count among the GPUs that the command sees
        return [Slot({_VISIBLE: ",".join(gpus)})] * len(configs)
    return [Slot({_VISIBLE: slot.env[_VISIBLE]}) for slot in divide(len(configs), devices, gpus, [])]


def _gpus_for(configs: list[Config]) -> list[str]:
    """The GPUs to share out, as CUDA_VISIBLE_DEVICES names them. `devices=auto` takes only those that are idle now."""
    import torch

    from trainctl.distributed.topology import free_gpus
    from trainctl.runtime.device import accelerator

    settings = [check_settings(dict(config)) for config in configs]
    if not any(accelerator(each) == "cuda" for each in settings):
        return []
    count = torch.cuda.device_count()
    names = os.environ[_VISIBLE].split(",") if os.environ.get(_VISIBLE) else [str(index) for index in range(count)]
    usable = free_gpus() if all(each.devices == "auto" for each in settings) else range(count)
    return [names[index] for index in usable]


def divide(count: int, devices: list[int | list[int] | str], gpus: list[str], cores: list[int]) -> list[Slot]:
    """`devices` is what each trial asks for. `cores` is empty where a process cannot be held to some."""
    if gpus and any(isinstance(each, list) for each in devices):
        raise InputError(
            "With sweep.parallel, 'devices' is how many GPUs each trial gets, not a list. "
            "Choose the GPUs to share out with CUDA_VISIBLE_DEVICES."
        )
    auto = max(1, len(gpus) // count)
    ranks = max(each if isinstance(each, int) else len(each) if isinstance(each, list) else auto for each in devices)
    if gpus and ranks > len(gpus):
        raise InputError(f"'devices' is {ranks}, but this machine has {len(gpus)} GPUs.")
    if gpus and ranks * count > len(gpus):
        log.warning(f"{count} trials at a time want {ranks * count} GPUs, and there are {len(gpus)}, so they share.")

    logical = len(cores) or psutil.cpu_count() or 1
    share, physical = max(1, logical // count), min(logical, psutil.cpu_count(logical=False) or logical)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, physical // count // ranks))
    slots = []
    for number in range(count):
        env = {"OMP_NUM_THREADS": threads}
        if gpus:
            env[_VISIBLE] = ",".join(gpus[(number * ranks + at) % len(gpus)] for at in range(ranks))
        # Holding trials to cores that they have to share would only leave some idle.
        own = cores[number * share : (number + 1) * share] if count * int(threads.split(",")[0]) <= len(cores) else []
        slots.append(Slot(env, tuple(own)))
    return slots


def _is_shared(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and not module.endswith("__main__")
