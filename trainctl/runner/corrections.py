"""Tells the user of a format-1 run where it is treated differently from how it was trained.

Format 1 was written by a release with known faults. A run that one of them touched gets the right behaviour when it
is resumed or scored, so its numbers can differ from those that it logged.
"""

from collections.abc import Callable

from trainctl.core.messages import log
from trainctl.engine.job import Job
from trainctl.storage.checkpoint import Checkpoint

Correction = Callable[[Checkpoint, Job], str | None]
"""Returns a sentence that says what differs, or None if the fault did not touch the run."""

_IN_TRAINING: tuple[Correction, ...] = ()
"""These change the updates, so they matter only to a resume."""
_IN_SCORING: tuple[Correction, ...] = ()
"""These change the scores, so they matter to a resume and to `eval`."""


def announce_corrections(checkpoint: Checkpoint, job: Job, resuming: bool) -> None:
    """Log a line for each fault that touched the run. `job` is built, but its weights are not yet restored."""
    if checkpoint.format > 1:
        return
    corrections = (*_IN_TRAINING, *_IN_SCORING) if resuming else _IN_SCORING
    for correction in corrections:
        if difference := correction(checkpoint, job):
            log.warning(f"This run was made by an earlier trainctl. {difference}")
