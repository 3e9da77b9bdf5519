"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column, Table
from rich.text import Text

from trainctl.callbacks.progress.data_wait import DataWaitCheck
from trainctl.callbacks.progress.eta import PaceTracker
from trainctl.callbacks.progress.overview import overview
from trainctl.callbacks.stopwatch import TimedCallback
from trainctl.core.state import State
from trainctl.utils.messages import FILE_ONLY, human_time, log

_BAR_SECONDS = 0.1  # between updates with a bar
_PLAIN_SECONDS = 1  # between updates without one
_LINE_SECONDS = (2, 10, 30)  # between plain lines; short at first, to show the time left early
_MOST_METRICS = 8  # in the line of an evaluation


class Display(TimedCallback):
    """The callback that prints a run's overview, its progress and each evaluation's metrics.

    Args:
        config: The job's config, for the overview and the advice on slow data.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._bar: Progress | None = None
        self._data_wait: DataWaitCheck | None = None
        self._next_update = 0.0
        self._next_line = 0.0
        self._lines_written = 0

    def on_fit_start(self, state: State) -> None:
        super().on_fit_start(state)
        self._data_wait = DataWaitCheck(state, self, self._config.get("data") or {})
        mode = state.settings.display
        console = Console(stderr=True, highlight=False)
        live = mode == "auto" and sys.stderr.isatty() and not console.is_dumb_terminal
        self._log_extra = FILE_ONLY if mode == "none" else None
        rows = overview(state, self._config)
        for label, text in rows:
            log.info(f"{label:<11}{text}", extra=FILE_ONLY if live else self._log_extra)
        self._pace = PaceTracker(state, self.lap)
        self._next_line = time.perf_counter() + _LINE_SECONDS[0]
        if live:
            table = Table.grid(Column(style="bold cyan", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
            for label, text in rows:
                table.add_row(label, Text(text))
            console.print(table, "")
            columns = (
                TextColumn("{task.description}", style="bold", markup=False),
                BarColumn(bar_width=None),
                TaskProgressColumn(),
                TextColumn("{task.fields[pace]}", markup=False),
            )
            self._bar = Progress(
                *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=sys.stdout.isatty()
            )
            self._task = self._bar.add_task(_position(state), total=1, pace="")
            self._bar.start()

    def on_step_end(self, state: State) -> None:
        # This repeats `TimedCallback.on_step_end`, to save a call in every step.
        now = self._step_end_time = time.perf_counter()
        if self._timeline:
            self._timeline.enter("between")
        if now < self._next_update:
            return
        self._next_update = now + (_BAR_SECONDS if self._bar else _PLAIN_SECONDS)
        self._pace.mark()
        if self._data_wait:
            self._data_wait.check()
        if self._bar:
            self._bar.update(
                self._task, description=_position(state), completed=state.clock.progress, pace=self._speed(state)
            )
        elif now >= self._next_line:
            self._lines_written += 1
            self._next_line = now + _LINE_SECONDS[min(self._lines_written, len(_LINE_SECONDS) - 1)]
            log.info(f"{_position(state)}  {state.clock.progress:.0%}  {self._speed(state)}", extra=self._log_extra)

    def on_eval_start(self, state: State) -> None:
        super().on_eval_start(state)
        if self._bar:
            self._bar.update(self._task, description="evaluating")

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        values = [f"{name} {metrics[name]:.4f}" for name in _shown_names(metrics, state.ranking.metric)]
        best = "  (best)" if state.picks_best and state.best and state.best.step == state.clock.step else ""
        skipped = f"  {state.skipped_steps} steps skipped" if state.skipped_steps else ""
        log.info(f"{_position(state)}  {'  '.join(values)}{skipped}{best}", extra=self._log_extra)

    def on_fit_end(self, state: State) -> None:
        if self._bar:
            self._bar.stop()
        if self._data_wait and state.status == "finished":
            self._data_wait.check(last=True)

    def _speed(self, state: State) -> str:
        loss = "" if state.loss is None else f"loss {state.loss:.4f}  "
        rate = self._pace.samples_per_second()
        decimals = 1 if rate < 100 else 0
        return f"{loss}{rate:,.{decimals}f} samples/s  {human_time(self._pace.seconds_left())} left"


def _position(state: State) -> str:
    clock = state.clock
    total = f"/{clock.total_steps}" if clock.total_steps else ""
    epoch = clock.epoch + 1 if clock.step_in_epoch > 0 else max(1, clock.epoch)
    return f"epoch {epoch}  step {clock.step}{total}"


def _shown_names(metrics: dict[str, float], monitored: str | None) -> list[str]:
    """Choose the metrics for one line: the losses and the monitored one first, and then validation's others."""
    names = [name for name in metrics if name.startswith(("train/", "val"))]
    leading = [name for name in names if name.endswith("/loss") or name == monitored]
    leading.sort(key=lambda name: not name.endswith("/loss"))
    others = [name for name in names if name not in leading]
    others.sort(key=lambda name: name.startswith("train/"))
    return leading + others[: max(0, _MOST_METRICS - len(leading))]
