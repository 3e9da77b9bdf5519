"""The status of a run that another process trains, or trained, read from its folder."""

import time
from contextlib import suppress
from pathlib import Path

from trainctl.serving.messages import Status
from trainctl.serving.model_side.history import History
from trainctl.storage.run import is_live, read_summary

_LEAST_PAUSE_SECONDS = 0.5
_PAUSE_FACTOR = 10  # times as long as the last reading took, so that a long `metrics.csv` leaves time for answers


class RunWatch:
    """`served` is the step of the checkpoint that answers. Without a `folder`, that checkpoint is all there is."""

    def __init__(self, folder: Path | None, served: int) -> None:
        self._folder, self._served = folder, served
        self._seen: tuple[str, int, int] | None = None
        self._next_look = 0.0

    def news(self) -> Status | None:
        """The status, if it has changed since the last call."""
        if (start := time.monotonic()) < self._next_look:
            return None
        phase, step = self._state()
        seen, self._seen = self._seen, (phase, step, self._logged_bytes())
        status = None if seen == self._seen else self._status(phase, step)
        self._next_look = start + max(_LEAST_PAUSE_SECONDS, _PAUSE_FACTOR * (time.monotonic() - start))
        return status

    def _state(self) -> tuple[str, int]:
        if self._folder is None or (summary := read_summary(self._folder)) is None:
            return "checkpoint", self._served
        phase = str(summary["status"])
        if phase == "running":
            phase = "training" if is_live(self._folder, summary) else "killed"
        return phase, summary.get("step", self._served)

    def _logged_bytes(self) -> int:
        with suppress(OSError):
            if self._folder:
                return (self._folder / "metrics.csv").stat().st_size
        return 0

    def _status(self, phase: str, step: int) -> Status:
        history = History()
        history.read(self._folder)
        step = max(step, history.step)  # the summary is written less often than the log
        return Status(phase, step, scores=history.scores, curves=history.curves(), served=self._served)
