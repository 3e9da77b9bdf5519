"""Running trials on this machine, one in each slot."""

import time
from pathlib import Path
from typing import Any

from trainctl.runtime import signals
from trainctl.runtime.attempt import Attempt
from trainctl.storage.results import RunResult, read_trial
from trainctl.storage.sweep import SweepRecord, Trial, trial_config
from trainctl.sweeps.progress import SweepProgress
from trainctl.sweeps.slots import TrialSlot
from trainctl.sweeps.trial import TrialProcess

POLL_SECONDS = 0.02


class TrialQueue:
    """The source of a pool's trials. This base class hands out a fixed list."""

    def __init__(self, trials: list[Trial]) -> None:
        self.waiting = list(trials)

    def take(self) -> Trial | None:
        """Return the next trial to start, or None if there is none."""
        return self.waiting.pop(0) if self.waiting else None

    def callbacks(self, trial: Trial) -> dict[str, Any]:
        """Return picklable callbacks to add to the trial's run, by name."""
        return {}

    def poll(self, trial: Trial) -> None:
        """Handle any message from a running trial. The pool calls this every `POLL_SECONDS`."""

    def on_trial_end(self, trial: Trial, result: RunResult) -> None:
        """Handle the result of a trial that has ended, whatever its status."""


def run_pool(
    folder: Path,
    record: SweepRecord,
    queue: TrialQueue,
    slots: list[TrialSlot],
    progress: SweepProgress,
    fail_fast: bool,
) -> None:
    """Run trials until the queue is empty.

    On a stop signal, or on a failure with `fail_fast`, the running trials save and stop, and no more are started.
    All trials count `time_limit` from the same moment, and once one has stopped there, no more are started either.
    """
    running: dict[int, tuple[Trial, TrialProcess]] = {}  # by slot index
    halted = False
    attempt = Attempt()
    out_of_time = False
    try:
        while True:
            for index, slot in enumerate(slots):
                if index in running or halted or out_of_time or signals.received():
                    continue
                if trial := queue.take():
                    process = TrialProcess(trial_config(folder, trial), slot, queue.callbacks(trial), attempt)
                    running[index] = trial, process
            if not running:
                return
            num_started = len(running)
            while len(running) == num_started:  # until a slot is free
                time.sleep(POLL_SECONDS)
                for index, (trial, process) in list(running.items()):
                    if halted or signals.received():
                        process.stop()
                    queue.poll(trial)
                    if process.has_ended():
                        del running[index]
                        out_of_time = out_of_time or process.ran_out_of_time
                        result = read_trial(folder, record, trial)
                        progress.show_result(result)
                        queue.on_trial_end(trial, result)
                        if fail_fast and result.status == "failed":
                            halted = True
                progress.show_running(trial.name for trial, _ in running.values())
    finally:
        for _, process in running.values():
            process.stop()
        while not all(process.has_ended() for _, process in running.values()):
            time.sleep(POLL_SECONDS)
