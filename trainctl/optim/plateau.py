"""The one schedule that follows a metric, and so has state to save."""

from typing import Annotated, Any

from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.core.schema import Count, Fraction, NonNegative, PositiveInt, Range
from trainctl.core.state import State
from trainctl.optim.schedules import WarmupSchedule
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class PlateauSchedule(WarmupSchedule):
    """A rate that drops by a factor whenever `monitor.metric` stops improving.

    Args:
        warmup: The rate first rises from 0 over this long. Evaluations during it are not counted.
        floor: The lowest rate, as a fraction of the peak.
        gamma: Each drop multiplies the rate by this.
        patience: Evaluations in a row without improvement that cause a drop.
        min_delta: An improvement must beat the best value by more than this.
        cooldown: Evaluations after a drop that are not counted.
    """

    def __init__(
        self,
        warmup: Duration | str | None = None,
        floor: Fraction = 0.0,
        gamma: Annotated[float, Range(0, 1, above=True)] = 0.1,
        patience: PositiveInt = 3,
        min_delta: NonNegative = 0.0,
        cooldown: Count = 0,
    ) -> None:
        super().__init__(warmup)
        self.floor = floor
        self.gamma = gamma
        self.patience = patience
        self.min_delta = min_delta
        self.cooldown = cooldown
        self._reset()

    def _reset(self) -> None:
        self._factor = 1.0
        self._best: float | None = None
        self._waited = self._cooldown_left = 0

    def start(self, state: State) -> None:
        super().start(state)
        if state.ranking.metric is None:
            raise InputError(
                "scheduler=plateau follows 'monitor.metric', but there is no validation data. "
                "Add some, or set monitor.metric=train/loss."
            )
        if state.settings.eval_interval is None:
            raise InputError("scheduler=plateau acts after each evaluation, so 'eval_interval' cannot be null.")
        self._reset()

    def after_warmup(self, clock: Clock, warmup: float) -> float:
        return self._factor

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        name = state.ranking.metric
        assert name is not None
        improved = state.ranking.improves(metrics[name], self._best, self.min_delta)
        if improved:
            self._best = metrics[name]
        exempt = self._cooldown_left > 0 or state.clock.step < state.clock.steps(self.warmup)
        self._waited = 0 if improved or exempt else self._waited + 1
        self._cooldown_left = max(0, self._cooldown_left - 1)
        if self._waited >= self.patience:
            before = self._factor
            self._factor = max(self.floor, self._factor * self.gamma)
            self._waited = 0
            self._cooldown_left = self.cooldown
            if self._factor < before:
                log.info(f"{name} has stopped improving, so the rate falls to {self._factor:.3g} of its peak.")

    def state_dict(self) -> dict[str, Any]:
        return {"factor": self._factor, "best": self._best, "waited": self._waited, "resting": self._cooldown_left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._factor = state["factor"]
        self._best = state["best"]
        self._waited = state["waited"]
        self._cooldown_left = state["resting"]
