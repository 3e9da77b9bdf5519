"""From `trainctl resume RUN [key=value ...]` to the config to train."""

from pathlib import Path

from trainctl.config import overrides
from trainctl.config.compose import recompose
from trainctl.config.groups import Config
from trainctl.config.trust import require_trusted
from trainctl.config.validate import validate
from trainctl.core.schema import absolute
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import find, origin_of, read_config
from trainctl.storage.run import is_run, read_summary, same_folder, store_of
from trainctl.storage.store import Store, open_store
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


def resumed_config(run: str, arguments: list[str], trust: bool) -> tuple[Config, str | None]:
    """Build the config with which a run is resumed.

    Resuming from an earlier checkpoint would overwrite what came after it, so that branches into a new run.

    Args:
        run: A run's folder, a checkpoint, or a folder or URL that holds checkpoints.
        arguments: Overrides to apply to the stored config.
        trust: Whether the stored config may name code that is not otherwise trusted.

    Returns:
        The validated config, and the checkpoint to branch from, which is None if the run continues in its own folder.
    """
    run = run.removeprefix("file://")
    source = find(run)
    checkpoint = None
    if "://" not in run and is_run(absolute(run)):
        folder: Path | None = absolute(run)
    else:
        checkpoint = _newest_full_checkpoint(source, run)
        folder = _run_folder_of(checkpoint)
    stored = read_config(folder) if folder else checkpoint.config  # type: ignore[union-attr]
    require_trusted(stored, origin_of(folder or run), trust)

    base = {**stored, "output_dir": str(folder) if folder else None}
    if not Path(str(stored.get("project_dir"))).is_dir():
        base["project_dir"] = str(Path.cwd())
    composed = recompose(base, arguments)
    config = composed.config
    validate(config, composed.invented)
    for note in composed.notes:
        log.info(note)
    if folder and config["output_dir"] and same_folder(Path(config["output_dir"]), folder):
        return config, None

    if "checkpoint.dir" not in (overrides.split(argument)[1] for argument in arguments):
        # Checkpoints that have outlived their run's folder continue where they are. A branch keeps its own.
        config["checkpoint"]["dir"] = source.location if isinstance(source, Store) and not folder else None
    checkpoint = checkpoint or _newest_full_checkpoint(source, run)
    if config["output_dir"] and (read_summary(Path(config["output_dir"])) or {}).get("run_id") == checkpoint.run_id:
        raise InputError(f"Going on from {checkpoint.location} starts a new run, which needs a new 'output_dir'.")
    if not checkpoint.full:
        raise InputError(f"{checkpoint.location} holds weights only. To train on from them, use load_weights.")
    return config, checkpoint.location


def _newest_full_checkpoint(source: Store | Checkpoint, run: str) -> Checkpoint:
    """Return `source` if it is a checkpoint, and otherwise its newest checkpoint with training state."""
    if isinstance(source, Checkpoint):
        return source
    if checkpoint := source.newest(lambda checkpoint: checkpoint.full):
        return checkpoint
    raise InputError(f"{run} has no valid checkpoint with training state.")


def _run_folder_of(checkpoint: Checkpoint) -> Path | None:
    """Return the checkpoint's run folder, if that is on this machine and has no newer valid checkpoint."""
    parent = checkpoint.location.rpartition("/")[0]
    candidates = [
        checkpoint.path.parent.parent,
        checkpoint.config.get("output_dir"),
        (open_store(parent).owner() or {}).get("output_dir"),
    ]
    for folder in (Path(candidate) for candidate in candidates if isinstance(candidate, str | Path)):
        if (read_summary(folder) or {}).get("run_id") != checkpoint.run_id:
            continue
        store = store_of(folder, read_config(folder))
        if store.location != parent:
            continue
        names = store.names()
        if checkpoint.name in names:
            newest = checkpoint if names[-1] == checkpoint.name else store.newest()
            return folder if newest and newest.name == checkpoint.name else None
    return None
