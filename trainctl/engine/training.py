"""What the loop calls on between steps: evaluating, saving, agreeing to stop, and the start and end of a run."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from trainctl.core.hooks import Algorithm, Callback, overriding
from trainctl.core.modes import set_training_mode
from trainctl.core.ranking import Score
from trainctl.engine.checkpoint.state import CheckpointState
from trainctl.engine.checkpoint.writer import AsyncCheckpointWriter
from trainctl.engine.corrections import announce_corrections
from trainctl.engine.evaluate import Evaluator
from trainctl.engine.monitor import ranking_for
from trainctl.engine.recorder import MetricsRecorder
from trainctl.engine.run_context import RunContext
from trainctl.engine.setup import PreparedJob
from trainctl.engine.step import Step
from trainctl.engine.weights import eval_weights
from trainctl.loading.sampler import LocalBatch
from trainctl.runtime import signals
from trainctl.storage.checkpoint import Checkpoint, Damaged
from trainctl.storage.sources import digests, imported_sources
from trainctl.storage.store import checkpoint_name
from trainctl.utils.errors import InputError, RunError, Stopped
from trainctl.utils.messages import log


class Training:
    def __init__(self, prepared: PreparedJob, context: RunContext) -> None:
        self.prepared, self.state, self.context = prepared, prepared.state, context
        job, state = prepared.job, prepared.state
        algorithms = list(job.algorithms.values())
        state.folder, state.optimizers = context.folder, job.optimizers(state.task)
        state.cost = lambda progress: math.prod(algorithm.cost(progress) for algorithm in algorithms)
        self.evaluator = Evaluator(prepared)
        state.ranking = ranking_for(prepared, self.evaluator)
        groups = [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]
        self.schedules = list({id(group["schedule"]): group["schedule"] for group in groups}.values())
        for part in (*algorithms, *self.schedules):
            part.start(state)
        for key, duration in state.settings.durations().items():
            # A stream's epochs show as they end, which will do for an interval.
            if (why := state.cannot_count(duration)) and (duration.unit != "ep" or key.endswith("duration")):
                raise InputError(f"'{key}' is {duration}, but {why}.")

        self.step = Step(prepared)
        self.recorder = MetricsRecorder(prepared, self.step)
        self.checkpoint_state = CheckpointState(prepared, self.step)
        self.checkpoint_state.rehearse()
        self.checkpoint_writer = AsyncCheckpointWriter(context, state.settings.checkpoint, prepared.strategy)
        self.after_step = overriding(algorithms, Algorithm, "after_step")
        self.hooks = {
            name: overriding(job.callbacks.values(), Callback, name)
            for name in vars(Callback)
            if name.startswith("on_")
        }
        self.signal = 0
        self.scored = True  # whether the step that the run stands at has had the evaluation due to it
        self.logged_step = self.evaluated_step = 0
        self.resave = False  # the checkpoint that was restored is not yet kept as it should be
        self.snapshot_memory_ready = False  # there is memory for a save's copy
        self.saved: str | None = None  # the newest checkpoint
        self.safe_step = 0  # the newest step that a resume would not repeat
        self.done = state.clock.finished  # all ranks know that the run stands at its last step

    def restore(self, checkpoint: Checkpoint) -> None:
        state, progress = self.state, checkpoint.progress
        self.checkpoint_state.restore(checkpoint)
        coupled = self.step.cache is not None or self.evaluator.coupling is not None
        announce_corrections(checkpoint, self.prepared, coupled, resuming=True)
        branch = checkpoint.run_id != self.context.run_id  # a new run, which has none of the earlier checkpoints
        step, ranking, kept = checkpoint.step, state.ranking, set()
        if not branch:
            self.saved, self.safe_step = checkpoint.name, step if checkpoint.full else 0
            if not checkpoint.extended_by(state.settings.max_duration):
                state.stop_reason = progress["stop_reason"]
            kept = set(self.prepared.strategy.run_on_rank_zero(self.context.store.names))
        self.done = state.stop_reason is not None or state.clock.finished
        # A later best, since lost, may have displaced the checkpoints that this one ranks.
        same = (progress["ranking"]["metric"], progress["ranking"]["mode"]) == (ranking.metric, ranking.mode)
        ranking.scores = [s for s in ranking.scores if same and (s.step == step or checkpoint_name(s.step) in kept)]
        if not checkpoint.full and not self.done:
            raise InputError(f"{checkpoint.location} holds weights only. To train on from them, use load_weights.")
        self.logged_step, self.evaluated_step = step - (not progress["scored"]), step * progress["evaluated"]
        # A shorter max_duration can make the last step of one that was not.
        self.scored = progress["scored"] and (progress["evaluated"] or not self.done)
        self.resave = self.scored and (self.saved != checkpoint_name(step) or (self.done and not progress["done"]))

    def begin(self) -> None:
        state, context = self.state, self.context
        set_training_mode(state.task, self.prepared.held_in_eval)
        state.reader, state.workers = self.prepared.loaders.reading()
        self.emit("on_fit_start")
        if batches := state.settings.debug.sanity_batches:
            self.evaluator(self.prepared.loaders.splits("val"), batches=batches)
        context.picks_best = state.picks_best
        sources = imported_sources(Path(self.prepared.job.config.get("project_dir") or Path.cwd()))
        self.checkpoint_state.code = digests(sources)
        pointers = context.checkpoints(self.saved, self.ranked())
        context.begin(self.prepared.job, sources, classes=state.info.classes, **self.summary(), **pointers)
        for logger in self.recorder.loggers:
            logger.start(context.folder, self.prepared.job.config, self.logged_step)
            state.loggers.append(logger)
        if self.resave:
            self.save(full=self.saved is None or self.safe_step > 0)
        elif self.saved and context.run:
            self.checkpoint_writer.tidy(self.saved, self.ranked())

    def wait_for(self, shares: Iterator[LocalBatch]) -> LocalBatch:
        state, asked = self.state, time.perf_counter()
        if state.phase:
            state.phase("data")
        share = next(shares)
        state.data_seconds += time.perf_counter() - asked
        return share

    def evaluate(self) -> bool:
        """Score the step and log it. Returns whether it is among the best."""
        state, splits = self.state, self.prepared.loaders.splits("val")
        self.recorder.sync()
        try:
            self.emit("on_eval_start")
            scores = self.evaluator(splits, eval_weights(self.prepared.job.algorithms.values()))
        except Stopped:
            if self.safe_step != state.clock.step:
                self.save(scored=False, full=True)
            raise
        row, metric = self.recorder.training_row() | scores, state.ranking.metric
        if metric and (metric == "train/loss" or (metric.startswith("train/") and metric in state.metrics)):
            # The step may have been logged before a resume, or every step since the last row may have been skipped.
            logged = state.clock.step == self.logged_step
            row.setdefault(metric, state.metrics.get(metric, math.nan) if logged else math.nan)
        self.evaluated_step = state.clock.step
        ranked = metric is not None and state.ranking.add(state.metric(row, metric, "monitor.metric"), state.clock.step)
        for schedule in self.schedules:
            schedule.on_eval_end(state, row)
        self.emit("on_eval_end", row)
        self.recorder.write(row)
        return ranked

    def save(self, scored: bool = True, full: bool = False) -> None:
        state = self.state
        full = full or not state.settings.checkpoint.weights_only
        state.save_requested, self.snapshot_memory_ready = False, True
        self.recorder.sync()
        self.emit("on_save")
        self.checkpoint_writer.wait()
        files = self.checkpoint_state.files(full, scored, scored and self.done, self.evaluated_step == state.clock.step)
        self.recorder.flush()
        self.saved = checkpoint_name(state.clock.step, scored)
        self.safe_step = state.clock.step if full else self.safe_step
        self.checkpoint_writer.submit(files, self.saved, self.ranked(), self.summary())

    def tend_saves(self) -> None:
        """Raise the error of a failed save. After the first step, when the optimizer has its state, prepare for one."""
        self.checkpoint_writer.check()
        if not self.snapshot_memory_ready:
            self.snapshot_memory_ready = True
            self.checkpoint_writer.prepare(self.checkpoint_state.reservation())

    def agree(self) -> None:
        """What any rank has been asked to do, all do."""
        state, strategy = self.state, self.prepared.strategy
        asked = strategy.all_gather_scalars(signals.received(), state.stop_request is not None, state.save_requested)
        signum, stop, save = asked[0] if len(asked) == 1 else map(max, zip(*asked, strict=True))
        self.signal, state.save_requested = int(signum), bool(save)
        if stop:
            state.stop_reason = next(reason for reason in strategy.gather(state.stop_request) if reason is not None)
        self.done = state.stop_reason is not None or state.clock.finished

    def stop_if_signalled(self) -> None:
        if self.signal:
            if self.safe_step != self.state.clock.step:
                self.save(full=True)
            raise Stopped(self.signal)

    def finish(self) -> None:
        """Score the test split with the best weights. After a signal, that is left to the resume."""
        self.checkpoint_writer.wait()
        self.context.stop_if_signalled()  # and past this, rank 0 has published the last checkpoint
        splits = self.prepared.loaders.splits("test")
        copies = self.prepared.job.data.copies
        weights = self.best_weights() if splits or copies else {}
        if splits:
            self.recorder.write(self.evaluator(splits, weights))
            self.recorder.flush()
            self.context.stop_if_signalled()
        if copies:
            self.context.update(copies=self.evaluator.without_copies(weights))

    def best_weights(self) -> dict[str, Any]:
        for step in [*self.ranked(), self.state.clock.step]:
            try:
                return self.context.store.open(checkpoint_name(step)).weights()
            except Damaged as damage:
                log.warning(f"{damage} The test split is scored with the next best weights.")
        return eval_weights(self.prepared.job.algorithms.values())

    def end(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """However the run ends, let the save in flight land and tell everyone."""
        state = self.state
        stopped = isinstance(error, Stopped | KeyboardInterrupt)
        state.status = "finished" if error is None else "stopped" if stopped else "failed"
        try:
            with suppress(RunError) if state.status == "failed" else ExitStack():
                self.checkpoint_writer.wait()
        except RunError:
            state.status = "failed"
            raise
        finally:
            with ExitStack() as closing:  # each logger is told, whatever the callbacks and the other loggers raise
                for logger in reversed(state.loggers):
                    closing.callback(logger.close, state.status)
                self.emit("on_fit_end")
        if self.context.begun:
            if error is None:
                self.context.update(**self.summary(), status="finished")
                return
            with suppress(RunError):  # the best stays the one that was saved
                self.context.update(retries=0, **{key: v for key, v in self.summary().items() if key != "best"})

    def emit(self, hook: str, *arguments: Any) -> None:
        for method in self.hooks[hook]:
            method(self.state, *arguments)

    def ranked(self) -> list[int]:
        return [score.step for score in self.state.ranking.scores]

    def summary(self) -> dict[str, Any]:
        state, best = self.state, self.state.best
        if best and not state.picks_best:
            best = Score(
                state.metrics.get(str(state.ranking.metric), math.nan), self.evaluated_step or state.clock.step
            )
        return {
            "step": state.clock.step,
            "epoch": state.clock.epoch,
            "seconds": round(state.clock.seconds, 3),
            "skipped_steps": state.skipped_steps,
            "stop_reason": state.stop_reason,
            "metrics": {name: value for name, value in state.metrics.items() if name != "epoch"},
            "best": best and {"metric": state.ranking.metric, "mode": state.ranking.mode, **best._asdict()},
            "picks_best": state.picks_best,
        }
