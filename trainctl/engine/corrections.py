"""Telling the user of a format-1 run where it is treated differently from how it was trained.

Format 1 was written by a release with known bugs. A run that one of them affected gets the right behaviour when it is
resumed or evaluated, so its numbers can differ from those that it logged. An affected task or algorithm says how in its
attribute `differs_from_format_1`.
"""

from collections.abc import Iterator

from trainctl.engine.setup import PreparedJob
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.messages import log


def announce_corrections(checkpoint: Checkpoint, prepared: PreparedJob, coupled: bool, resuming: bool) -> None:
    """Log a line for each bug that affected the run.

    Args:
        checkpoint: What is resumed or evaluated.
        prepared: Its job.
        coupled: Whether the loss is not a sum over samples.
        resuming: Whether training continues, so that differences in the updates matter too.
    """
    if checkpoint.format > 1:
        return
    differences = list(_in_evaluation(prepared, coupled))
    if resuming:
        differences += _in_training(prepared, coupled)
    for difference in differences:
        log.warning(f"This run was made by an earlier trainctl. {difference}")


def _in_training(prepared: PreparedJob, coupled: bool) -> Iterator[str]:
    state = prepared.state
    if coupled and (state.microbatch_size is not None or prepared.strategy.size > 1):
        yield "It took the loss of each microbatch and device apart. From here on the loss is that of the whole step."
    if not state.stacked_batches and state.microbatch_size is not None:
        yield "It cut batches into microbatches by guessing. From here on each sample keeps its own targets."
    if prepared.held_in_eval:
        yield "It trained with every module in training mode. From here on those in evaluation mode stay in it."
    for algorithm in prepared.job.algorithms.values():
        if difference := getattr(algorithm, "differs_from_format_1", None):
            yield difference


def _in_evaluation(prepared: PreparedJob, coupled: bool) -> Iterator[str]:
    state = prepared.state
    if coupled and (state.settings.eval_batch_size or state.microbatch_size or prepared.strategy.size > 1):
        yield "Its validation loss depended on the size of a pass. It is now taken on groups of 'batch_size' samples."
    if difference := getattr(state.task, "differs_from_format_1", None):
        yield difference
