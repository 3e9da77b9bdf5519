"""The warning that a run waits for its data, with advice on what would help."""

import math
import os
from collections.abc import Mapping
from typing import Any

import psutil

from trainctl.callbacks.stopwatch import Lap, TimedCallback
from trainctl.core.state import State
from trainctl.runtime.device import cores
from trainctl.utils.messages import log

# A window has at least this many seconds and steps, so that one slow file causes no warning.
WINDOW_SECONDS = 10
WINDOW_STEPS = 8
LAST_WINDOW_SECONDS = 2  # enough at the end of a short trial run, which should get the warning too
_WAIT_THRESHOLD = 0.3  # of the training time
_MIN_IDLE_CPU = 0.25  # of the cores' time; with less, further workers would only take it from the others


class DataWaitCheck:
    """A check that warns, once, when a large part of the training time goes to waiting for data.

    Args:
        state: The run.
        timed: The callback whose stopwatch is read.
        data: The `data` part of the config.
    """

    def __init__(self, state: State, timed: TimedCallback, data: Mapping[str, Any]) -> None:
        self._state = state
        self._timed = timed
        self._data = data
        self._start: tuple[Lap, float, float] | None = None  # the window's first lap, idle CPU time and total CPU time
        self._is_first_window = True
        self._done = state.reader == "memory"  # there the wait is one copy, which no setting shortens

    def check(self, last: bool = False) -> None:
        """Warn if the current window is complete and spent too long waiting.

        Call it now and then, after a step. The time before the first call is start-up, and does not count.
        """
        if self._done:
            return
        lap = self._timed.lap()
        if self._start:
            window = lap.since(self._start[0])
            min_seconds = LAST_WINDOW_SECONDS if last and self._is_first_window else WINDOW_SECONDS
            if window.seconds < min_seconds or window.steps < WINDOW_STEPS:
                return
            self._is_first_window = False
        previous = self._start
        idle_cpu, total_cpu = _core_seconds()
        self._start = (lap, idle_cpu, total_cpu)
        if previous is None or window.data_wait_fraction < _WAIT_THRESHOLD:
            return
        # A GPU may have had work during the waits. Only now is it worth finding out, in a further window.
        if self._timed.watch_device():
            return
        self._done = True
        _, idle_before, total_before = previous
        idle_fraction = (idle_cpu - idle_before) / max(total_cpu - total_before, 1e-9)
        remedy = advice(self._state, self._data, window.data_wait_fraction, idle_fraction)
        log.warning(f"Training spends {window.data_wait_fraction:.0%} of its time waiting for data. {remedy}")


def advice(state: State, data: Mapping[str, Any], wait_fraction: float, idle_fraction: float) -> str:
    """Return a sentence on how to shorten the wait for data.

    Args:
        state: The run.
        data: The `data` part of the config.
        wait_fraction: The fraction of the training time spent waiting.
        idle_fraction: The fraction of the cores' time that went unused.
    """
    if state.reader == "stream":
        return (
            "A stream is read between the steps, whatever loader.num_workers says. Give the dataset __len__ and "
            "__getitem__, or hand it over in a DataLoader with workers."
        )
    remedies = ["data.cache=true, to decode each image only once"] if data.get("cache") is False else []
    if idle_fraction >= _MIN_IDLE_CPU:
        workers = _enough_workers(state, wait_fraction)
        if state.reader == "dataloader":
            remedies.append(f"num_workers={workers} on your DataLoader (now {state.workers})")
        else:
            remedies.append(f"loader.num_workers={workers} (now {state.workers})")
    if remedies:
        return f"Set {', or '.join(remedies)}."
    return (
        "The cores are busy, so a higher loader.num_workers would not help. Give the job more cores, or make samples "
        "cheaper to read: smaller files, or less work for each."
    )


def _enough_workers(state: State, wait_fraction: float) -> int:
    """Estimate how many workers would keep up.

    Workers load during the steps as well as the waits. Beyond the cores, more help only with slow storage.
    """
    needed = math.ceil((state.workers or wait_fraction) / max(1 - wait_fraction, 0.01))
    cores_per_rank = cores() * state.settings.num_nodes // state.ranks.size
    return max(state.workers + 1, min(needed, max(cores_per_rank, 2 * state.workers)))


def _core_seconds() -> tuple[float, float]:
    """Return the idle time and the total time, over all processes, of the cores that this process may use."""
    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    usable = [core for number, core in enumerate(times) if number in allowed] or times
    return sum(core.idle + getattr(core, "iowait", 0) for core in usable), sum(map(sum, usable))
