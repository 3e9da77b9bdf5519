"""Training a config on one rank: as a new run, resuming its folder, or branching from a checkpoint."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainctl.config.build import build_job
from trainctl.config.compose import recompose
from trainctl.config.groups import Config, flatten
from trainctl.config.trust import untrusted
from trainctl.config.validate import check_settings
from trainctl.core.hooks import Callback
from trainctl.distributed.strategy import Strategy
from trainctl.engine.loop import fit
from trainctl.engine.run_context import RunContext, opened
from trainctl.runner.data_changes import current_data
from trainctl.runner.history import remember_run
from trainctl.runner.observers import add_observers
from trainctl.runner.resources import connect_algorithms
from trainctl.runner.resume_checks import review, review_data, review_restart
from trainctl.runtime import signals
from trainctl.runtime.attempt import Attempt
from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.locate import read_config
from trainctl.storage.run import read_summary, what_is_saved
from trainctl.utils.commands import command
from trainctl.utils.errors import OutOfTime, RunError, Stopped, abridge
from trainctl.utils.messages import log
from trainctl.utils.secrets import OWN_PREFIX


def train_rank(
    config: Config,
    strategy: Strategy,
    branch_from: str | None = None,
    callbacks: Mapping[str, Callback] | None = None,
    attempt: Attempt | None = None,
) -> dict[str, Any]:
    """Run this rank's part of a validated job, and return the run's summary.

    Args:
        config: The job. Its `output_dir` is filled in.
        strategy: This rank's device and process group.
        branch_from: A checkpoint of another run to start from.
        callbacks: Callbacks that are not part of the config, such as a search's pruner, by name.
        attempt: What `time_limit` counts from. By default it begins when the run's folder is opened.
    """
    with signals.watching(quiet=strategy.rank > 0):
        with ExitStack() as stack:
            # A signal is deferred until after the review, since only settings that pass it may be stored for a resume.
            with signals.deferred():
                context = stack.enter_context(opened(config, strategy, branch_from))
                context.attempt = attempt or context.attempt
                checkpoint = context.resume_point()
                work_left = _review(config, context, checkpoint)
                stack.push(lambda kind, error, traceback: _on_stop(config, context, error))
            if work_left:
                if context.run:
                    remember_run(context.folder)
                _train(config, context, checkpoint, callbacks or {})
        return strategy.run_on_rank_zero(lambda: read_summary(context.folder) or {})


def _resume_command(config: Config) -> str:
    folder = Path(config["output_dir"])
    return command("resume", folder, *(["--trust"] if untrusted(config, folder) else []))


def _review(config: Config, context: RunContext, checkpoint: Checkpoint | None) -> bool:
    """Check the config against what the run has stored, and return whether there is anything left to train."""
    if checkpoint is not None:
        settings = check_settings(config)
        data = partial(current_data, config, settings.seed, context.strategy, checkpoint.info)
        return review(config, settings, context, checkpoint, recompose(checkpoint.config, []).config, data)
    if context.run and context.status:
        review_restart(config, recompose(read_config(context.folder), []).config)
    return True


def _train(
    config: Config, context: RunContext, checkpoint: Checkpoint | None, callbacks: Mapping[str, Callback]
) -> None:
    try:
        context.stop_if_signalled()
        job = build_job(config, check_settings(config), context.strategy, checkpoint.info if checkpoint else None)
        review_data(checkpoint.info if checkpoint else None, job.data.info)
        connect_algorithms(job.algorithms, job.data)
        job.callbacks |= callbacks
        add_observers(job, context.strategy)
        fit(job, context, checkpoint)
    except Exception:
        # At start-up a signal interrupts whatever is running, and a library may report that as an error of its own.
        if signals.received() and not context.begun:
            raise Stopped(signals.received()) from None
        raise


def _on_stop(config: Config, context: RunContext, error: BaseException | None) -> None:
    """If the run was stopped, make sure that its config is stored, and log the command that resumes it."""
    if isinstance(error, Stopped) and context.run:
        if not context.begun:
            with suppress(RunError):
                context.run.write_config(config)
        heading = f"Stopped at time_limit={error.limit}" if isinstance(error, OutOfTime) else "Stopped"
        log.info(f"{heading}. {what_is_saved(context.run.summary)} To go on:\n  {_resume_command(config)}")
        if secret_keys := [key for key, value in flatten(config).items() if OWN_PREFIX in str(value)]:
            log.info(f"No secret is stored, so add {abridge(f'{key}=...' for key in secret_keys)} to that.")
