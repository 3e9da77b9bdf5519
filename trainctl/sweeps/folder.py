"""Opening a sweep's folder for writing, by one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainctl.reports.record import LOGS, Record, is_sweep, read_record
from trainctl.runtime import signals
from trainctl.storage.files import cause
from trainctl.storage.run import LOCK, SWEEP_LOCK, FolderLock, default_parent, is_run, new_folder, refuse_links
from trainctl.utils.errors import InputError, abridge

_HARMLESS = {SWEEP_LOCK, ".sweep.json.partial", ".DS_Store", "Thumbs.db", "lost+found"}
_COMMANDS = {"grid": "`trainctl fit -m`", "tune": "`trainctl tune`"}


@contextmanager
def opened(path: Path | None, name: str, blank: Record) -> Iterator[tuple[Path, Record]]:
    """The folder, a new one if `path` is None, and its record, which is `blank` if it had none.

    Within this a stop signal is only noted, since trials may need to save.
    """
    with signals.watching(), signals.deferred():
        folder = path or new_folder(default_parent(name))
        try:
            _refuse_other_things(folder)
            folder.mkdir(parents=True, exist_ok=True)
            refuse_links(folder)
            lock = FolderLock(folder / SWEEP_LOCK)
        except OSError as error:
            raise InputError(f"Cannot write to 'output_dir' {folder}: {cause(error)}.") from None
        try:
            if not is_sweep(folder):
                blank.save(folder)
            record = read_record(folder)
            if record.kind != blank.kind:
                raise InputError(f"{folder} holds a sweep by {_COMMANDS[record.kind]}. Choose another 'output_dir'.")
            (folder / LOGS).mkdir(exist_ok=True)
            for trial in record.trials:  # a launcher's jobs can outlive the command that submitted them
                if (folder / trial.name / LOCK).exists():
                    FolderLock(folder / trial.name / LOCK).release()
            yield folder, record
        finally:
            lock.release()


def _refuse_other_things(folder: Path) -> None:
    if is_run(folder):
        raise InputError(f"'output_dir' {folder} holds a single run, not a sweep. Choose a new or empty folder.")
    if is_sweep(folder):
        read_record(folder)
    elif folder.exists() and (others := sorted({item.name for item in folder.iterdir()} - _HARMLESS)):
        raise InputError(
            f"'output_dir' {folder} is not a sweep, and holds other things ({abridge(others, 3)}). "
            "Choose a new or empty folder."
        )
