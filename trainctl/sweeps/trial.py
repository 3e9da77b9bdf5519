"""Running one trial in a process of its own, so that the sweep survives whatever happens to it."""

import os
import signal
import sys
import traceback
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from trainctl.config.groups import Config
from trainctl.runtime import processes
from trainctl.runtime.attempt import Attempt
from trainctl.storage.run import RunFolder, read_summary
from trainctl.storage.sweep import log_file, read_trial_status, write_trial_status
from trainctl.sweeps.slots import TrialSlot
from trainctl.utils.errors import OutOfTime, Stopped, TrainctlError, describe
from trainctl.utils.secrets import redact


class TrialProcess:
    """A trial's process, which starts at once. When it has ended, the trial's status file says how."""

    def __init__(
        self,
        config: Config,
        slot: TrialSlot,
        callbacks: Mapping[str, Any] | None = None,
        attempt: Attempt | None = None,
    ) -> None:
        run = Path(config["output_dir"])
        self.folder = run.parent
        self.name = run.name
        self._stopping = False
        gpus = slot.env.get("CUDA_VISIBLE_DEVICES")
        if config["devices"] == "auto" and gpus:
            config = config | {"devices": len(gpus.split(","))}  # the slot's, even if another trial shares them
        _set_status(self.folder, self.name, "running")
        self._process = processes.start(_main, config, slot.cores, callbacks, attempt, env=slot.env)

    @property
    def ran_out_of_time(self) -> bool:
        """Whether it has stopped at `time_limit`."""
        return self._process.exitcode == OutOfTime.status

    def stop(self) -> None:
        """Ask the trial to save and exit."""
        if not self._stopping and self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGTERM)  # type: ignore[arg-type]
        self._stopping = True

    def has_ended(self) -> bool:
        """Return whether the process has exited, and record its status if it could not do so itself."""
        if self._process.is_alive():
            return False
        exit_code = self._process.exitcode or 0
        final_statuses = ("finished", "failed", "stopped")
        if exit_code and read_trial_status(self.folder, self.name).get("status") not in final_statuses:
            if self._stopping and exit_code == -signal.SIGTERM:  # it had not begun to train
                _set_status(self.folder, self.name, "stopped")
            else:
                record_crash(self.folder, self.name, f"It {processes.fate(exit_code)}.")
        return True


def record_crash(folder: Path, name: str, error: str) -> None:
    """Mark as failed a trial that had no chance to record that itself."""
    if (read_summary(folder / name) or {}).get("status") == "running":
        with suppress(TrainctlError), closing(RunFolder(folder / name)) as run:
            run.update(retries=0, status="failed", error=error)
    _set_status(folder, name, "failed", error)


def redirect_output(path: Path) -> None:
    """Append this process's standard output and error, and those of its children, to a file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.close(descriptor)


def _main(config: Config, cores: tuple[int, ...], callbacks: Mapping[str, Any] | None, attempt: Attempt | None) -> int:
    """Train in the trial's process, write its status file, and return its exit status."""
    from trainctl.runner.launch import train

    run = Path(config["output_dir"])
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm sends submitit's warning to every process of the job
    redirect_output(log_file(run.parent, run.name))
    if cores:
        os.sched_setaffinity(0, cores)
    try:
        train(config, callbacks=callbacks, attempt=attempt)
    except Stopped as stop:
        _set_status(run.parent, run.name, "stopped")
        return stop.status
    except BaseException as error:
        message = f"Error: {error}" if isinstance(error, TrainctlError) else traceback.format_exc()
        print(redact(message), file=sys.stderr)
        _set_status(run.parent, run.name, "failed", redact(describe(error)))
        return 1
    _set_status(run.parent, run.name, "finished")
    return 0


def _set_status(folder: Path, name: str, status: str, error: str | None = None) -> None:
    """Write the trial's status file. If the trial runs on several nodes, only the first does."""
    if os.environ.get("SLURM_NODEID", "0") == "0" or os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1":
        with suppress(OSError):  # a full disk is reported by the run's own writes
            write_trial_status(folder, name, status, error)
