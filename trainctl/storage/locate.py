"""Finding the checkpoint that a command's RUN argument names."""

from pathlib import Path
from typing import Any

from trainctl.core.schema import absolute
from trainctl.storage.checkpoint import MANIFEST, Checkpoint, Damaged
from trainctl.storage.files import from_yaml, reachable
from trainctl.storage.results import ENDED, monitored_metrics, read_trials, winner
from trainctl.storage.run import CONFIG, is_run, read_summary, store_of
from trainctl.storage.store import Store, checkpoint_name, is_checkpoint_name, open_store
from trainctl.storage.sweep import is_sweep, read_record
from trainctl.utils.commands import command, display_path
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log
from trainctl.utils.text import plural, printable


def read_config(folder: Path) -> dict[str, Any]:
    """Return the run's config, or if that is lost its newest checkpoint's copy."""
    if (folder / CONFIG).exists():
        config = from_yaml(folder / CONFIG)
    elif newest := store_of(folder, {}).newest():
        config = newest.config
    else:
        raise InputError(f"The run in {folder} never started. Repeat its `trainctl fit` command.")
    saving = config.get("checkpoint", {})
    origin = config.get("output_dir")
    if not isinstance(saving, dict) or not isinstance(saving.get("dir"), str | None):
        raise InputError(f"{folder / CONFIG}: 'checkpoint' must be a group of keys, whose 'dir' is a path or null.")
    if saving.get("dir") and isinstance(origin, str) and Path(saving["dir"]).is_relative_to(origin):
        saving["dir"] = str(folder / Path(saving["dir"]).relative_to(origin))  # it has moved along with the run
    return config


def find(run: str | Path) -> Store | Checkpoint:
    """Return the checkpoint that `run` names, or the store of the run or checkpoint folder that it names.

    A sweep's folder stands for its winner.
    """
    run = winner_if_sweep(str(run).removeprefix("file://"))
    if "://" in run:
        parent, _, name = run.rstrip("/").rpartition("/")
        if not is_checkpoint_name(name):
            return open_store(run)
        store = open_store(parent)
        if name not in store.names():
            _list_kept(run, store)
        return store.open(name)
    path = absolute(reachable(run))
    if not path.is_dir():
        refuse_missing_checkpoint(path)
        raise InputError(f"{run} is not a folder. Give a run's folder or one of its checkpoints; see `trainctl runs`.")
    if is_run(path):
        read_summary(path)
        return store_of(path, read_config(path))
    if (path / MANIFEST).exists() or is_checkpoint_name(path.name):
        return Checkpoint.open(path)
    store = open_store(path)
    if store.names():
        return store
    inside = sorted(str(Path(run, summary.parent.name)) for summary in path.glob("*/summary.json"))
    hint = f" The newest runs inside it: {abridge(reversed(inside), 3)}." if inside else ""
    raise InputError(f"{run} is neither a run nor a checkpoint.{hint}")


def winner_if_sweep(run: str) -> str:
    """Return the folder of the winning trial if `run` is a sweep's folder, and otherwise `run`."""
    folder = absolute(run.removeprefix("file://"))
    if not is_sweep(folder):
        return run
    results = read_trials(folder, read_record(folder))
    best = winner(results)
    if best is None:
        metrics = monitored_metrics(results)
        if len(metrics) > 1:
            reason = f"its trials monitor different metrics ({abridge(metrics)})"
        else:
            reason = "no trial has finished with a score"
        listing = command("compare", run)
        raise InputError(f"The sweep {run} has no winner, as {reason}. Name one of the trials in: {listing}")
    winning = display_path(best.folder)
    log.info(printable(f"The sweep's winner is {winning}, with {best.metric} {best.best:.4g}."))
    if unfinished := [result for result in results if result.status not in ENDED]:
        log.warning(f"That leaves out {plural(len(unfinished), 'unfinished trial')} of {len(results):,}.")
    return winning


def refuse_missing_checkpoint(path: Path) -> None:
    """If `path`, which does not exist, is named like a checkpoint, raise an `InputError` that lists those kept."""
    if not path.name.startswith("step-"):
        return
    _list_kept(display_path(path), open_store(path.parent))
    for folder in path.parents[:2]:
        if is_run(folder):
            _list_kept(display_path(path), store_of(folder, read_config(folder)))


def _list_kept(missing: str, store: Store) -> None:
    """Raise an `InputError` that lists the store's checkpoints, newest first, if it has any."""
    if names := store.names():
        location = store.location if "://" in store.location else display_path(Path(store.location))
        raise InputError(
            f"There is no checkpoint {missing}. Those kept in {location} are {abridge(reversed(names))}.\n"
            "A run keeps its newest and its best. Train with checkpoint.keep=null to keep all that it saves."
        )


def origin_of(run: str | Path) -> Path | None:
    """Return the local folder that came with `run`: the whole run, if `run` is one of its checkpoints."""
    run = str(run).removeprefix("file://")
    if "://" in run:
        return None
    path = absolute(run)
    return next((folder for folder in (path, *path.parents[:2]) if is_run(folder)), path)


def best_checkpoint(run: str | Path) -> Checkpoint:
    """Return the run's best checkpoint, or its last if no valid metric ranks them.

    If `run` names a checkpoint, that one is returned.
    """
    source = find(run)
    if isinstance(source, Checkpoint):
        return source
    last = source.newest()
    if last is None:
        raise InputError(f"{run} has no valid checkpoint.")
    scores = last.progress["ranking"]["scores"]
    if last.info.val_is_test and str(last.progress["ranking"]["metric"]).startswith("val"):
        if last.format == 1 and scores and scores[0][1] != last.step:
            log.warning("An earlier trainctl picked this run's best checkpoint by the test split. The last is used.")
        return last
    for _, step in scores:
        try:
            return last if step == last.step else source.open(checkpoint_name(step))
        except Damaged as damage:
            log.warning(f"{damage} The next best is used.")
    return last
