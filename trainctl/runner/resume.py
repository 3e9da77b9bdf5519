"""From `trainctl resume RUN [key=value ...]` to the config to train."""

from pathlib import Path

from trainctl.config.compose import recompose
from trainctl.config.groups import Config
from trainctl.config.trust import admit
from trainctl.config.validate import validate
from trainctl.core.errors import InputError
from trainctl.core.schema import absolute
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import find, origin_of, read_config
from trainctl.storage.run import is_run, read_summary, store_of
from trainctl.storage.store import Store


def resumed_config(run: str, arguments: list[str], trust: bool) -> tuple[Config, str | None]:
    """The validated config, and the checkpoint to branch from if the run is not to go on in its own folder.

    Going on from an earlier checkpoint would overwrite what came after it, so that starts a new run.
    """
    found = find(run)
    folder = absolute(run) if "://" not in run and is_run(absolute(run)) else None
    checkpoint = None
    if folder is None:
        checkpoint = _newest_full(found, run)
        folder = _own_folder(checkpoint)
    stored = read_config(folder) if folder else checkpoint.config  # type: ignore[union-attr]
    admit(stored, origin_of(run), trust)

    start = {**stored, "output_dir": str(folder) if folder else None}
    composed = recompose(start, arguments)
    config = composed.config
    validate(config, composed.invented)
    if folder and config["output_dir"] == str(folder):
        return config, None
    if config["checkpoint"]["dir"] == stored.get("checkpoint", {}).get("dir"):
        config["checkpoint"]["dir"] = None
    checkpoint = checkpoint or _newest_full(found, run)
    if not checkpoint.full:
        raise InputError(f"{checkpoint.location} holds weights only. To train on from them, use load_weights.")
    return config, checkpoint.location


def _newest_full(found: Store | Checkpoint, run: str) -> Checkpoint:
    if checkpoint := found if isinstance(found, Checkpoint) else found.newest(lambda checkpoint: checkpoint.full):
        return checkpoint
    raise InputError(f"{run} has no sound checkpoint with training state.")


def _own_folder(checkpoint: Checkpoint) -> Path | None:
    """The folder of the run whose newest checkpoint this is, if that folder is here."""
    for folder in (checkpoint.path.parent.parent, Path(checkpoint.config.get("output_dir") or checkpoint.path)):
        if (read_summary(folder) or {}).get("run_id") == checkpoint.run_id:
            store = store_of(folder, read_config(folder))
            if [store.where(name) for name in store.names()[-1:]] == [checkpoint.location]:
                return folder
    return None
