"""Running trials through a Hydra launcher. Its jobs may be on other machines, so all news goes through the folder."""

import multiprocessing
import os
import signal
import time
import traceback
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainctl.config.imports import use_project
from trainctl.core.errors import describe
from trainctl.core.messages import log
from trainctl.reports.record import LOGS, Record, job_of, log_file, read_note, read_record, write_note
from trainctl.reports.results import read_trial
from trainctl.runtime import processes, signals
from trainctl.storage.files import write_atomically
from trainctl.sweeps.launchers import make_launcher
from trainctl.sweeps.pool import Queue
from trainctl.sweeps.progress import Progress, nearby
from trainctl.sweeps.trial import Slot, TrialProcess, print_to

_POLL_SECONDS = 0.25
_SAVE_SECONDS = 300  # how long stopped jobs are waited for; one whose node was lost never answers


@dataclass(frozen=True)
class Permit:
    """Jobs train only while this file exists, so removing it stops them wherever they are, queued ones too."""

    path: Path

    def __bool__(self) -> bool:
        return self.path.exists()

    def revoke(self) -> None:
        self.path.unlink(missing_ok=True)


def run_launched(folder: Path, record: Record, queue: Queue, progress: Progress, fail_fast: bool) -> None:
    waiting = {trial.name: trial for trial in queue.waiting}
    for old in (folder / LOGS).glob("permit-*"):
        old.unlink()
    permit = Permit(folder / LOGS / f"permit-{uuid.uuid4().hex[:12]}")
    write_atomically(permit.path, "Remove this file to have the launcher's jobs save and stop.\n")
    for name in waiting:
        write_note(folder, name, "pending")
    log_file(folder, "launcher", "error").unlink(missing_ok=True)
    # In a process of its own, since a Ctrl-C that reached the launcher would kill its jobs before they had saved.
    launcher = processes.start(_launch, _Job(folder, permit, fail_fast, str(Path.cwd())), list(waiting))
    deadline = float("inf")
    try:
        while waiting:
            time.sleep(_POLL_SECONDS)
            gone = not launcher.is_alive()
            if signals.received():
                permit.revoke()
            if not permit:
                deadline = min(deadline, time.monotonic() + _SAVE_SECONDS)
            # A note lapses as the run moves on, so a trial without one is running.
            states = {name: read_note(folder, name).get("status", "running") for name in waiting}
            for name, state in states.items():
                if state in ("finished", "failed") or (state == "stopped" and not permit):  # else it is requeued
                    progress.ended(result := read_trial(folder, record, waiting[name]))
                    queue.ended(waiting.pop(name), result)
            running = [name for name in waiting if states[name] == "running"]
            progress.running(running)
            if permit and gone:
                _blame_launcher(folder, record, queue, progress, list(waiting), running)
                return
            if not permit and (not running or time.monotonic() > deadline):
                return
    finally:
        permit.revoke()
        launcher.join(10 * _POLL_SECONDS if waiting else 120 * _POLL_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(launcher.pid, signal.SIGKILL)  # type: ignore[arg-type]


def _blame_launcher(
    folder: Path, record: Record, queue: Queue, progress: Progress, left: list[str], running: list[str]
) -> None:
    """It has ended, and these trials have not."""
    if not left:
        return
    report = log_file(folder, "launcher", "error")
    cause = report.read_text(encoding="utf-8").strip().partition("\n")[0] if report.exists() else "it ended early"
    log.info(f"The launcher failed: {cause}  (see {nearby(log_file(folder, 'launcher'))})")
    for trial in record.trials:
        if trial.name in running:
            write_note(folder, trial.name, "failed", f"Its job was lost: {cause}")
            progress.ended(read_trial(folder, record, trial))


@dataclass(frozen=True)
class _Job:
    """What a launcher's job does. It is pickled, and called with a config that names the trial."""

    folder: Path
    permit: Permit
    fail_fast: bool
    project: str

    def __call__(self, config: Any) -> None:
        record = read_record(self.folder)
        trial = next(trial for trial in record.trials if trial.name == config.trial)
        if not self.permit:
            return
        use_project(Path(self.project))
        multiprocessing.set_start_method("forkserver", force=True)  # a child would not know joblib's own
        # submitit's handler requeues the job and exits at once, so it has to wait until the trial has saved.
        requeue, heard = _requeue_signal(), set()
        listened = {*signals.STOP_SIGNALS, *filter(None, [requeue])}
        handlers = {signum: signal.signal(signum, lambda signum, _: heard.add(signum)) for signum in listened}
        try:
            process = TrialProcess(job_of(self.folder, trial), Slot())
            while not process.ended():
                if heard or not self.permit:
                    process.stop()
                time.sleep(_POLL_SECONDS)
            status = read_trial(self.folder, record, trial).status
            # Slurm announces a preemption with SIGTERM. A job that then ended by itself would count as complete.
            while status == "stopped" and requeue and heard and requeue not in heard and self.permit:
                time.sleep(_POLL_SECONDS)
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


def _launch(job: _Job, names: list[str]) -> int:
    print_to(log_file(job.folder, "launcher"))
    try:
        record = read_record(job.folder)
        configs = [trial.config for trial in record.trials if trial.name in names]
        launcher = make_launcher(record.launcher, configs, job.folder / LOGS, job)
        for outcome in launcher.launch([[f"+trial={name}"] for name in names], initial_job_idx=0):
            outcome.return_value  # noqa: B018  (it raises what the job raised)
    except Exception as error:
        traceback.print_exc()
        write_atomically(log_file(job.folder, "launcher", "error"), describe(error))
        return 1
    return 0
