"""One trial in a process of its own, so that whatever happens to it, the sweep goes on."""

import os
import signal
import sys
import traceback
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainctl.config.groups import Config
from trainctl.reports.record import log_file, read_note, write_note
from trainctl.runtime import processes
from trainctl.storage.run import RunFolder, read_summary
from trainctl.utils.errors import Stopped, TrainctlError, describe
from trainctl.utils.secrets import redact


@dataclass(frozen=True)
class Slot:
    """A share of the machine."""

    env: dict[str, str] = field(default_factory=dict)
    cores: tuple[int, ...] = ()


class TrialProcess:
    """When it has ended, the trial's note says how."""

    def __init__(self, config: Config, slot: Slot, callbacks: Mapping[str, Any] | None = None) -> None:
        run = Path(config["output_dir"])
        self.folder, self.name = run.parent, run.name
        self._stopping = False
        if config["devices"] == "auto" and (gpus := slot.env.get("CUDA_VISIBLE_DEVICES")):
            config = config | {"devices": len(gpus.split(","))}  # the slot's, even if another trial shares them
        _note(self.folder, self.name, "running")
        self._process = processes.start(_main, config, slot.cores, callbacks, env=slot.env)

    def stop(self) -> None:
        """Ask it to save and end."""
        if not self._stopping and self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGTERM)  # type: ignore[arg-type]
        self._stopping = True

    def ended(self) -> bool:
        if self._process.is_alive():
            return False
        status = self._process.exitcode or 0
        if status and read_note(self.folder, self.name).get("status") not in ("finished", "failed", "stopped"):
            if self._stopping and status == -signal.SIGTERM:  # it had not begun to train
                _note(self.folder, self.name, "stopped")
            else:
                record_death(self.folder, self.name, f"It {processes.fate(status)}.")
        return True


def record_death(folder: Path, name: str, error: str) -> None:
    """For a trial that had no chance to say so itself."""
    if (read_summary(folder / name) or {}).get("status") == "running":
        with suppress(TrainctlError), closing(RunFolder(folder / name)) as run:
            run.update(retries=0, status="failed", error=error)
    _note(folder, name, "failed", error)


def print_to(path: Path) -> None:
    """Send this process's output, and its children's, to the end of a file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.close(descriptor)


def _main(config: Config, cores: tuple[int, ...], callbacks: Mapping[str, Any] | None) -> int:
    from trainctl.runner.launch import train

    run = Path(config["output_dir"])
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm sends submitit's warning to every process of the job
    print_to(log_file(run.parent, run.name))
    if cores:
        os.sched_setaffinity(0, cores)
    try:
        train(config, callbacks=callbacks)
    except Stopped as stop:
        _note(run.parent, run.name, "stopped")
        return stop.status
    except BaseException as error:
        told = f"Error: {error}" if isinstance(error, TrainctlError) else traceback.format_exc()
        print(redact(told), file=sys.stderr)
        _note(run.parent, run.name, "failed", redact(describe(error)))
        return 1
    _note(run.parent, run.name, "finished")
    return 0


def _note(folder: Path, name: str, status: str, error: str | None = None) -> None:
    """Of a trial on several nodes, the first speaks. A full disk is reported by the write that matters."""
    if os.environ.get("SLURM_NODEID", "0") == "0" or os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1":
        with suppress(OSError):
            write_note(folder, name, status, error)
