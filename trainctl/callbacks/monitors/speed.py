"""Throughput, the wait for data, and the time left."""

from collections import deque
from collections.abc import Callable

import torch

from trainctl.callbacks.monitors import is_training_row
from trainctl.callbacks.monitors.flops import example_flops, known_peak
from trainctl.callbacks.progress.eta import PaceTracker
from trainctl.callbacks.stopwatch import Lap, TimedCallback
from trainctl.core.duration import Duration
from trainctl.core.schema import Positive
from trainctl.core.state import State
from trainctl.core.task import Task
from trainctl.utils.errors import InputError


class SpeedMonitor(TimedCallback):
    """A callback that logs `speed/...`: throughput, step time, the wait for data, the time left and MFU.

    - `speed/samples_per_second`: over all devices.
    - `speed/tokens_per_second_per_device`: without padding, for tasks that count tokens.
    - `speed/step_seconds`: the mean for an optimizer step, including its wait for data.
    - `speed/data_wait`: the share of that time spent waiting for data, on the rank that waits most. On CUDA a wait
      counts only while the GPU is idle.
    - `speed/seconds_left`: from the pace of the last five minutes.

    Evaluating, logging and saving count only in the time left. The first step of a run or a resume starts workers and
    compiles, so it counts only in a row of its own.

    `speed/mfu` is the model FLOPs utilisation: the matrix products, convolutions and attention of the forward and
    backward passes in a second, as a fraction of the devices' peak. They are counted on two samples, and scaled by
    tokens if the task counts those. There is none for a task with its own `train_step`.

    Args:
        window: The figures cover the latest logged rows that together span this.
        peak_flops: One device's peak in FLOP/s, at the job's precision. None knows those of NVIDIA's data centre GPUs.
    """

    def __init__(self, window: Duration | str = "100ba", peak_flops: Positive | None = None) -> None:
        self.peak_flops = peak_flops
        self.window = Duration.parse(window)

    def on_fit_start(self, state: State) -> None:
        if reason := state.cannot_count(self.window):
            raise InputError(f"The speed monitor's 'window' is {self.window}, but {reason}.")
        self._utilisation = self._utilisation_meter(state)
        super().on_fit_start(state)
        self.watch_device()
        self._pace = PaceTracker(state, self.lap)
        self._first_step = state.clock.step + 1
        self._marks: deque[tuple[float, Lap]] = deque()
        self._mark(state)

    def on_step_end(self, state: State) -> None:
        super().on_step_end(state)
        if state.clock.step == self._first_step:
            self._mark(state)

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        super().on_log(state, metrics)
        if not is_training_row(metrics) or state.clock.step < self._first_step:
            return
        if state.clock.step > self._first_step:
            self._mark(state)
            self._drop_old_marks()
        lap = self._marks[-1][1].since(self._marks[0][1])
        seconds = max(lap.seconds, 1e-9)
        metrics["speed/samples_per_second"] = lap.samples / seconds
        if state.clock.tokens:
            metrics["speed/tokens_per_second_per_device"] = lap.tokens / seconds / state.ranks.size
        if self._utilisation:
            metrics["speed/mfu"] = self._utilisation(lap) / seconds
        metrics["speed/step_seconds"] = seconds / lap.steps
        metrics["speed/data_wait"] = max(state.ranks.gather(lap.data_wait_fraction))  # the others wait for the slowest
        metrics["speed/seconds_left"] = 0.0 if state.stop_reason else self._pace.seconds_left()

    def _utilisation_meter(self, state: State) -> Callable[[Lap], float] | None:
        """Return a function that gives the seconds that a lap's work would take at the peak, if that is known."""
        peak = self.peak_flops
        if peak is None and state.device.type == "cuda":
            peak = known_peak(torch.cuda.get_device_name(state.device), state.precision, state.settings.tf32)
        peaks = state.ranks.gather(peak)
        if not all(peaks) or type(state.task).train_step is not Task.train_step:
            return None
        example_seconds = example_flops(state) / sum(peaks)
        if tokens := int(state.task.count_tokens(state.example)):
            return lambda lap: example_seconds * lap.tokens / tokens
        return lambda lap: example_seconds * lap.samples / state.example_size * state.cost(state.clock.progress)

    def _drop_old_marks(self) -> None:
        """Drop the oldest marks while the rest still span the window."""
        marks = self._marks
        while len(marks) > 2:
            # The first step starts workers and compiles, so it counts only until there is another.
            includes_first_step = marks[0][1].steps < self._first_step
            rest_spans_window = marks[-1][0] - marks[1][0] + 1e-9 >= self.window.value
            if not (includes_first_step or rest_spans_window):
                break
            marks.popleft()

    def _mark(self, state: State) -> None:
        if self._marks:
            self._pace.mark()
        self._marks.append((state.clock.elapsed(self.window.unit), self.lap()))
