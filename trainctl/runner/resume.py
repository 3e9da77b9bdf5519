"""From `trainctl resume RUN [key=value ...]` to the config to train."""

from pathlib import Path

from trainctl.config import overrides
from trainctl.config.compose import recompose
from trainctl.config.groups import Config
from trainctl.config.trust import admit
from trainctl.config.validate import validate
from trainctl.core.schema import absolute
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import find, origin_of, read_config
from trainctl.storage.run import is_run, read_summary, same_folder, store_of
from trainctl.storage.store import Store, open_store
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


def resumed_config(run: str, arguments: list[str], trust: bool) -> tuple[Config, str | None]:
    """The validated config, and the checkpoint to start from if the run is not to go on in its own folder.

    Going on from an earlier checkpoint would overwrite what came after it, so that starts a new run.
    """
    run = run.removeprefix("file://")
    found, checkpoint = find(run), None
    if "://" not in run and is_run(absolute(run)):
        folder: Path | None = absolute(run)
    else:
        checkpoint = _newest_full(found, run)
        folder = _own_folder(checkpoint)
    stored = read_config(folder) if folder else checkpoint.config  # type: ignore[union-attr]
    admit(stored, origin_of(folder or run), trust)

    start = {**stored, "output_dir": str(folder) if folder else None}
    if not Path(str(stored.get("project_dir"))).is_dir():
        start["project_dir"] = str(Path.cwd())
    composed = recompose(start, arguments)
    config = composed.config
    validate(config, composed.invented)
    for note in composed.notes:
        log.info(note)
    if folder and config["output_dir"] and same_folder(Path(config["output_dir"]), folder):
        return config, None
    if "checkpoint.dir" not in (overrides.split(argument)[1] for argument in arguments):
        # Checkpoints that have outlived their run's folder carry on where they are. A branch keeps its own.
        config["checkpoint"]["dir"] = found.location if isinstance(found, Store) and not folder else None
    checkpoint = checkpoint or _newest_full(found, run)
    if config["output_dir"] and (read_summary(Path(config["output_dir"])) or {}).get("run_id") == checkpoint.run_id:
        raise InputError(f"Going on from {checkpoint.location} starts a new run, which needs a new 'output_dir'.")
    if not checkpoint.full:
        raise InputError(f"{checkpoint.location} holds weights only. To train on from them, use load_weights.")
    return config, checkpoint.location


def _newest_full(found: Store | Checkpoint, run: str) -> Checkpoint:
    if checkpoint := found if isinstance(found, Checkpoint) else found.newest(lambda checkpoint: checkpoint.full):
        return checkpoint
    raise InputError(f"{run} has no sound checkpoint with training state.")


def _own_folder(checkpoint: Checkpoint) -> Path | None:
    """The folder of the run whose newest sound checkpoint this is, if that folder is here."""
    parent = checkpoint.location.rpartition("/")[0]
    places = [checkpoint.path.parent.parent, checkpoint.config.get("output_dir")]
    places.append((open_store(parent).owner() or {}).get("output_dir"))
    for folder in (Path(place) for place in places if isinstance(place, str | Path)):
        if (read_summary(folder) or {}).get("run_id") == checkpoint.run_id:
            store = store_of(folder, read_config(folder))
            if store.location == parent and checkpoint.name in (names := store.names()):
                newest = checkpoint if names[-1] == checkpoint.name else store.newest()
                return folder if newest and newest.name == checkpoint.name else None
    return None
