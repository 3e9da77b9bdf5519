"""Checking that a run may resume from a checkpoint, with the settings and the data that it has now."""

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
from trainctl.storage.run import RunFolder, labels_of, store_of
from trainctl.storage.sources import changed_sources
from trainctl.utils.commands import display_path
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
    """Log how the job differs from the checkpoint's, and return whether there is anything left to train.

    A change that the run cannot take raises `InputError`.

    Args:
        config: The job's config.
        settings: The job's validated settings.
        context: The run's open folder.
        checkpoint: The checkpoint to resume or branch from.
        stored: The checkpoint's config, with the defaults of any newer keys.
        data: Describes the data as it is now. It is called only for a run that is finished.
    """
    differences = changes.differences(stored, config)
    branch = checkpoint.run_id != context.run_id
    # Checkpoints may be moved, as long as the config then leads to them.
    same_store = store_of(context.folder, config).location == context.store.location
    to_check = [change for change in differences if not (same_store and change.under("checkpoint.dir"))]
    weights = checkpoint.location if branch else display_path(context.folder)
    changes.refuse_fixed(to_check, stored, config, weights, branch)
    finished = context.status == "finished" and checkpoint.progress["done"] and not branch
    if finished and not checkpoint.extended_by(settings.max_duration):
        if ineffective := [change for change in to_check if not change.under(*changes.SPEED_KEYS)]:
            listed = "".join(f"  {change}\n" for change in ineffective)
            raise InputError(
                f"The run in {context.folder} is finished, so these changes would do nothing:\n{listed}"
                "Raise 'max_duration' to train on, or start a new run with another 'output_dir'."
            )
        now = data()
        if now is not None:
            require_same_data(checkpoint.info, now, finished=True)
        log.info(f"The run is already finished, at step {checkpoint.step}. Raise max_duration to train on.")
        for change in to_check:
            if not change.under(*changes.LABEL_KEYS):
                log.info(f"  nothing left for {change}")
        if context.run:
            relabel(context.run, config)
        if edited := _edited_code(config, checkpoint):
            log.warning(f"Its results are from before {abridge(edited)} changed. To train anew, change 'output_dir'.")
        return False
    log.info(f"{'Branching' if branch else 'Resuming'} from {checkpoint.location}")
    _log_changes(differences)
    for name in _edited_code(config, checkpoint):
        log.info(f"  changed {name}")
    if not branch and any(change.under("task.loss") for change in differences):
        log.warning(
            "The loss is now on another scale. If it decides which checkpoint is best, an earlier one may stay the "
            "best. With another 'output_dir', a branch ranks its own."
        )
    return True


def relabel(run: RunFolder, config: Config) -> None:
    """Give a run that is not training the `tags` and `note` of `config`, and log what that changes."""
    before = labels_of(run.summary)
    after = labels_of(config)
    changed = [changes.Change(key, before[key], after[key]) for key in changes.LABEL_KEYS if before[key] != after[key]]
    if changed:
        run.relabel(config)
        _log_changes(changed)


def review_restart(config: Config, stored: Config) -> None:
    """Log the changes to a run that never saved. It starts again, so any setting may change."""
    log.info("The run had saved nothing, so it starts from the beginning.")
    _log_changes(changes.differences(stored, config))


def review_data(before: DataInfo | None, now: DataInfo) -> None:
    """Raise if the data differs from the checkpoint's, and warn of duplicates that would inflate a metric."""
    if before is not None:
        require_same_data(before, now)
    for line in copies_lines(now):
        log.warning(line)


def _edited_code(config: Config, checkpoint: Checkpoint) -> list[str]:
    """Return the project's modules that have changed since the checkpoint."""
    project = Path(config.get("project_dir") or Path.cwd())
    return [printable(name) for name in changed_sources(checkpoint.progress.get("code", {}), project)]


def _log_changes(differences: list[changes.Change]) -> None:
    for change in differences:
        log.info(f"  changed {printable(change)}")
