"""The training loop. `TrainLoop.run` is the outline, and the methods below it follow in the order of a run."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from trainctl.core.clock import Every
from trainctl.core.hooks import Algorithm, Callback, overriding
from trainctl.core.modes import set_training_mode
from trainctl.core.ranking import Score
from trainctl.core.state import State
from trainctl.engine.checkpoint.state import CheckpointState
from trainctl.engine.checkpoint.writer import AsyncCheckpointWriter
from trainctl.engine.corrections import announce_corrections
from trainctl.engine.evaluate import Evaluator
from trainctl.engine.inference_notes import note_for_inference
from trainctl.engine.job import Job
from trainctl.engine.monitor import ranking_for
from trainctl.engine.precompute import precompute
from trainctl.engine.progress import Progress
from trainctl.engine.recorder import MetricsRecorder
from trainctl.engine.run_context import RunContext
from trainctl.engine.setup import PreparedJob, prepare_job
from trainctl.engine.step import Step
from trainctl.engine.weights import eval_weights
from trainctl.loading.sampler import LocalBatch
from trainctl.runtime import signals
from trainctl.storage.checkpoint import Checkpoint, Damaged
from trainctl.storage.sources import digests, imported_sources
from trainctl.storage.store import checkpoint_name
from trainctl.utils.errors import InputError, OutOfTime, RunError, Stopped
from trainctl.utils.messages import log


def fit(job: Job, context: RunContext, checkpoint: Checkpoint | None = None) -> State:
    """Train `job` to its end, from `checkpoint` if there is one, and return the final state.

    Raises:
        Stopped: After a stop signal or at `time_limit`, once the run is saved.
    """
    with prepare_job(job, context.strategy, fresh=checkpoint is None) as prepared:
        TrainLoop(prepared, context).run(checkpoint)
        return prepared.state


class TrainLoop:
    """One run of a prepared job: its steps, and the evaluation, logging and saving between them.

    Every rank runs the same loop. Whatever decides its course is first shared between the ranks.
    """

    def __init__(self, prepared: PreparedJob, context: RunContext) -> None:
        self.prepared = prepared
        self.context = context
        self.job = job = prepared.job
        self.state = state = prepared.state
        self.clock = state.clock
        self.strategy = prepared.strategy
        self.loaders = prepared.loaders
        self.algorithms = algorithms = list(job.algorithms.values())

        state.folder = context.folder
        state.optimizers = job.optimizers(state.task)
        state.cost = lambda progress: math.prod(algorithm.cost(progress) for algorithm in algorithms)
        note_for_inference(prepared)
        self.evaluator = Evaluator(prepared)
        state.ranking = ranking_for(prepared, self.evaluator)

        groups = [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]
        self.schedules = list({id(group["schedule"]): group["schedule"] for group in groups}.values())
        for part in (*algorithms, *self.schedules):
            part.start(state)
        _check_durations(state)

        self.step = Step(prepared)
        self.recorder = MetricsRecorder(prepared, self.step)
        self.checkpoint_state = CheckpointState(prepared, self.step)
        self.checkpoint_state.validate()
        self.checkpoint_writer = AsyncCheckpointWriter(context, state.settings.checkpoint, self.strategy)

        self.after_step_hooks = overriding(algorithms, Algorithm, "after_step")
        hook_names = [name for name in vars(Callback) if name.startswith("on_")]
        self.callback_hooks = {name: overriding(job.callbacks.values(), Callback, name) for name in hook_names}
        self.progress = Progress(done=self.clock.finished)

    def run(self, checkpoint: Checkpoint | None) -> None:
        """Restore, train and test."""
        with ExitStack() as stack:
            stack.callback(self.checkpoint_writer.close)
            if checkpoint:
                self.restore(checkpoint)
            precompute(self.prepared, ["train", *self.loaders.splits("val"), *self.loaders.splits("test")])
            stack.enter_context(signals.deferred())  # from here on, a signal is acted on between steps
            stack.push(lambda kind, error, traceback: self.teardown(error))
            self.start()
            self.train()
            self.test()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint: this run's own, or that of another run from which this one branches."""
        state = self.state
        self.checkpoint_state.restore(checkpoint)
        coupled = self.step.gradient_cache is not None or self.evaluator.coupling is not None
        announce_corrections(checkpoint, self.prepared, coupled, resuming=True)

        is_branch = checkpoint.run_id != self.context.run_id
        existing_names: list[str] = []
        if not is_branch:
            existing_names = self.strategy.run_on_rank_zero(self.context.store.names)
            if not checkpoint.extended_by(state.settings.max_duration):
                state.stop_reason = checkpoint.progress["stop_reason"]
        self.drop_stale_scores(checkpoint, existing_names)

        self.progress = Progress.from_checkpoint(checkpoint, is_branch, done=self.is_last_step())
        if not checkpoint.full and not self.progress.done:
            raise InputError(f"{checkpoint.location} holds weights only. To train on from them, use load_weights.")

    def drop_stale_scores(self, checkpoint: Checkpoint, existing_names: list[str]) -> None:
        """Forget restored best scores that are of another metric, or whose checkpoints no longer exist."""
        ranking = self.state.ranking
        saved = checkpoint.progress["ranking"]
        if (saved["metric"], saved["mode"]) != (ranking.metric, ranking.mode):
            ranking.scores = []
        # A later best, since lost, may have displaced the checkpoints that this one ranks.
        ranking.scores = [
            score
            for score in ranking.scores
            if score.step == checkpoint.step or checkpoint_name(score.step) in existing_names
        ]

    def start(self) -> None:
        """Start the callbacks and loggers, and mark the run folder as running."""
        state = self.state
        context = self.context
        progress = self.progress
        set_training_mode(state.task, self.prepared.held_in_eval)
        state.reader, state.workers = self.loaders.reading()
        self.call_callbacks("on_fit_start")
        if sanity_batches := state.settings.debug.sanity_batches:
            self.evaluator(self.loaders.splits("val"), batches=sanity_batches)

        context.picks_best = state.picks_best
        sources = imported_sources(Path(self.job.config.get("project_dir") or Path.cwd()))
        self.checkpoint_state.code = digests(sources)
        pointers = context.checkpoints(progress.last_checkpoint, self.best_steps())
        context.begin(self.job, sources, classes=state.info.classes, **self.summary(), **pointers)
        for logger in self.recorder.loggers:
            logger.start(context.folder, self.job.config, progress.logged_step)
            state.loggers.append(logger)

        if progress.needs_resave:
            self.save(force_full=not progress.restored_weights_only)
        elif progress.last_checkpoint and context.run:
            self.checkpoint_writer.prune(progress.last_checkpoint, self.best_steps())

    def train(self) -> None:
        """Take steps until `max_duration` is reached or a stop is requested."""
        settings = self.state.settings
        log_interval = Every(settings.log_interval, self.clock)
        eval_interval = Every(settings.eval_interval, self.clock)
        save_interval = Every(settings.checkpoint.interval, self.clock)
        start_time = time.monotonic() - self.clock.seconds

        if not self.progress.eval_done:
            self.evaluate_log_and_save(log_due=True, eval_due=True, save_due=True)
        with closing(self.step.batches()) as batches:
            while not self.progress.done:
                batch = self.next_batch(batches)
                self.take_step(batch, start_time)
                self.evaluate_log_and_save(log_interval.due(), eval_interval.due(), save_interval.due())

    def next_batch(self, batches: Iterator[LocalBatch]) -> LocalBatch:
        """Return this rank's part of the next batch, and record how long it took to arrive."""
        state = self.state
        wait_start = time.perf_counter()
        if state.phase:
            state.phase("data")
        batch = next(batches)
        state.data_seconds += time.perf_counter() - wait_start
        return batch

    def take_step(self, batch: LocalBatch, start_time: float) -> None:
        """Update the weights on one batch, and advance the clock."""
        clock = self.clock
        self.call_callbacks("on_step_start")
        local_tokens = self.step(batch)

        per_rank = self.strategy.all_gather_scalars(local_tokens, time.monotonic() - start_time)
        global_tokens = int(sum(tokens for tokens, _ in per_rank))
        clock.advance(batch.total, global_tokens, batch.ends_epoch)
        # Every rank uses rank 0's time, so that time-based intervals fire on the same step.
        _, clock.seconds = per_rank[0]

        self.recorder.after_step()
        for hook in self.after_step_hooks:
            hook(self.state)
        self.call_callbacks("on_step_end")
        if clock.step_in_epoch == 0:
            self.call_callbacks("on_epoch_end")

    def evaluate_log_and_save(self, log_due: bool, eval_due: bool, save_due: bool) -> None:
        """Do what is due after a step, each at most once, and stop if it is time. The last step gets all three."""
        progress = self.progress
        stop = self.sync_requests()
        is_among_best = False
        if eval_due or progress.done:
            is_among_best = self.evaluate()
            stop = self.sync_requests()  # early stopping, for one, decides after an evaluation
        elif log_due:
            self.recorder.write(self.recorder.training_row())

        if save_due or is_among_best or progress.done or self.state.save_requested:
            self.save()
        self.poll_checkpoint_writer()

        if stop and not progress.done:
            if not progress.can_resume_from(self.clock.step):
                self.save(force_full=True)
            raise stop

    def sync_requests(self) -> Stopped | None:
        """Share stop requests, save requests and signals across ranks, and update `progress.done`.

        Returns:
            What to stop with if any rank has received a stop signal or has reached `time_limit`, and otherwise None.
        """
        state = self.state
        wants_stop = state.stop_request is not None
        is_late = self.context.attempt.has_lasted(state.settings.time_limit)
        per_rank = self.strategy.all_gather_scalars(signals.received(), wants_stop, state.save_requested, is_late)
        if len(per_rank) == 1:
            stop_signal, any_stop, any_save, any_late = per_rank[0]
        else:
            stop_signal, any_stop, any_save, any_late = map(max, zip(*per_rank, strict=True))

        state.save_requested = bool(any_save)
        if any_stop:
            reasons = self.strategy.gather(state.stop_request)
            state.stop_reason = next(reason for reason in reasons if reason is not None)
        self.progress.done = self.is_last_step()
        if stop_signal:
            return Stopped(int(stop_signal))
        return OutOfTime(str(state.settings.time_limit)) if any_late else None

    def evaluate(self) -> bool:
        """Evaluate on the validation splits and log the result. Return whether the step is among the best."""
        state = self.state
        step = self.clock.step
        splits = self.loaders.splits("val")
        self.recorder.sync()
        try:
            self.call_callbacks("on_eval_start")
            val_metrics = self.evaluator(splits, eval_weights(self.algorithms))
        except Stopped:
            if not self.progress.can_resume_from(step):
                self.save(eval_done=False, force_full=True)
            raise
        self.progress.evaluated_step = step

        row = self.recorder.training_row() | val_metrics
        is_among_best = self.rank_step(row)
        for schedule in self.schedules:
            schedule.on_eval_end(state, row)
        self.call_callbacks("on_eval_end", row)
        self.recorder.write(row)
        return is_among_best

    def rank_step(self, row: dict[str, float]) -> bool:
        """Add the monitored metric in `row` to the ranking. Return whether the step is among the best."""
        state = self.state
        metric = state.ranking.metric
        if metric is None:
            return False
        if metric == "train/loss" or (metric.startswith("train/") and metric in state.metrics):
            # The row lacks it if the step was logged before a resume, or every step since the last row was skipped.
            was_logged = self.clock.step == self.progress.logged_step
            row.setdefault(metric, state.metrics.get(metric, math.nan) if was_logged else math.nan)
        return state.ranking.add(state.metric(row, metric, "monitor.metric"), self.clock.step)

    def save(self, eval_done: bool = True, force_full: bool = False) -> None:
        """Copy the run's state, and start writing it as a checkpoint in the background.

        Args:
            eval_done: False if the step's evaluation was interrupted, so that a resume must repeat it.
            force_full: Whether to save the training state even with `checkpoint.weights_only`.
        """
        state = self.state
        progress = self.progress
        step = self.clock.step
        full = force_full or not state.settings.checkpoint.weights_only
        state.save_requested = False
        self.recorder.sync()
        self.call_callbacks("on_save")
        self.checkpoint_writer.wait()
        files = self.checkpoint_state.files(
            full, eval_done, done=eval_done and progress.done, evaluated=progress.evaluated_step == step
        )
        self.recorder.flush()
        name = checkpoint_name(step, eval_done)
        progress.record_save(name, step, full)
        self.checkpoint_writer.submit(files, name, self.best_steps(), self.summary())

    def poll_checkpoint_writer(self) -> None:
        """Raise the error of a failed save. After the first step, when optimizers have state, allocate for saving."""
        writer = self.checkpoint_writer
        writer.check()
        if not writer.has_started:
            writer.prepare(self.checkpoint_state.reservation())

    def test(self) -> None:
        """Evaluate the best weights on the test splits. After a signal, that is left to the resume."""
        self.checkpoint_writer.wait()
        self.context.stop_if_signalled()  # also a barrier: past it, rank 0 has published the last checkpoint
        splits = self.loaders.splits("test")
        copies = self.job.data.copies
        if not splits and not copies:
            return
        weights = self.best_weights()
        if splits:
            self.recorder.write(self.evaluator(splits, weights))
            self.recorder.flush()
            self.context.stop_if_signalled()
        if copies:
            self.context.update(copies=self.evaluator.without_copies(weights))

    def best_weights(self) -> dict[str, Any]:
        """Return the weights of the best checkpoint that can be read, or else the current evaluation weights."""
        for step in [*self.best_steps(), self.clock.step]:
            try:
                return self.context.store.open(checkpoint_name(step)).weights(self.strategy.read_tensors)
            except Damaged as damage:
                log.warning(f"{damage} The test split is evaluated with the next best weights.")
        return eval_weights(self.algorithms)

    def teardown(self, error: BaseException | None) -> None:
        """Wait for the save in flight, tell callbacks and loggers how the run ended, and update its summary."""
        state = self.state
        state.status = _status_after(error)
        try:
            self.checkpoint_writer.wait()
        except RunError:
            if state.status != "failed":  # otherwise the first failure is the one to report
                state.status = "failed"
                raise
        finally:
            with ExitStack() as stack:  # each logger is closed, whatever the callbacks and the other loggers raise
                for logger in reversed(state.loggers):
                    stack.callback(logger.close, state.status)
                self.call_callbacks("on_fit_end")

        if not self.context.begun:
            return
        summary = self.summary()
        if error is None:
            self.context.update(**summary, status="finished")
            return
        del summary["best"]  # it stays the one that was saved
        with suppress(RunError):
            self.context.update(retries=0, **summary)

    def call_callbacks(self, hook: str, *arguments: Any) -> None:
        for method in self.callback_hooks[hook]:
            method(self.state, *arguments)

    def is_last_step(self) -> bool:
        return self.state.stop_reason is not None or self.clock.finished

    def best_steps(self) -> list[int]:
        """Return the steps whose checkpoints are kept for their score, best first."""
        return [score.step for score in self.state.ranking.scores]

    def summary(self) -> dict[str, Any]:
        """Return the entries of `summary.json` that change during training."""
        state = self.state
        return {
            "step": self.clock.step,
            "epoch": self.clock.epoch,
            "seconds": round(self.clock.seconds, 3),
            "skipped_steps": state.skipped_steps,
            "stop_reason": state.stop_reason,
            "metrics": {name: value for name, value in state.metrics.items() if name != "epoch"},
            "best": self.reported_best(),
            "picks_best": state.picks_best,
        }

    def reported_best(self) -> dict[str, Any] | None:
        """Return the best score, or the latest one if scores may not choose the checkpoint."""
        state = self.state
        ranking = state.ranking
        best = ranking.best
        if best is None:
            return None
        if not state.picks_best:
            latest = state.metrics.get(str(ranking.metric), math.nan)
            best = Score(latest, self.progress.evaluated_step or self.clock.step)
        return {"metric": ranking.metric, "mode": ranking.mode, **best._asdict()}


def _check_durations(state: State) -> None:
    """Refuse a duration in a unit that this job cannot count."""
    for key, duration in state.settings.durations().items():
        reason = state.cannot_count(duration)
        # A stream's epochs are known once they end, which is enough for an interval.
        is_epoch_interval = duration.unit == "ep" and not key.endswith("duration")
        if reason and not is_epoch_interval:
            raise InputError(f"'{key}' is {duration}, but {reason}.")


def _status_after(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    return "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
