"""Where a run's time goes."""

import math
from typing import Any

import torch

from trainctl.callbacks.plain_table import plain_table
from trainctl.callbacks.profiler.timeline import Timeline
from trainctl.callbacks.profiler.trace import Trace
from trainctl.core.duration import Duration
from trainctl.core.hooks import Callback
from trainctl.core.state import State
from trainctl.storage.files import retrying, write_atomically
from trainctl.utils.errors import InputError, RunError
from trainctl.utils.messages import log

_PHASES = ("data", "transform", "forward", "backward", "optimizer", "evaluation", "logging", "saving", "other")
_START_UP, _UNCOUNTED = "start-up", "the profiler's own work"
_MOST_TRACED_STEPS = 100


class Profiler(Callback):
    """Ends the run with a table of time by phase, and traces `trace_length` of it from `trace_start` on."""

    def __init__(
        self,
        trace_start: Duration | str | None = "10ba",
        trace_length: Duration | str = "5ba",
        trace_details: bool = False,
    ) -> None:
        self.trace_start = None if trace_start is None else Duration.parse(trace_start)
        self.trace_length, self.trace_details = Duration.parse(trace_length), trace_details
        self._earlier: dict[str, float] = {}  # seconds by phase, before a resume
        self._steps = 0
        self._traced: str | None = None  # the window that has been written
        self._timeline: Timeline | None = None
        self._trace: Trace | None = None
        self._trace_end = 0.0  # in the unit of `trace_length`

    def on_fit_start(self, state: State) -> None:
        for key, duration in (("trace_start", self.trace_start), ("trace_length", self.trace_length)):
            if duration and (why := state.cannot_count(duration)):
                raise InputError(f"The profiler's '{key}' is {duration}, but {why}.")
        if not self.trace_length.value or _MOST_TRACED_STEPS < state.clock.steps(self.trace_length) < math.inf:
            raise InputError(
                f"The profiler's 'trace_length' is {self.trace_length}, but a trace holds 1 to {_MOST_TRACED_STEPS} "
                "steps. For none, set its trace_start=null."
            )
        if not state.clock.step:  # in Python, one object may serve several runs
            self._earlier, self._steps, self._traced = {}, 0, None
        self._state, self._first_step = state, state.clock.step + 1
        self._window = f"{self.trace_start} {self.trace_length}" if self.trace_start else None
        self._timeline, self._traced_steps = Timeline(state.device, _START_UP), 0
        state.phase = self._enter

    def on_step_start(self, state: State) -> None:
        self._enter("other")

    def on_step_end(self, state: State) -> None:
        self._steps += state.clock.step > self._first_step
        if self._trace is not None:
            self._traced_steps += 1
            whole = state.clock.elapsed(self.trace_length.unit) + 1e-9 >= self._trace_end
            if whole or self._traced_steps >= _MOST_TRACED_STEPS:
                self._end_trace()
                self._traced = self._window
        self._enter("other")

    def on_eval_start(self, state: State) -> None:
        """An evaluation may be thousands of batches, which no viewer would open. The rest gets a file of its own."""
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
            missed = self._window not in (None, self._traced) and not self._traced_steps
            if missed and state.status == "finished" and state.ranks.rank == 0:
                log.warning(f"The run ended before the profiler's trace_start, {self.trace_start}, so it has no trace.")
            self._enter("other")
            if state.device.type == "cuda":
                torch.cuda.synchronize(state.device)
            self._earlier, self._timeline = self._seconds(), None
            self._report(state)
        except (RunError, RuntimeError) as error:  # a full disk or a broken device, which must not hide the run's end
            log.warning(f"The profile is incomplete. {error}")
        self._timeline = None

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds(), "steps": self._steps, "traced": self._traced}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._earlier, self._steps, self._traced = saved["seconds"], saved["steps"], saved["traced"]

    def _enter(self, phase: str) -> None:
        state, start = self._state, self.trace_start
        if state.device.type == "mps":  # it has no events to rely on
            torch.mps.synchronize()
        wanted = phase == "data" and self._trace is None and self._traced != self._window
        if wanted and start and state.clock.reached(start):
            self._count(_UNCOUNTED)
            self._trace = Trace(state.device, state.clock.step + 1, self.trace_details)
            if not self._traced_steps:
                self._trace_end = state.clock.elapsed(self.trace_length.unit) + self.trace_length.value
        if self._trace is not None:
            self._trace.enter(phase)
        # The first step starts workers, picks kernels and compiles, which would pass for the cost of every step.
        starting = state.clock.step < self._first_step and phase not in ("evaluation", "logging", "saving")
        self._count(_START_UP if starting else phase)

    def _count(self, phase: str) -> None:
        if self._timeline is not None:
            self._timeline.enter(phase)

    def _end_trace(self) -> None:
        state, trace, self._trace = self._state, self._trace, None
        if trace is None:
            return
        self._count(_UNCOUNTED)
        trace.stop()
        rank = f"-rank{state.ranks.rank}" if state.ranks.size > 1 else ""
        path = state.folder and state.folder / "profile" / f"trace-step-{trace.first_step:06}{rank}.json"
        if path and trace.write(path) and state.ranks.rank == 0:
            log.info(f"Traced steps {trace.first_step} to {max(trace.first_step, state.clock.step)}: {path}")

    def _seconds(self) -> dict[str, float]:
        own = self._timeline.seconds() if self._timeline else {}
        return {phase: self._earlier.get(phase, 0.0) + own.get(phase, 0.0) for phase in (*_PHASES, _START_UP)}

    def _report(self, state: State) -> None:
        seconds = self._seconds()
        if state.ranks.rank or not state.clock.step or not (total := sum(seconds.values())):
            return
        seconds["total"] = total

        def per_step(phase: str) -> str:
            spent = total - seconds[_START_UP] if phase == "total" else seconds[phase]
            return f"{1000 * spent / self._steps:,.2f}" if self._steps and phase != _START_UP else ""

        rows = [(phase, f"{spent:,.3f}", f"{spent / total:.1%}", per_step(phase)) for phase, spent in seconds.items()]
        table = plain_table(("phase", "seconds", "share", "ms per step"), rows, texts=1)
        log.info(f"\n{table}")
        if state.folder is not None:
            path = state.folder / "profile" / "phases.txt"

            def write() -> None:
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, f"{table}\n")

            retrying(write, path, retries=0)
