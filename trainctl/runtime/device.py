"""Choosing the device and setting up its libraries."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from trainctl.core.settings import Settings
from trainctl.runtime.allocator import keeping_memory
from trainctl.runtime.cuda import library_switches, require_driver
from trainctl.utils.errors import InputError
from trainctl.utils.text import plural

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "_alloc_failed",
    "_allocation_failed",
    "unable to find an engine",  # what a convolution says once each of its plans has lacked a workspace
)


def accelerator(settings: Settings) -> str:
    """Return `cpu`, `cuda` or `mps`. A GPU that is present but cannot be used is an error, even with `auto`."""
    if settings.accelerator == "cpu":
        return "cpu"
    present = {"cuda": torch.cuda.device_count() > 0, "mps": torch.backends.mps.is_available()}
    kind: str = settings.accelerator
    if kind == "auto":
        kind = next((name for name, is_present in present.items() if is_present), "cpu")
    elif not present[kind]:
        raise InputError(f"'accelerator' is {kind}, but torch finds no such device. Use auto or cpu.")
    if kind == "cuda":
        require_driver()
    return kind


def device_name(device: torch.device) -> str:
    """Describe the device for the user, with a GPU's model or the CPU's number of threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu":
        return f"cpu ({plural(torch.get_num_threads(), 'thread')})"
    return device.type


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def tuned(settings: Settings, device: torch.device) -> Iterator[None]:
    """Set torch's process-wide switches for a job, and put them back for a caller in Python."""
    with ExitStack() as stack:
        if settings.deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            benchmark = settings.cudnn_benchmark and not settings.deterministic
            stack.enter_context(library_switches(settings.tf32, benchmark))
        elif device.type == "cpu" and not settings.shards_model:
            stack.enter_context(keeping_memory())
        stack.enter_context(torch.autograd.set_detect_anomaly(settings.debug.detect_anomaly))
        yield


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@torch.no_grad()
def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy with one kernel for each type. A list of mixed types would take one for each tensor."""
    for dtype in dict.fromkeys(source.dtype for source in sources):
        pairs = [pair for pair in zip(targets, sources, strict=True) if pair[1].dtype is dtype]
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def fits_on(device: torch.device, size: int) -> bool:
    """Return whether `size` bytes of data can stay on the device and leave plenty for the model."""
    return device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] // 8


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` means that memory ran out.

    CUDA has an exception class for it. The CPU and MPS allocators, cuDNN and cuBLAS say so only in their messages.
    """
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)
    )


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
