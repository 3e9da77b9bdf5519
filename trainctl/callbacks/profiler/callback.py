"""Where a run's time goes."""

import math
from typing import Any

import torch

from trainctl.callbacks.profiler.trace import Trace
from trainctl.callbacks.stopwatch import Timeline
from trainctl.core.duration import Duration
from trainctl.core.hooks import Callback
from trainctl.core.state import State
from trainctl.storage.files import retrying, write_atomically
from trainctl.utils.errors import InputError, RunError
from trainctl.utils.messages import log
from trainctl.utils.tables import aligned

_PHASES = ("data", "transform", "forward", "backward", "optimizer", "evaluation", "logging", "saving", "other")
_START_UP = "start-up"
_UNCOUNTED = "the profiler's own work"
_MAX_TRACED_STEPS = 100


class Profiler(Callback):
    """A callback that ends the run with a table of time by phase, and records a `torch.profiler` trace.

    However the run ends, rank 0's table is printed and kept as `profile/phases.txt`. It continues after a resume. The
    phases are:

    - `data`: waiting for the next batch.
    - `transform`: copying it to the device, batch augmentation, and algorithms such as MixUp.
    - `forward`, `backward`: the passes, with the loss and the all-reduce of gradients.
    - `optimizer`: unscaling, clipping and the update.
    - `evaluation`, `logging`: validation, test and sample predictions; handing rows to the loggers.
    - `saving`: the time for which a checkpoint blocks training.
    - `other`: schedules, EMA, callbacks and waiting for other ranks.
    - `start-up`: opening the loggers, and the first step of the run and of each resume.

    On CUDA the times come from events in the GPU's queue, and idle time goes to the phase that caused it. On MPS the
    profiler waits for the device after each phase, which slows the run.

    Each rank writes `profile/trace-step-N.json`, and a `.txt` with the slowest operators. Evaluation is never traced. A
    resume traces again only if the window is unfinished or has changed.

    Args:
        trace_start: How much training comes before the trace. None records no trace.
        trace_length: How much the trace covers, up to 100 steps.
        trace_details: Also record shapes, memory and Python stacks, which is slower and much larger.
    """

    def __init__(
        self,
        trace_start: Duration | str | None = "10ba",
        trace_length: Duration | str = "5ba",
        trace_details: bool = False,
    ) -> None:
        self.trace_start = None if trace_start is None else Duration.parse(trace_start)
        self.trace_length = Duration.parse(trace_length)
        self.trace_details = trace_details
        self._earlier_seconds: dict[str, float] = {}  # seconds by phase, before a resume
        self._steps = 0
        self._traced_window: str | None = None  # the window that has been written
        self._timeline: Timeline | None = None
        self._trace: Trace | None = None
        self._trace_end = 0.0  # in the unit of `trace_length`

    def on_fit_start(self, state: State) -> None:
        for key, duration in (("trace_start", self.trace_start), ("trace_length", self.trace_length)):
            reason = state.cannot_count(duration) if duration else None
            if reason:
                raise InputError(f"The profiler's '{key}' is {duration}, but {reason}.")
        if not self.trace_length.value or _MAX_TRACED_STEPS < state.clock.steps(self.trace_length) < math.inf:
            raise InputError(
                f"The profiler's 'trace_length' is {self.trace_length}, but a trace holds 1 to {_MAX_TRACED_STEPS} "
                "steps. For none, set its trace_start=null."
            )
        if not state.clock.step:  # in Python, one object may serve several runs
            self._earlier_seconds = {}
            self._steps = 0
            self._traced_window = None
        self._state = state
        self._first_step = state.clock.step + 1
        self._window = f"{self.trace_start} {self.trace_length}" if self.trace_start else None
        self._timeline = Timeline(state.device, _START_UP)
        self._traced_steps = 0
        state.phase = self._enter

    def on_step_start(self, state: State) -> None:
        self._enter("other")

    def on_step_end(self, state: State) -> None:
        if state.clock.step > self._first_step:
            self._steps += 1
        if self._trace is not None:
            self._traced_steps += 1
            complete = state.clock.elapsed(self.trace_length.unit) + 1e-9 >= self._trace_end
            if complete or self._traced_steps >= _MAX_TRACED_STEPS:
                self._end_trace()
                self._traced_window = self._window
        self._enter("other")

    def on_eval_start(self, state: State) -> None:
        """End the trace, since an evaluation may be thousands of batches, which no viewer would open.

        The rest of the traced steps get a file of their own.
        """
        self._end_trace()
        self._enter("evaluation")

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        self._enter("logging")

    def on_save(self, state: State) -> None:
        self._enter("saving")

    def on_fit_end(self, state: State) -> None:
        if self._timeline is None:  # the run failed before this callback's start
            return
        state.phase = None
        try:
            self._end_trace()
            missed = self._window not in (None, self._traced_window) and not self._traced_steps
            if missed and state.status == "finished" and state.ranks.rank == 0:
                log.warning(f"The run ended before the profiler's trace_start, {self.trace_start}, so it has no trace.")
            self._enter("other")
            if state.device.type == "cuda":
                torch.cuda.synchronize(state.device)
            self._earlier_seconds = self._seconds()
            self._timeline = None
            self._report(state)
        except (RunError, RuntimeError) as error:  # a full disk or a broken device, which must not hide the run's end
            log.warning(f"The profile is incomplete. {error}")
        self._timeline = None

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds(), "steps": self._steps, "traced": self._traced_window}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._earlier_seconds = saved["seconds"]
        self._steps = saved["steps"]
        self._traced_window = saved["traced"]

    def _enter(self, phase: str) -> None:
        """Start timing `phase`. A trace that is due starts with a step's data phase."""
        state = self._state
        start = self.trace_start
        if state.device.type == "mps":  # it has no events to rely on
            torch.mps.synchronize()
        may_trace = phase == "data" and self._trace is None and self._traced_window != self._window
        if may_trace and start and state.clock.reached(start):
            self._time_as(_UNCOUNTED)
            self._trace = Trace(state.device, state.clock.step + 1, self.trace_details)
            if not self._traced_steps:
                self._trace_end = state.clock.elapsed(self.trace_length.unit) + self.trace_length.value
        if self._trace is not None:
            self._trace.enter(phase)
        # The first step starts workers, picks kernels and compiles, which must not count as the cost of every step.
        starting = state.clock.step < self._first_step and phase not in ("evaluation", "logging", "saving")
        self._time_as(_START_UP if starting else phase)

    def _time_as(self, phase: str) -> None:
        if self._timeline is not None:
            self._timeline.enter(phase)

    def _end_trace(self) -> None:
        state = self._state
        trace = self._trace
        self._trace = None
        if trace is None:
            return
        self._time_as(_UNCOUNTED)
        trace.stop()
        if state.folder is None:
            return
        rank = f"-rank{state.ranks.rank}" if state.ranks.size > 1 else ""
        path = state.folder / "profile" / f"trace-step-{trace.first_step:06}{rank}.json"
        if trace.write(path) and state.ranks.rank == 0:
            log.info(f"Traced steps {trace.first_step} to {max(trace.first_step, state.clock.step)}: {path}")

    def _seconds(self) -> dict[str, float]:
        """Return the seconds by phase, including those from before a resume."""
        current = self._timeline.seconds() if self._timeline else {}
        return {
            phase: self._earlier_seconds.get(phase, 0.0) + current.get(phase, 0.0) for phase in (*_PHASES, _START_UP)
        }

    def _report(self, state: State) -> None:
        """Log the table of phases on rank 0, and write it to the run folder."""
        seconds = self._seconds()
        total = sum(seconds.values())
        if state.ranks.rank or not state.clock.step or not total:
            return
        seconds["total"] = total

        def per_step(phase: str) -> str:
            spent = total - seconds[_START_UP] if phase == "total" else seconds[phase]
            return f"{1000 * spent / self._steps:,.2f}" if self._steps and phase != _START_UP else ""

        rows = [(phase, f"{spent:,.3f}", f"{spent / total:.1%}", per_step(phase)) for phase, spent in seconds.items()]
        table = "\n".join(aligned([("phase", "seconds", "share", "ms per step"), *rows]))
        log.info(f"\n{table}")
        if state.folder is not None:
            path = state.folder / "profile" / "phases.txt"

            def write() -> None:
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, f"{table}\n")

            retrying(write, path, retries=0)
