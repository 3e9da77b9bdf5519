"""Whether a run may go on from a checkpoint, with the settings and the data that it has now."""

from trainctl.config import changes
from trainctl.config.groups import Config
from trainctl.core.errors import InputError
from trainctl.core.info import DataInfo
from trainctl.core.messages import log
from trainctl.core.settings import Settings
from trainctl.engine.session import Session
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.run import store_of


def review(config: Config, settings: Settings, session: Session, checkpoint: Checkpoint, stored: Config) -> bool:
    """Show how `config` differs from `stored`, the checkpoint's, and say whether there is anything left to do."""
    found, branch = changes.differences(stored, config), checkpoint.run_id != session.run_id
    # Checkpoints may be moved, as long as the config then leads to them.
    followed = store_of(session.folder, config).location == session.store.location
    judged = [change for change in found if not (followed and change.under("checkpoint.dir"))]
    changes.refuse_fixed(judged, stored, config, branch)
    finished = session.status == "finished" and checkpoint.progress["done"] and not branch
    if finished and not checkpoint.extended_by(settings.max_duration):
        if idle := [change for change in judged if not change.under(*changes.HARMLESS)]:
            raise InputError(
                f"The run in {session.folder} is finished, so these changes would do nothing:\n"
                + "".join(f"  {change}\n" for change in idle)
                + "Raise 'max_duration' to train on, or start a new run with another 'output_dir'."
            )
        log.info(f"The run is already finished, at step {checkpoint.step}. Raise max_duration to train on.")
        for change in judged:
            log.info(f"  nothing left for {change}")
        return False
    log.info(f"{'Branching' if branch else 'Resuming'} from {checkpoint.location}")
    _show(found)
    return True


def review_restart(config: Config, stored: Config) -> None:
    """A run that never saved begins again, so any setting may change."""
    log.info("The run had saved nothing, so it starts from the beginning.")
    _show(changes.differences(stored, config))


def require_same_data(before: DataInfo, now: DataInfo) -> None:
    if now.classes is not None and before.classes != now.classes:
        raise InputError("The data's classes have changed since the checkpoint, so the run cannot go on.")
    if before.sizes.get("train") != now.sizes.get("train"):
        raise InputError(
            f"The training split had {before.sizes.get('train')} samples and now has {now.sizes.get('train')}, "
            "so the run cannot go on. Put the data back, or start a new run."
        )
    if before.fingerprint != now.fingerprint:
        raise InputError("The training samples have changed since the checkpoint. Put them back, or start a new run.")


def _show(found: list[changes.Change]) -> None:
    for change in found:
        log.info(f"  changed {change}")
