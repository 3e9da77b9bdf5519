"""The status of a run that another process trains, or trained, read from its folder."""

import time
from contextlib import suppress
from pathlib import Path

from trainctl.serving.messages import Status
from trainctl.serving.model_side.history import MetricHistory
from trainctl.storage.run import is_live, read_summary

_MIN_POLL_SECONDS = 0.5
_POLL_FACTOR = 10  # times as long as the last poll took, so that a long `metrics.csv` leaves time for requests


class RunWatcher:
    """A poller of a run's folder.

    Args:
        folder: The run's folder, or None for a checkpoint without one.
        checkpoint_step: The step of the checkpoint that is served.
    """

    def __init__(self, folder: Path | None, checkpoint_step: int) -> None:
        self._folder = folder
        self._checkpoint_step = checkpoint_step
        self._last_seen: tuple[str, int, int] | None = None
        self._next_poll = 0.0

    def poll(self) -> Status | None:
        """Return the status if it is time to look again and it has changed, and None otherwise."""
        start = time.monotonic()
        if start < self._next_poll:
            return None
        phase, step = self._phase_and_step()
        seen = (phase, step, self._metrics_file_size())
        status = None if seen == self._last_seen else self._read_status(phase, step)
        self._last_seen = seen
        self._next_poll = start + max(_MIN_POLL_SECONDS, _POLL_FACTOR * (time.monotonic() - start))
        return status

    def _phase_and_step(self) -> tuple[str, int]:
        summary = None if self._folder is None else read_summary(self._folder)
        if self._folder is None or summary is None:
            return "checkpoint", self._checkpoint_step
        phase = str(summary["status"])
        if phase == "running":
            phase = "training" if is_live(self._folder, summary) else "killed"
        return phase, summary.get("step", self._checkpoint_step)

    def _metrics_file_size(self) -> int:
        with suppress(OSError):
            if self._folder:
                return (self._folder / "metrics.csv").stat().st_size
        return 0

    def _read_status(self, phase: str, step: int) -> Status:
        history = MetricHistory()
        history.read(self._folder)
        step = max(step, history.step)  # the summary is written less often than the metrics
        return Status(
            phase, step, metrics=history.latest, curves=history.curves(), checkpoint_step=self._checkpoint_step
        )
