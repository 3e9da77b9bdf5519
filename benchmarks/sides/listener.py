"""A callback that notes where the host waits for the GPU."""

import warnings
from collections import Counter
from pathlib import Path

import torch

from benchmarks.sides.with_trainctl import Probe


class Listener(Probe):
    """Listens from the end of step `first` to the end of step `last`."""

    def __init__(self, first: int, last: int) -> None:
        self.places: Counter[str] = Counter()
        self._first, self._last = first, last
        self._catching = warnings.catch_warnings(record=True)

    def on_step_end(self, state) -> None:
        if state.device.type != "cuda":
            return
        if state.clock.step == self._first:
            self._caught = self._catching.__enter__()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
        elif state.clock.step == self._last:
            heard = self._heard()
            torch.ones((), device=state.device).item()  # a wait of our own shows that the check can hear one
            torch.cuda.set_sync_debug_mode("default")
            self._catching.__exit__(None, None, None)
            if len(self._heard()) == len(heard):
                raise RuntimeError("torch did not report a wait that was made on purpose.")
            self.places.update(heard)

    def summary(self) -> str:
        return f"{self.places.total()}" + "".join(
            f", {count} at {place}" for place, count in self.places.most_common(3)
        )

    def _heard(self) -> list[str]:
        waits = (each for each in self._caught if "called a synchronizing" in str(each.message))
        return [f"{Path(each.filename).name}:{each.lineno}" for each in waits]
