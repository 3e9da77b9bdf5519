"""An exponential moving average of the weights."""

from typing import Any

import torch

from trainctl.algorithms.timing import in_steps, planned, positive, require_countable, updates_between
from trainctl.algorithms.weights.averaging import WeightAverage
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction
from trainctl.core.state import State
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class EMA(Algorithm):
    """Evaluation and checkpoints use the average, while training goes on with the raw weights."""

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
        self.smoothing, self.ema_start, self.update_interval = smoothing, Duration.parse(ema_start), update_interval
        self._half_life = self.half_life if smoothing is None else None
        by_epoch = self._half_life is not None and self._half_life.unit == "ep"
        self._interval = positive(update_interval or ("1ep" if by_epoch else "1ba"), "algorithm.ema.update_interval")

    def start(self, state: State) -> None:
        require_countable(state, "ema", ema_start=self.ema_start, update_interval=self._interval)
        if self._half_life:
            require_countable(state, "ema", half_life=self._half_life)
        self._average, self._updated = WeightAverage(state, "ema", buffers=True), 0
        if plan := planned(state, self.ema_start, self._interval):
            self._check_plan(state, *plan)

    def before_step(self, state: State) -> None:
        self._periods = state.clock.periods(self._interval)

    def after_step(self, state: State) -> None:
        clock = state.clock
        if clock.periods(self._interval) > self._periods and clock.reached(self.ema_start):
            self._average.add(1 - self._kept(state, clock.step - self._updated))
            self._updated = clock.step

    def eval_weights(self) -> dict[str, torch.Tensor] | None:
        return self._average.weights()

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average.values, "updated": self._updated}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._average.load(saved["average"])
        self._updated = saved["updated"]

    def _kept(self, state: State, steps: int) -> float:
        """The old average's share in an update that comes `steps` after the one before."""
        return 2 ** (-steps / in_steps(state.clock, self._half_life)) if self._half_life else self.smoothing or 0.0

    def _check_plan(self, state: State, first: int, every: int, last: int) -> None:
        updates = updates_between(state.clock, first, last, self._interval)
        if updates < 2:
            raise InputError(
                f"ema would have nothing to average in this run of {last:,} steps, from {self.ema_start} on and every "
                f"{self._interval}. Lower 'algorithm.ema.ema_start' or 'algorithm.ema.update_interval'."
            )
        if 0.1 < (stale := self._kept(state, every) ** (updates - 1)) < 1:
            key = "half_life" if self._half_life else "smoothing"
            log.warning(
                f"At the end of this run, {stale:.0%} of the average that is evaluated and saved will still be its "
                f"first weights. Lower 'algorithm.ema.{key}'."
            )
