"""An exponential moving average of the weights."""

from typing import Any

import torch

from trainctl.algorithms.timing import in_steps, planned_steps, positive, require_countable, updates_between
from trainctl.algorithms.weights.averaging import WeightAverage
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction
from trainctl.core.state import State
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class EMA(Algorithm):
    """An exponential moving average of the trainable weights and the floating-point buffers.

    It averages the trainable weights and the floating-point buffers, which costs one more copy of them. Evaluation,
    `predict`, `export` and `model.safetensors` use the average. Training continues with the raw weights, which are
    saved for resuming.

    Args:
        half_life: After this long, a step's weights count half.
        smoothing: The old average's weight in each update, such as 0.999. It replaces `half_life`.
        ema_start: The average begins as a copy of the weights at the first update from here on.
        update_interval: The time between updates. None means `1ba`, or `1ep` for a `half_life` in epochs.
    """

    rank = 950  # after SWA, so that it follows what that does to the weights

    def __init__(
        self,
        half_life: Duration | str | None = "0.05dur",
        smoothing: Fraction | None = None,
        ema_start: Duration | str = "0dur",
        update_interval: Duration | str | None = None,
    ) -> None:
        if smoothing == 1 or (smoothing is None and half_life is None):
            raise InputError("ema needs a 'half_life', or a 'smoothing' below 1.")
        self.half_life = None if half_life is None else positive(half_life, "algorithm.ema.half_life")
        self.smoothing = smoothing
        self.ema_start = Duration.parse(ema_start)
        self.update_interval = update_interval
        self._half_life = self.half_life if smoothing is None else None
        by_epoch = self._half_life is not None and self._half_life.unit == "ep"
        default_interval = "1ep" if by_epoch else "1ba"
        self._interval = positive(update_interval or default_interval, "algorithm.ema.update_interval")

    def start(self, state: State) -> None:
        require_countable(state, "ema", ema_start=self.ema_start, update_interval=self._interval)
        if self._half_life:
            require_countable(state, "ema", half_life=self._half_life)
        self._average = WeightAverage(state, "ema", buffers=True)
        self._last_update_step = 0
        if plan := planned_steps(state, self.ema_start, self._interval):
            self._check_plan(state, *plan)

    def before_step(self, state: State) -> None:
        self._periods = state.clock.periods(self._interval)

    def after_step(self, state: State) -> None:
        clock = state.clock
        if clock.periods(self._interval) > self._periods and clock.reached(self.ema_start):
            self._average.add(1 - self._decay(state, clock.step - self._last_update_step))
            self._last_update_step = clock.step

    def eval_weights(self) -> dict[str, torch.Tensor] | None:
        return self._average.weights()

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average.values, "updated": self._last_update_step}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._average.load(saved["average"])
        self._last_update_step = saved["updated"]

    def _decay(self, state: State, steps: int) -> float:
        """Return the old average's weight in an update that comes `steps` after the previous one."""
        if self._half_life:
            return 2 ** (-steps / in_steps(state.clock, self._half_life))
        return self.smoothing or 0.0

    def _check_plan(self, state: State, first: int, every: int, last: int) -> None:
        """Refuse a run with fewer than two updates, and warn if the first weights would remain a large part."""
        updates = updates_between(state.clock, first, last, self._interval)
        if updates < 2:
            raise InputError(
                f"ema would have nothing to average in this run of {last:,} steps, from {self.ema_start} on and every "
                f"{self._interval}. Lower 'algorithm.ema.ema_start' or 'algorithm.ema.update_interval'."
            )
        stale = self._decay(state, every) ** (updates - 1)
        if 0.1 < stale < 1:
            key = "half_life" if self._half_life else "smoothing"
            log.warning(
                f"At the end of this run, {stale:.0%} of the average that is evaluated and saved will still be its "
                f"first weights. Lower 'algorithm.ema.{key}'."
            )
