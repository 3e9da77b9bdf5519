"""Memory in use, on the GPU and on the machine."""

import socket
import time
from collections import defaultdict

import psutil
import torch

from trainctl.callbacks.monitors.rows import GIB, is_training_row
from trainctl.core.hooks import Callback
from trainctl.core.state import State
from trainctl.utils.messages import log

READING_SECONDS = 1  # between readings at least, since one makes the kernel walk every process's pages


class GPUMemoryMonitor(Callback):
    """Logs `gpu_memory/...` from torch's allocator, each the largest over the ranks."""

    def on_fit_start(self, state: State) -> None:
        if state.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(state.device)
        elif state.device.type == "cpu" and state.ranks.rank == 0:
            log.warning("The run is on the CPU, so gpu_memory logs nothing. cpu_memory would.")

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if is_training_row(metrics) and (own := _device_bytes(state.device)):
            by_rank = state.ranks.gather(own)
            metrics |= {f"gpu_memory/{name}_gib": max(each[name] for each in by_rank) / GIB for name in own}


class CPUMemoryMonitor(Callback):
    """Logs `cpu_memory/...` of the ranks and their loader workers, for the machine that has the least left."""

    def on_fit_start(self, state: State) -> None:
        self._next = 0.0

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if not is_training_row(metrics):
            return
        if time.monotonic() >= self._next:
            process = psutil.Process()
            children = sum(map(_process_bytes, process.children(recursive=True)))
            self._reading = (_process_bytes(process) + children, children, psutil.virtual_memory().available)
            self._next = time.monotonic() + READING_SECONDS
        machines = defaultdict(list)
        for host, reading in state.ranks.gather((socket.gethostname(), self._reading)):
            machines[host].append(reading)
        used, workers, available = zip(*min(machines.values(), key=lambda ranks: ranks[0][2]), strict=True)
        metrics["cpu_memory/used_gib"] = sum(used) / GIB
        metrics["cpu_memory/workers_gib"] = sum(workers) / GIB
        metrics["cpu_memory/available_gib"] = min(available) / GIB


def _device_bytes(device: torch.device) -> dict[str, int]:
    """The allocator keeps these counts on the host, so reading them waits for nothing."""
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
    """Forked workers share most of their pages. Linux divides those among them; elsewhere each counts them whole."""
    try:
        try:
            return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
        except psutil.AccessDenied:
            return process.memory_info().rss
    except psutil.Error:  # it has just ended
        return 0
