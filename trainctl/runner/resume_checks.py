"""Whether a run may go on from a checkpoint, with the settings and the data that it has now."""

from collections.abc import Callable
from pathlib import Path

from trainctl.config import changes
from trainctl.config.groups import Config
from trainctl.core.info import DataInfo
from trainctl.core.settings import Settings
from trainctl.data.splits.names import copies_lines
from trainctl.engine.run_context import RunContext
from trainctl.runner.data_changes import require_same_data
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.run import store_of
from trainctl.storage.sources import changed_sources
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log
from trainctl.utils.text import printable


def review(
    config: Config,
    settings: Settings,
    context: RunContext,
    checkpoint: Checkpoint,
    stored: Config,
    data: Callable[[], DataInfo | None],
) -> bool:
    """Show how the job differs from the checkpoint's, and say whether there is anything left to do.

    Args:
        config: The job's.
        settings: The job's.
        session: The run's open folder.
        checkpoint: Where the run stands.
        stored: The checkpoint's config, with the defaults of any newer keys.
        data: Describes the data as it is now. It is called only for a run that is finished.
    """
    found, branch = changes.differences(stored, config), checkpoint.run_id != context.run_id
    # Checkpoints may be moved, as long as the config then leads to them.
    followed = store_of(context.folder, config).location == context.store.location
    judged = [change for change in found if not (followed and change.under("checkpoint.dir"))]
    changes.refuse_fixed(judged, stored, config, branch)
    finished = context.status == "finished" and checkpoint.progress["done"] and not branch
    if finished and not checkpoint.extended_by(settings.max_duration):
        if idle := [change for change in judged if not change.under(*changes.HARMLESS)]:
            raise InputError(
                f"The run in {context.folder} is finished, so these changes would do nothing:\n"
                + "".join(f"  {change}\n" for change in idle)
                + "Raise 'max_duration' to train on, or start a new run with another 'output_dir'."
            )
        if (now := data()) is not None:
            require_same_data(checkpoint.info, now, finished=True)
        log.info(f"The run is already finished, at step {checkpoint.step}. Raise max_duration to train on.")
        for change in judged:
            log.info(f"  nothing left for {change}")
        if edited := edited_code(config, checkpoint):
            log.warning(f"Its results are from before {abridge(edited)} changed. To train anew, change 'output_dir'.")
        return False
    log.info(f"{'Branching' if branch else 'Resuming'} from {checkpoint.location}")
    _show(found)
    for name in edited_code(config, checkpoint):
        log.info(f"  changed {name}")
    return True


def review_restart(config: Config, stored: Config) -> None:
    """A run that never saved begins again, so any setting may change."""
    log.info("The run had saved nothing, so it starts from the beginning.")
    _show(changes.differences(stored, config))


def review_data(before: DataInfo | None, now: DataInfo) -> None:
    """Refuse data that differs from the checkpoint's, if there is one, and name what would flatter a score."""
    if before is not None:
        require_same_data(before, now)
    for line in copies_lines(now):
        log.warning(line)


def edited_code(config: Config, checkpoint: Checkpoint) -> list[str]:
    """The project's modules that have changed since the checkpoint."""
    project = Path(config.get("project_dir") or Path.cwd())
    return [printable(name) for name in changed_sources(checkpoint.progress.get("code", {}), project)]


def _show(found: list[changes.Change]) -> None:
    for change in found:
        log.info(f"  changed {change}")
