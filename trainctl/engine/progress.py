"""What has been logged, evaluated and saved so far, which the training loop needs in order to do each once."""

from dataclasses import dataclass

from trainctl.storage.checkpoint import Checkpoint
from trainctl.storage.store import checkpoint_name


@dataclass
class Progress:
    """The loop's bookkeeping, the same on every rank. The counts of steps and samples are in `Clock`."""

    done: bool = False
    """Whether all ranks know that the current step is the last."""
    eval_done: bool = True
    """False if the run was restored at a step whose evaluation is still due."""
    logged_step: int = 0
    """The last step that was logged before this process started."""
    evaluated_step: int = 0
    """The last step that was evaluated, or 0."""
    last_checkpoint: str | None = None
    """The name of this run's newest checkpoint."""
    resumable_step: int = 0
    """The newest step that has a full checkpoint in this run, and that a resume would therefore not repeat."""
    needs_resave: bool = False
    """Whether the restored step must be saved again before training continues."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, is_branch: bool, done: bool) -> "Progress":
        """Return the progress of a run that has just been restored.

        Args:
            checkpoint: The restored checkpoint.
            is_branch: Whether another run wrote it, so that this run has no checkpoint of its own yet.
            done: Whether its step is the last one under the current config.
        """
        step = checkpoint.step
        was_interrupted = not checkpoint.progress["scored"]  # saved because a signal stopped its evaluation
        was_evaluated = checkpoint.progress["evaluated"]
        was_done = checkpoint.progress["done"]

        progress = cls(done=done)
        progress.logged_step = step - 1 if was_interrupted else step
        progress.evaluated_step = step if was_evaluated else 0
        if not is_branch:
            progress.last_checkpoint = checkpoint.name
            progress.resumable_step = step if checkpoint.full else 0

        # A shorter max_duration can turn any step into the last one, which is always evaluated.
        lacks_final_evaluation = done and not was_evaluated
        if was_interrupted or lacks_final_evaluation:
            progress.eval_done = False  # the loop evaluates the step first, and saves it then
        else:
            is_saved_in_this_run = progress.last_checkpoint == checkpoint_name(step)
            became_last_step = done and not was_done
            progress.needs_resave = became_last_step or not is_saved_in_this_run
        return progress

    def can_resume_from(self, step: int) -> bool:
        """Return whether the newest full checkpoint is that of `step`, so that stopping there loses nothing."""
        return self.resumable_step == step

    @property
    def restored_weights_only(self) -> bool:
        """Whether the run was restored from a checkpoint of its own that has no training state."""
        return self.last_checkpoint is not None and self.resumable_step == 0

    def record_save(self, name: str, step: int, full: bool) -> None:
        self.last_checkpoint = name
        if full:
            self.resumable_step = step
