"""Running trials through a Hydra launcher. Its jobs may be on other machines, so all news goes through the folder."""

import math
import os
import signal
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

from trainctl.reports.record import LOGS, Record, log_file, read_note, write_note
from trainctl.reports.results import read_trial
from trainctl.runtime import processes, signals
from trainctl.storage.files import write_atomically
from trainctl.sweeps.launcher_jobs import POLL_SECONDS, LauncherJob, Permit, launch
from trainctl.sweeps.pool import Queue
from trainctl.sweeps.progress import Progress, nearby
from trainctl.sweeps.trial import record_death
from trainctl.utils.messages import log

_LAST_WORD_SECONDS = 300  # for jobs to save once they must stop, and for a network file system to show it
_EXIT_SECONDS = 30


def run_launched(folder: Path, record: Record, queue: Queue, progress: Progress, fail_fast: bool) -> None:
    waiting = {trial.name: trial for trial in queue.waiting}
    permit, report = _new_permit(folder), log_file(folder, "launcher", "error")
    report.unlink(missing_ok=True)
    for name in waiting:
        write_note(folder, name, "pending")
    projects = {str(Path.cwd()), *(str(trial.config.get("project_dir")) for trial in waiting.values())}
    job = LauncherJob(folder, permit, fail_fast, tuple(entry for entry in sys.path if entry in projects))
    # In a process of its own, since a Ctrl-C that reached the launcher would kill its jobs before they had saved.
    launcher = processes.start(launch, job, list(waiting))
    deadline, running = math.inf, []
    try:
        while waiting and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            if signals.received():
                permit.revoke()
            halted, broken = not permit, bool(launcher.exitcode)
            if over := halted or not launcher.is_alive():
                deadline = min(deadline, time.monotonic() + _LAST_WORD_SECONDS)
            # A note lapses as the run moves on, so a trial without one is running.
            states = {name: read_note(folder, name).get("status", "running") for name in waiting}
            for name, state in states.items():
                if state in ("finished", "failed") or (state == "stopped" and over):  # until then it may be requeued
                    progress.ended(result := read_trial(folder, record, waiting[name]))
                    queue.ended(waiting.pop(name), result)
                    if fail_fast and state == "failed":
                        permit.revoke()
            progress.running(running := [name for name in waiting if states[name] == "running"])
            if broken or (halted and not running):
                break
        if waiting and launcher.exitcode:
            cause = report.read_text("utf-8").strip() if report.exists() else f"It {processes.fate(launcher.exitcode)}."
            log.info(f"The launcher failed: {cause.splitlines()[0]}  (see {nearby(log_file(folder, 'launcher'))})")
            for name in running:
                record_death(folder, name, "Its launcher failed.")
    finally:
        permit.revoke()
        launcher.join(_EXIT_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(launcher.pid, signal.SIGKILL)  # type: ignore[arg-type]


def _new_permit(folder: Path) -> Permit:
    """Jobs that an earlier command left in a queue lose theirs."""
    for old in (folder / LOGS).glob("permit-*"):
        old.unlink()
    permit = Permit(folder / LOGS / f"permit-{uuid.uuid4().hex[:12]}")
    write_atomically(permit.path, "Remove this file to have the launcher's jobs save and stop.\n")
    return permit
