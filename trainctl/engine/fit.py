"""The training loop."""

import time
from contextlib import ExitStack, closing

from trainctl.core.clock import Every
from trainctl.core.state import State
from trainctl.engine.job import Job
from trainctl.engine.run_context import RunContext
from trainctl.engine.setup import prepare_job
from trainctl.engine.training import Training
from trainctl.runtime import signals
from trainctl.storage.checkpoint import Checkpoint


def fit(job: Job, context: RunContext, checkpoint: Checkpoint | None = None) -> State:
    """Train to the end, from `checkpoint` if there is one. A stop signal saves the run and raises `Stopped`."""
    with prepare_job(job, context.strategy, fresh=checkpoint is None) as prepared, ExitStack() as stack:
        run = Training(prepared, context)
        stack.callback(run.checkpoint_writer.close)
        if checkpoint:
            run.restore(checkpoint)
        stack.enter_context(signals.deferred())
        stack.push(run.end)
        run.begin()
        _loop(run)
        run.finish()
        return prepared.state


def _loop(run: Training) -> None:
    state, clock, settings = run.state, run.state.clock, run.state.settings
    intervals = (settings.log_interval, settings.eval_interval, settings.checkpoint.interval)
    logs, evals, saves = (Every(interval, clock) for interval in intervals)
    started = time.monotonic() - clock.seconds
    if not run.scored:
        _conclude_step(run, log_due=True, eval_due=True, save_due=True)

    with closing(run.step.shares()) as shares:
        while not run.done:
            share = run.wait_for(shares)
            run.emit("on_step_start")
            own_tokens = run.step(share)

            tokens, seconds = zip(
                *run.prepared.strategy.all_gather_scalars(own_tokens, time.monotonic() - started), strict=True
            )
            clock.advance(share.total, int(sum(tokens)), share.ends_epoch)
            clock.seconds = seconds[0]
            run.recorder.after_step()
            for hook in run.after_step:
                hook(state)
            run.emit("on_step_end")
            if clock.step_in_epoch == 0:
                run.emit("on_epoch_end")
            _conclude_step(run, logs.due(), evals.due(), saves.due())


def _conclude_step(run: Training, log_due: bool, eval_due: bool, save_due: bool) -> None:
    """Evaluate, log and save, each at most once. The last step gets all three."""
    run.agree()
    if eval_due or run.done:
        save_due |= run.evaluate()
        run.agree()
    elif log_due:
        run.recorder.write(run.recorder.training_row())
    if save_due or run.done or run.state.save_requested:
        run.save()
    run.tend_saves()
    if not run.done:
        run.stop_if_signalled()
