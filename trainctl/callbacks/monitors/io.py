"""Monitors of the disk and network traffic of rank 0's machine."""

import time
from contextlib import suppress

import psutil

from trainctl.callbacks.monitors import is_training_row
from trainctl.core.hooks import Callback
from trainctl.core.state import State
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.messages import log

Counters = dict[str, tuple[int, int]]
_LOOPBACK = ("lo", "lo0")


class _TrafficMonitor(Callback):
    """A base for monitors that log rates since the previous row, from the system's counters of bytes in and out."""

    _kind: str
    _columns: tuple[str, str]

    def on_fit_start(self, state: State) -> None:
        is_main = state.ranks.rank == 0
        chosen = self._device_name()
        local_names = list(self._counters_by_device()) if is_main and chosen is not None else []
        known = state.ranks.gather(local_names)[0]
        if chosen is not None and chosen not in known:
            raise InputError(f"This machine has no {self._kind} '{chosen}'. {suggest(chosen, known)}".strip())
        self._last = self._read() if is_main else {}
        self._since = time.perf_counter()
        self._disabled = not self._last
        if is_main and self._disabled:
            log.warning(f"This machine shows no {self._kind}, so no rates are logged for one.")

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if self._disabled or not is_training_row(metrics):
            return
        counters = self._read()
        now = time.perf_counter()
        for index, column in enumerate(self._columns):
            # A device may come or go, and its counter may start again.
            transferred = sum(
                max(0, counters[name][index] - self._last[name][index]) for name in counters.keys() & self._last
            )
            metrics[column] = transferred / 1e6 / max(now - self._since, 1e-9)
        self._last = counters
        self._since = now

    def _read(self) -> Counters:
        chosen = self._device_name()
        if chosen is None:
            return self._total_counters()
        return {name: counts for name, counts in self._counters_by_device().items() if name == chosen}

    def _device_name(self) -> str | None:
        """Return the device that the user chose, or None for all."""
        raise NotImplementedError

    def _counters_by_device(self) -> Counters:
        """Return each device's bytes in and out."""
        raise NotImplementedError

    def _total_counters(self) -> Counters:
        """Return the counters to add up when no device is chosen."""
        raise NotImplementedError


class DiskMonitor(_TrafficMonitor):
    """A callback that logs `disk/...`: how fast the machine reads from and writes to its disks.

    It logs `disk/read_mb_per_second` and `disk/write_mb_per_second` for rank 0's whole machine, including other
    programs. Reads from the page cache do not count, and a network file system shows under `network`. RAID and LVM
    volumes count on top of the disks under them, so name a `disk` there.

    Args:
        disk: A disk or partition, such as `nvme0n1`. None adds up all disks.
    """

    _kind = "disk"
    _columns = ("disk/read_mb_per_second", "disk/write_mb_per_second")

    def __init__(self, disk: str | None = None) -> None:
        self.disk = disk

    def _device_name(self) -> str | None:
        return None if self.disk is None else self.disk.removeprefix("/dev/")

    def _counters_by_device(self) -> Counters:
        with suppress(OSError, NotImplementedError):  # a container may hide them
            disks = psutil.disk_io_counters(perdisk=True)
            return {name: (counts.read_bytes, counts.write_bytes) for name, counts in disks.items()}
        return {}

    def _total_counters(self) -> Counters:
        """Return the system's own total, since a sum over devices would count both a disk and its partitions."""
        with suppress(OSError, NotImplementedError):
            if total := psutil.disk_io_counters():
                return {"": (total.read_bytes, total.write_bytes)}
        return {}


class NetworkMonitor(_TrafficMonitor):
    """A callback that logs `network/...`: how fast the machine receives and sends.

    It logs `network/received_mb_per_second` and `network/sent_mb_per_second` for rank 0's whole machine, including
    other programs.

    Args:
        interface: An interface, such as `eth0`. None adds up all but loopback.
    """

    _kind = "network interface"
    _columns = ("network/received_mb_per_second", "network/sent_mb_per_second")

    def __init__(self, interface: str | None = None) -> None:
        self.interface = interface

    def _device_name(self) -> str | None:
        return self.interface

    def _counters_by_device(self) -> Counters:
        with suppress(OSError):
            interfaces = psutil.net_io_counters(pernic=True)
            return {name: (counts.bytes_recv, counts.bytes_sent) for name, counts in interfaces.items()}
        return {}

    def _total_counters(self) -> Counters:
        return {name: counts for name, counts in self._counters_by_device().items() if name not in _LOOPBACK}
