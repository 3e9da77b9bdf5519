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
from trainctl.reports.record import LOGS, job_of, log_file, read_note, read_record
from trainctl.reports.results import read_trial
from trainctl.runtime import signals
from trainctl.storage.files import write_atomically
from trainctl.sweeps.launchers import SUBMITIT, make_launcher
from trainctl.sweeps.slots import gpu_slots
from trainctl.sweeps.trial import Slot, TrialProcess, print_to, record_death
from trainctl.utils.errors import describe

POLL_SECONDS = 0.25
_LOCAL_LAUNCHERS = ("LocalLauncher", "JoblibLauncher")


@dataclass(frozen=True)
class Permit:
    """Jobs train only while this file exists, so removing it stops them wherever they are."""

    path: Path

    def __bool__(self) -> bool:
        return self.path.exists()

    def revoke(self) -> None:
        self.path.unlink(missing_ok=True)


@dataclass(frozen=True)
class LauncherJob:
    """What a launcher's job does. It is pickled, and called with a config that names the trial."""

    folder: Path
    permit: Permit
    fail_fast: bool
    import_path: tuple[str, ...]  # the folders in which the submitting command found the user's code
    slots: dict[str, Slot] = field(default_factory=dict)  # by trial, where the launcher keeps to this machine

    def __call__(self, config: Any) -> None:
        record = read_record(self.folder)
        trial = next(trial for trial in record.trials if trial.name == config.trial)
        if not self.permit:
            return
        for folder in reversed(self.import_path):
            use_project(Path(folder))
        multiprocessing.set_start_method("forkserver", force=True)  # a child would not know joblib's own
        # submitit's handler requeues the job and exits at once, so it has to wait until the trial has saved.
        requeue, heard = _requeue_signal(), set()
        listened = {*signals.heeded(), *filter(None, [requeue])}
        handlers = {signum: signal.signal(signum, lambda signum, _: heard.add(signum)) for signum in listened}
        try:
            process = TrialProcess(job_of(self.folder, trial), self.slots.get(trial.name, Slot()))
            while not process.ended():
                if heard or not self.permit:
                    process.stop()
                time.sleep(POLL_SECONDS)
            status = read_trial(self.folder, record, trial).status
            # Slurm announces a preemption with SIGTERM. A job that then ended by itself would count as complete.
            while status == "stopped" and requeue and heard and requeue not in heard and self.permit:
                time.sleep(POLL_SECONDS)
        finally:
            for signum, handler in handlers.items():
                signal.signal(signum, handler)
        if status == "failed" and self.fail_fast:
            self.permit.revoke()
        elif status == "stopped" and requeue in heard and self.permit:
            signal.raise_signal(requeue)


def _requeue_signal() -> signal.Signals | None:
    if "SUBMITIT_FOLDER" not in os.environ:
        return None
    import submitit

    return signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]


def launch(job: LauncherJob, names: list[str]) -> int:
    """Submit a job for each of the trials, and wait for them."""
    print_to(log_file(job.folder, "launcher"))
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
            _follow_submitit(job, names)
        for outcome in launcher.launch([[f"+trial={name}"] for name in names], initial_job_idx=0):
            outcome.return_value  # noqa: B018  (it raises what the job raised)
    except Exception as error:
        traceback.print_exc()
        write_atomically(log_file(job.folder, "launcher", "error"), describe(error))
        return 1
    return 0


def _follow_submitit(job: LauncherJob, names: list[str]) -> None:
    """Hydra's plugin keeps its jobs to itself and gives up at the first that is lost, so we watch them for it."""
    import submitit

    class Followed(submitit.AutoExecutor):
        def map_array(self, *arguments: Any) -> Any:  # type: ignore[override]
            _follow(job, dict(zip(names, super().map_array(*arguments), strict=True)))
            sys.exit(0)

    submitit.AutoExecutor = Followed  # type: ignore[misc]  # this process does nothing else


def _follow(job: LauncherJob, submitted: dict[str, Any]) -> None:
    while submitted and job.permit:
        time.sleep(POLL_SECONDS)
        for name in [name for name, each in submitted.items() if each.done()]:
            ended = submitted.pop(name)
            try:
                ended.results()[0].return_value  # noqa: B018
            except Exception as error:
                if read_note(job.folder, name).get("status") not in ("finished", "failed"):
                    print(f"{name}: {error}", file=sys.stderr, flush=True)
                    record_death(job.folder, name, f"Its job {ended.job_id} {_fate(ended, error)}")
    for name, each in submitted.items():
        if read_note(job.folder, name).get("status") == "pending":
            each.cancel(check=False)


def _fate(ended: Any, error: Exception) -> str:
    if ended.paths.result_pickle.exists():
        reasons = [line for line in str(error).splitlines() if re.match(r"[\w.]+(Error|Exception): ", line)]
        return f"failed: {reasons[-1].partition(': ')[2] if reasons else describe(error)}"
    return f"was lost, in the state {ended.state}. Its output is in {ended.paths.folder}."
