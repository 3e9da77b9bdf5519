"""Opening a sweep's folder for writing, and checking that more trials may be added to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainctl.config.compose import recompose
from trainctl.config.groups import TARGET
from trainctl.core.info import DataInfo
from trainctl.runtime import signals
from trainctl.storage.files import cause
from trainctl.storage.run import (
    LOCK,
    SWEEP_LOCK,
    FolderLock,
    default_parent,
    is_run,
    new_folder,
    read_summary,
    refuse_links,
    store_of,
)
from trainctl.storage.sources import changed_sources
from trainctl.storage.sweep import LOGS, SweepRecord, Trial, is_sweep, read_record, trial_config
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log, only_warnings

_IGNORED_FILES = {SWEEP_LOCK, ".sweep.json.partial", ".DS_Store", "Thumbs.db", "lost+found"}
_COMMANDS = {"grid": "`trainctl fit -m`", "tune": "`trainctl tune`"}


@contextmanager
def open_sweep(path: Path | None, name: str, new_record: SweepRecord) -> Iterator[tuple[Path, SweepRecord]]:
    """Lock a sweep's folder for this process, and yield the folder and its record.

    Inside the block a stop signal is only recorded, since trials may need to save.

    Args:
        path: The folder, or None for a new one.
        name: The job's name, which decides where a new folder goes.
        new_record: The record to store if the folder has none.
    """
    with signals.watching(), signals.deferred():
        folder = path or new_folder(default_parent(name))
        try:
            _require_sweep_or_empty(folder)
            folder.mkdir(parents=True, exist_ok=True)
            refuse_links(folder)
            lock = FolderLock(folder / SWEEP_LOCK)
        except OSError as error:
            raise InputError(f"Cannot write to 'output_dir' {folder}: {cause(error)}.") from None
        try:
            if not is_sweep(folder):
                new_record.save(folder)
            record = read_record(folder)
            if record.kind != new_record.kind:
                raise InputError(f"{folder} holds a sweep by {_COMMANDS[record.kind]}. Choose another 'output_dir'.")
            (folder / LOGS).mkdir(exist_ok=True)
            # A launcher's jobs can outlive the command that submitted them. Taking a running trial's lock raises.
            for trial in record.trials:
                if (folder / trial.name / LOCK).exists():
                    FolderLock(folder / trial.name / LOCK).release()
            yield folder, record
        finally:
            lock.release()


def refuse_stale_trials(folder: Path, trials: list[Trial], project: Path) -> None:
    """Raise `InputError` if the data has changed since a trial finished, and warn if the project's code has.

    The old scores would otherwise be ranked with those of trials on different data.
    """
    started = [trial for trial in trials if is_run(folder / trial.name)]
    summaries = {trial.name: read_summary(folder / trial.name) or {} for trial in started}
    finished = [trial for trial in started if summaries[trial.name].get("status") == "finished"]
    if not finished:
        return

    import torch

    from trainctl.distributed.strategy import Strategy
    from trainctl.runner.data_changes import current_data, require_same_data

    current: dict[str, DataInfo | None] = {}  # trials with the same data share one reading of it
    for trial in finished:
        config = recompose(trial_config(folder, trial), []).config
        before = store_of(folder / trial.name, config).newest_info()
        if before is None:
            continue
        cache_key = repr([config["data"], config["task"].get(TARGET), config["seed"], before.preprocessing])
        if cache_key not in current:
            with only_warnings():
                current[cache_key] = current_data(config, config["seed"], Strategy(torch.device("cpu")), before)
        now = current[cache_key]
        if now is not None:
            try:
                require_same_data(before, now, finished=True)
            except InputError as error:
                raise InputError(f"{folder / trial.name}: {error}") from None
    edited: set[str] = set()
    for summary in summaries.values():
        edited.update(changed_sources(summary.get("code") or {}, project))
    if edited:
        log.warning(f"The finished trials are from before {abridge(sorted(edited))} changed.")


def _require_sweep_or_empty(folder: Path) -> None:
    if is_run(folder):
        raise InputError(f"'output_dir' {folder} holds a single run, not a sweep. Choose a new or empty folder.")
    if is_sweep(folder):
        read_record(folder)  # raises if it is damaged or from a newer version
    elif folder.exists():
        others = sorted({item.name for item in folder.iterdir()} - _IGNORED_FILES)
        if others:
            raise InputError(
                f"'output_dir' {folder} is not a sweep, and holds other things ({abridge(others, 3)}). "
                "Choose a new or empty folder."
            )
