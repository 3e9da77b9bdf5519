"""Running trials on this machine, one in each slot."""

import time
from pathlib import Path
from typing import Any

from trainctl.reports.record import Record, Trial, job_of
from trainctl.reports.results import Result, read_trial
from trainctl.runtime import signals
from trainctl.sweeps.progress import Progress
from trainctl.sweeps.trial import Slot, TrialProcess

POLL_SECONDS = 0.02


class Queue:
    """Where a pool gets its trials. This one hands out a list."""

    def __init__(self, trials: list[Trial]) -> None:
        self.waiting = list(trials)

    def take(self) -> Trial | None:
        return self.waiting.pop(0) if self.waiting else None

    def callbacks(self, trial: Trial) -> dict[str, Any]:
        return {}

    def attend(self, trial: Trial) -> None:
        """Called often while the trial runs."""

    def ended(self, trial: Trial, result: Result) -> None: ...


def run_pool(
    folder: Path, record: Record, queue: Queue, slots: list[Slot], progress: Progress, fail_fast: bool
) -> None:
    """Until the queue is empty. On a stop signal the running trials are saved, and no more are started."""
    running: dict[int, tuple[Trial, TrialProcess]] = {}
    halted = False
    try:
        while True:
            for number, slot in enumerate(slots):
                if number not in running and not (halted or signals.received()) and (trial := queue.take()):
                    running[number] = trial, TrialProcess(job_of(folder, trial), slot, queue.callbacks(trial))
            if not running:
                return
            count = len(running)
            while len(running) == count:
                time.sleep(POLL_SECONDS)
                for number, (trial, process) in list(running.items()):
                    if halted or signals.received():
                        process.stop()
                    queue.attend(trial)
                    if process.ended():
                        del running[number]
                        result = read_trial(folder, record, trial)
                        progress.ended(result)
                        queue.ended(trial, result)
                        halted |= fail_fast and result.status == "failed"
                progress.running(trial.name for trial, _ in running.values())
    finally:
        for _, process in running.values():
            process.stop()
        while not all(process.ended() for _, process in running.values()):
            time.sleep(POLL_SECONDS)
