"""Running trials through a Hydra launcher. Its jobs may be on other machines, so they report through files."""

import math
import os
import signal
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

from trainctl.runtime import processes, signals
from trainctl.storage.files import write_atomically
from trainctl.storage.results import read_trial
from trainctl.storage.sweep import LOGS, SweepRecord, log_file, read_trial_status, write_trial_status
from trainctl.sweeps.launcher_jobs import POLL_SECONDS, LauncherJob, Permit, launch
from trainctl.sweeps.pool import TrialQueue
from trainctl.sweeps.progress import SweepProgress
from trainctl.sweeps.trial import record_crash
from trainctl.utils.commands import display_path
from trainctl.utils.messages import log

_STOP_GRACE_SECONDS = 300  # for jobs to save once they must stop, and for a network file system to show it
_EXIT_SECONDS = 30


def run_with_launcher(
    folder: Path, record: SweepRecord, queue: TrialQueue, progress: SweepProgress, fail_fast: bool
) -> None:
    """Submit the queue's trials through the record's launcher, and poll their status files until they end."""
    waiting = {trial.name: trial for trial in queue.waiting}
    permit = _new_permit(folder)
    log_file(folder, "launcher", "error").unlink(missing_ok=True)
    for name in waiting:
        write_trial_status(folder, name, "pending")
    projects = {str(Path.cwd()), *(str(trial.config.get("project_dir")) for trial in waiting.values())}
    job = LauncherJob(folder, permit, fail_fast, tuple(entry for entry in sys.path if entry in projects))
    # In a process of its own, since a Ctrl-C that reached the launcher would kill its jobs before they had saved.
    launcher = processes.start(launch, job, list(waiting))
    deadline = math.inf
    running = []
    try:
        while waiting and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            if signals.received():
                permit.revoke()
            stopping = not permit.is_valid()
            launcher_failed = bool(launcher.exitcode)
            ending = stopping or not launcher.is_alive()
            if ending:
                deadline = min(deadline, time.monotonic() + _STOP_GRACE_SECONDS)
            # A status file goes out of date as its run advances, so a trial without a current one is running.
            statuses = {name: read_trial_status(folder, name).get("status", "running") for name in waiting}
            for name, status in statuses.items():
                # Until the sweep is ending, a stopped trial may be requeued.
                if status in ("finished", "failed") or (status == "stopped" and ending):
                    trial = waiting.pop(name)
                    result = read_trial(folder, record, trial)
                    progress.show_result(result)
                    queue.on_trial_end(trial, result)
                    if fail_fast and status == "failed":
                        permit.revoke()
            running = [name for name in waiting if statuses[name] == "running"]
            progress.show_running(running)
            if launcher_failed or (stopping and not running):
                break
        if waiting and launcher.exitcode:
            _show_launcher_error(folder, launcher.exitcode)
            for name in running:
                record_crash(folder, name, "Its launcher failed.")
    finally:
        permit.revoke()
        launcher.join(_EXIT_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(launcher.pid, signal.SIGKILL)  # type: ignore[arg-type]


def _show_launcher_error(folder: Path, exit_code: int) -> None:
    error_file = log_file(folder, "launcher", "error")
    cause = error_file.read_text("utf-8").strip() if error_file.exists() else f"It {processes.fate(exit_code)}."
    log.info(f"The launcher failed: {cause.splitlines()[0]}  (see {display_path(log_file(folder, 'launcher'))})")


def _new_permit(folder: Path) -> Permit:
    """Create this command's permit, and revoke those of jobs that an earlier command left in a queue."""
    for old in (folder / LOGS).glob("permit-*"):
        old.unlink()
    permit = Permit(folder / LOGS / f"permit-{uuid.uuid4().hex[:12]}")
    write_atomically(permit.path, "Remove this file to have the launcher's jobs save and stop.\n")
    return permit
