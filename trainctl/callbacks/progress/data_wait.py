"""Noticing that a run waits for its data, and what would help."""

import math
import os
from collections.abc import Mapping
from typing import Any

import psutil

from trainctl.callbacks.stopwatch import Lap, Timed
from trainctl.core.state import State
from trainctl.runtime.device import cores
from trainctl.utils.messages import log

WINDOW_SECONDS, WINDOW_STEPS = 10, 8  # at least, so that one slow file is no verdict
LAST_WINDOW_SECONDS = 2  # a short trial run should hear of it too
_STARVED = 0.3  # of the training time
_SPARE = 0.25  # of the cores' time; with less, further workers would only take it from the others


class Starvation:
    def __init__(self, state: State, timed: Timed, data: Mapping[str, Any]) -> None:
        self._state, self._timed, self._data = state, timed, data
        self._start: tuple[Lap, float, float] | None = None
        self._first = True
        self._settled = state.reader == "memory"  # there the wait is one copy, which no setting shortens

    def check(self, last: bool = False) -> None:
        """Call it now and then, after a step. What came before the first call is start-up, and does not count."""
        if self._settled:
            return
        lap = self._timed.lap()
        if self._start:
            window = lap.since(self._start[0])
            least = LAST_WINDOW_SECONDS if last and self._first else WINDOW_SECONDS
            if window.seconds < least or window.steps < WINDOW_STEPS:
                return
            self._first = False
        before, self._start = self._start, (lap, *_core_seconds())
        # A GPU may have had work during the waits. Only now is it worth finding out, in a further window.
        if before and window.data_share >= _STARVED and not self._timed.watch_device():
            self._settled = True
            spare = (self._start[1] - before[1]) / max(self._start[2] - before[2], 1e-9)
            remedy = advice(self._state, self._data, window.data_share, spare)
            log.warning(f"Training spends {window.data_share:.0%} of its time waiting for data. {remedy}")


def advice(state: State, data: Mapping[str, Any], share: float, spare: float) -> str:
    """`data` is that part of the config, and `spare` the share of the cores' time that went unused."""
    if state.reader == "stream":
        return (
            "A stream is read between the steps, whatever loader.num_workers says. Give the dataset __len__ and "
            "__getitem__, or hand it over in a DataLoader with workers."
        )
    remedies = ["data.cache=true, to decode each image only once"] if data.get("cache") is False else []
    if spare >= _SPARE:
        workers = _enough_workers(state, share)
        own = state.reader == "dataloader"
        setting = f"num_workers={workers} on your DataLoader" if own else f"loader.num_workers={workers}"
        remedies.append(f"{setting} (now {state.workers})")
    if remedies:
        return f"Set {', or '.join(remedies)}."
    return (
        "The cores are busy, so a higher loader.num_workers would not help. Give the job more cores, or make samples "
        "cheaper to read: smaller files, or less work for each."
    )


def _enough_workers(state: State, share: float) -> int:
    """Workers load during the steps as well as the waits. Beyond the cores, more help only with slow storage."""
    needed = math.ceil((state.workers or share) / max(1 - share, 0.01))
    own_cores = cores() * state.settings.num_nodes // state.ranks.size
    return max(state.workers + 1, min(needed, max(own_cores, 2 * state.workers)))


def _core_seconds() -> tuple[float, float]:
    """The idle time and the whole time of the cores that this process may use, by any process."""
    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    own = [each for number, each in enumerate(times) if number in allowed] or times
    return sum(each.idle + getattr(each, "iowait", 0) for each in own), sum(map(sum, own))
