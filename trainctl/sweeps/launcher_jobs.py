"""The launcher's own process, and what each of its jobs does, wherever that runs."""

import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainctl.config.imports import use_project
from trainctl.runtime import signals
from trainctl.storage.files import write_atomically
from trainctl.storage.results import read_trial
from trainctl.storage.sweep import LOGS, log_file, read_record, read_trial_status, trial_config
from trainctl.sweeps.launchers import SUBMITIT, make_launcher
from trainctl.sweeps.slots import TrialSlot, gpu_slots
from trainctl.sweeps.trial import TrialProcess, record_crash, redirect_output
from trainctl.utils.errors import describe

POLL_SECONDS = 0.25
_LOCAL_LAUNCHERS = ("LocalLauncher", "JoblibLauncher")


@dataclass(frozen=True)
class Permit:
    """A file that lets jobs train. Removing it stops them, on whatever machine they run."""

    path: Path

    def is_valid(self) -> bool:
        return self.path.exists()

    def revoke(self) -> None:
        self.path.unlink(missing_ok=True)


@dataclass(frozen=True)
class LauncherJob:
    """The function that a launcher runs for each trial. It is pickled, and called with a config naming the trial."""

    folder: Path
    permit: Permit
    fail_fast: bool
    import_path: tuple[str, ...]  # the folders in which the submitting command found the user's code
    slots: dict[str, TrialSlot] = field(default_factory=dict)  # by trial, for a launcher that runs them on this machine

    def __call__(self, config: Any) -> None:
        record = read_record(self.folder)
        trial = next(trial for trial in record.trials if trial.name == config.trial)
        if not self.permit.is_valid():
            return
        for folder in reversed(self.import_path):
            use_project(Path(folder))
        multiprocessing.set_start_method("forkserver", force=True)  # a child would not know joblib's own
        # submitit's handler requeues the job and exits at once, so its signal is held back until the trial has saved.
        requeue = _requeue_signal()
        watched = set(signals.heeded())
        if requeue:
            watched.add(requeue)
        received: set[int] = set()
        old_handlers = {signum: signal.signal(signum, lambda signum, _: received.add(signum)) for signum in watched}
        try:
            process = TrialProcess(trial_config(self.folder, trial), self.slots.get(trial.name, TrialSlot()))
            while not process.has_ended():
                if received or not self.permit.is_valid():
                    process.stop()
                time.sleep(POLL_SECONDS)
            status = read_trial(self.folder, record, trial).status
            # Slurm announces a preemption with SIGTERM. A job that then ended by itself would count as complete.
            while status == "stopped" and requeue and received and requeue not in received and self.permit.is_valid():
                time.sleep(POLL_SECONDS)
        finally:
            for signum, handler in old_handlers.items():
                signal.signal(signum, handler)
        if status == "failed" and self.fail_fast:
            self.permit.revoke()
        elif status == "stopped" and requeue and requeue in received and self.permit.is_valid():
            signal.raise_signal(requeue)


def _requeue_signal() -> signal.Signals | None:
    """Return the signal on which submitit requeues a job, or None outside a submitit job."""
    if "SUBMITIT_FOLDER" not in os.environ:
        return None
    import submitit

    return signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]


def launch(job: LauncherJob, names: list[str]) -> int:
    """Submit a job for each of the named trials, wait for them, and return this process's exit status."""
    redirect_output(log_file(job.folder, "launcher"))
    try:
        record = read_record(job.folder)
        trials = {trial.name: trial.config for trial in record.trials if trial.name in names}
        configs = list(trials.values())
        # submitit takes a pickle named after a job's number for its result, so it gets a folder that has none yet.
        scratch = Path(tempfile.mkdtemp(prefix="launch-", dir=job.folder / LOGS))
        scratch.chmod(scratch.parent.stat().st_mode)
        launcher = make_launcher(record.launcher, configs, scratch, job)
        if type(launcher).__name__ in _LOCAL_LAUNCHERS:
            job.slots.update(zip(trials, gpu_slots(configs), strict=True))
        if type(launcher).__module__.startswith(SUBMITIT):
            _patch_submitit(job, names)
        for outcome in launcher.launch([[f"+trial={name}"] for name in names], initial_job_idx=0):
            outcome.return_value  # noqa: B018  (it raises what the job raised)
    except Exception as error:
        traceback.print_exc()
        write_atomically(log_file(job.folder, "launcher", "error"), describe(error))
        return 1
    return 0


def _patch_submitit(job: LauncherJob, names: list[str]) -> None:
    """Replace submitit's executor with one that watches the jobs that it submits.

    Hydra's plugin does not expose its jobs, and gives up on all of them when the first is lost.
    """
    import submitit

    class WatchingExecutor(submitit.AutoExecutor):
        """An executor that waits for its jobs and then exits, without returning to the plugin."""

        def map_array(self, *arguments: Any) -> Any:  # type: ignore[override]
            _watch_jobs(job, dict(zip(names, super().map_array(*arguments), strict=True)))
            sys.exit(0)

    submitit.AutoExecutor = WatchingExecutor  # type: ignore[misc]  # this process does nothing else


def _watch_jobs(job: LauncherJob, submitted: dict[str, Any]) -> None:
    """Wait for submitit's jobs, and record those that are lost. If the sweep stops, cancel the pending ones."""
    while submitted and job.permit.is_valid():
        time.sleep(POLL_SECONDS)
        done = [name for name, handle in submitted.items() if handle.done()]
        for name in done:
            handle = submitted.pop(name)
            try:
                handle.results()[0].return_value  # noqa: B018
            except Exception as error:
                if read_trial_status(job.folder, name).get("status") not in ("finished", "failed"):
                    print(f"{name}: {error}", file=sys.stderr, flush=True)
                    record_crash(job.folder, name, f"Its job {handle.job_id} {_describe_failure(handle, error)}")
    for name, handle in submitted.items():
        if read_trial_status(job.folder, name).get("status") == "pending":
            handle.cancel(check=False)


def _describe_failure(handle: Any, error: Exception) -> str:
    if handle.paths.result_pickle.exists():
        reasons = [line for line in str(error).splitlines() if re.match(r"[\w.]+(Error|Exception): ", line)]
        return f"failed: {reasons[-1].partition(': ')[2] if reasons else describe(error)}"
    return f"was lost, in the state {handle.state}. Its output is in {handle.paths.folder}."
