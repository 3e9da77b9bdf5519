"""Choosing the device and setting up its libraries."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from trainctl.core.errors import InputError
from trainctl.core.settings import Settings
from trainctl.runtime.allocator import keeping_memory


def accelerator(settings: Settings) -> str:
    """`cpu`, `cuda` or `mps`."""
    if settings.accelerator == "cpu":
        return "cpu"
    present = {"cuda": torch.cuda.device_count() > 0, "mps": torch.backends.mps.is_available()}
    if settings.accelerator == "auto":
        return next((name for name, found in present.items() if found), "cpu")
    if not present[settings.accelerator]:
        raise InputError(f"'accelerator' is {settings.accelerator}, but torch finds no such device. Use auto or cpu.")
    return settings.accelerator


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})" if device.type == "cpu" else device.type


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def tuned(settings: Settings, device: torch.device) -> Iterator[None]:
    """Set torch's process-wide switches for a job, and put them back for a caller in Python."""
    cudnn = torch.backends.cudnn
    made_deterministic = settings.deterministic and not torch.are_deterministic_algorithms_enabled()
    if made_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    switches: list[tuple[object, str, bool]] = []
    if device.type == "cuda":
        torch.cuda.set_device(device)
        switches = [
            (cudnn, "benchmark", settings.cudnn_benchmark and not settings.deterministic),
            (cudnn, "allow_tf32", settings.tf32),
            (torch.backends.cuda.matmul, "allow_tf32", settings.tf32),
        ]
    previous = [(owner, name, getattr(owner, name)) for owner, name, _ in switches]
    try:
        for owner, name, value in switches:
            setattr(owner, name, value)
        allocator = keeping_memory() if device.type == "cpu" else nullcontext()
        with allocator, torch.autograd.set_detect_anomaly(settings.debug.detect_anomaly):
            yield
    finally:
        for owner, name, value in previous:
            setattr(owner, name, value)
        if made_deterministic:
            torch.use_deterministic_algorithms(False)


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def fits_on(device: torch.device, size: int) -> bool:
    """Whether data of `size` bytes can live on the device and leave the model plenty."""
    return device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] // 8


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it; the CPU and MPS allocators, cuDNN and cuBLAS have only words."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in words)
    )


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
