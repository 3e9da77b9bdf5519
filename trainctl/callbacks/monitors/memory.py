"""Memory in use, on the GPU and on the machine."""

import socket
import time
from collections import defaultdict

import psutil
import torch

from trainctl.callbacks.monitors import is_training_row
from trainctl.core.hooks import Callback
from trainctl.core.state import State
from trainctl.utils.messages import log

GIB = 2**30
READING_SECONDS = 1  # between readings at least, since one makes the kernel walk every process's pages


class GPUMemoryMonitor(Callback):
    """A callback that logs `gpu_memory/...` from torch's allocator, as maxima over the ranks. It takes no arguments.

    - `gpu_memory/allocated_gib`: held by tensors when the row is logged.
    - `gpu_memory/peak_gib`: the most since the previous row, on CUDA only. It resets torch's peak counter.
    - `gpu_memory/reserved_gib`: held by torch's allocator, including its cache.

    Each is the maximum over the ranks. On the CPU it warns, and logs nothing.
    """

    def on_fit_start(self, state: State) -> None:
        if state.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(state.device)
        elif state.device.type == "cpu" and state.ranks.rank == 0:
            log.warning("The run is on the CPU, so gpu_memory logs nothing. cpu_memory would.")

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if not is_training_row(metrics):
            return
        if local_sizes := _device_bytes(state.device):
            by_rank = state.ranks.gather(local_sizes)
            for name in local_sizes:
                metrics[f"gpu_memory/{name}_gib"] = max(sizes[name] for sizes in by_rank) / GIB


class CPUMemoryMonitor(Callback):
    """A callback that logs `cpu_memory/...` for the ranks and their loader workers. It takes no arguments.

    - `cpu_memory/used_gib`: the ranks and their child processes. On Linux, shared pages count once.
    - `cpu_memory/workers_gib`: the child processes' part of that.
    - `cpu_memory/available_gib`: what the machine has left, whatever a container's limit.

    They are read at most once a second. With several machines, they are for the one that has the least available.
    """

    def on_fit_start(self, state: State) -> None:
        self._next_reading = 0.0

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if not is_training_row(metrics):
            return
        if time.monotonic() >= self._next_reading:
            process = psutil.Process()
            children = sum(map(_process_bytes, process.children(recursive=True)))
            self._reading = (_process_bytes(process) + children, children, psutil.virtual_memory().available)
            self._next_reading = time.monotonic() + READING_SECONDS
        machines = defaultdict(list)
        for host, reading in state.ranks.gather((socket.gethostname(), self._reading)):
            machines[host].append(reading)
        fullest_machine = min(machines.values(), key=lambda readings: readings[0][2])
        used, workers, available = zip(*fullest_machine, strict=True)
        metrics["cpu_memory/used_gib"] = sum(used) / GIB
        metrics["cpu_memory/workers_gib"] = sum(workers) / GIB
        metrics["cpu_memory/available_gib"] = min(available) / GIB


def _device_bytes(device: torch.device) -> dict[str, int]:
    """Return the allocator's counts, and reset its peak. They are kept on the host, so nothing synchronises."""
    if device.type == "mps":
        return {"allocated": torch.mps.current_allocated_memory(), "reserved": torch.mps.driver_allocated_memory()}
    if device.type != "cuda":
        return {}
    sizes = {
        "allocated": torch.cuda.memory_allocated(device),
        "peak": torch.cuda.max_memory_allocated(device),
        "reserved": torch.cuda.memory_reserved(device),
    }
    torch.cuda.reset_peak_memory_stats(device)  # else one early peak would hide all that follows
    return sizes


def _process_bytes(process: psutil.Process) -> int:
    """Return a process's memory.

    Forked workers share most of their pages. Linux divides those among them; elsewhere each counts them whole.
    """
    try:
        try:
            return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
        except psutil.AccessDenied:
            return process.memory_info().rss
    except psutil.Error:  # it has just ended
        return 0
