"""What the machine of rank 0 reads, writes, receives and sends."""

import time
from contextlib import suppress

import psutil

from trainctl.callbacks.monitors.rows import is_training_row
from trainctl.core.hooks import Callback
from trainctl.core.state import State
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.messages import log

Counters = dict[str, tuple[int, int]]
_LOOPBACK = ("lo", "lo0")


class _Traffic(Callback):
    """Rates since the row before, from the system's counters of bytes in and out."""

    _kind: str
    _columns: tuple[str, str]

    def on_fit_start(self, state: State) -> None:
        first, chosen = state.ranks.rank == 0, self._chosen()
        known = state.ranks.gather(list(self._each()) if first and chosen is not None else [])[0]
        if chosen is not None and chosen not in known:
            raise InputError(f"This machine has no {self._kind} '{chosen}'. {suggest(chosen, known)}".strip())
        self._last, self._since = self._read() if first else {}, time.perf_counter()
        self._silent = not self._last
        if first and self._silent:
            log.warning(f"This machine shows no {self._kind}, so no rates are logged for one.")

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if self._silent or not is_training_row(metrics):
            return
        counters, now = self._read(), time.perf_counter()
        for place, column in enumerate(self._columns):
            # A device may come or go, and its counter may start again.
            grown = sum(
                max(0, counters[name][place] - self._last[name][place]) for name in counters.keys() & self._last
            )
            metrics[column] = grown / 1e6 / max(now - self._since, 1e-9)
        self._last, self._since = counters, now

    def _read(self) -> Counters:
        if (chosen := self._chosen()) is None:
            return self._all()
        return {name: counts for name, counts in self._each().items() if name == chosen}

    def _chosen(self) -> str | None:
        raise NotImplementedError

    def _each(self) -> Counters:
        raise NotImplementedError

    def _all(self) -> Counters:
        raise NotImplementedError


class DiskMonitor(_Traffic):
    """Logs `disk/...` for one `disk` or partition, or for all disks."""

    _kind, _columns = "disk", ("disk/read_mb_per_second", "disk/write_mb_per_second")

    def __init__(self, disk: str | None = None) -> None:
        self.disk = disk

    def _chosen(self) -> str | None:
        return self.disk and self.disk.removeprefix("/dev/")

    def _each(self) -> Counters:
        with suppress(OSError, NotImplementedError):  # a container may hide them
            disks = psutil.disk_io_counters(perdisk=True)
            return {name: (each.read_bytes, each.write_bytes) for name, each in disks.items()}
        return {}

    def _all(self) -> Counters:
        """A sum of `_each` would count a disk and its partitions both."""
        with suppress(OSError, NotImplementedError):
            if total := psutil.disk_io_counters():
                return {"": (total.read_bytes, total.write_bytes)}
        return {}


class NetworkMonitor(_Traffic):
    """Logs `network/...` for one `interface`, or for all but loopback."""

    _kind, _columns = "network interface", ("network/received_mb_per_second", "network/sent_mb_per_second")

    def __init__(self, interface: str | None = None) -> None:
        self.interface = interface

    def _chosen(self) -> str | None:
        return self.interface

    def _each(self) -> Counters:
        with suppress(OSError):
            interfaces = psutil.net_io_counters(pernic=True)
            return {name: (each.bytes_recv, each.bytes_sent) for name, each in interfaces.items()}
        return {}

    def _all(self) -> Counters:
        return {name: counts for name, counts in self._each().items() if name not in _LOOPBACK}
