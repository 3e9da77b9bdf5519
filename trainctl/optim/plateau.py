"""The one schedule that follows a score, and so has state."""

from typing import Annotated, Any

from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.core.schema import Count, Fraction, NonNegative, PositiveInt, Range
from trainctl.core.state import State
from trainctl.optim.schedules import WarmedUp
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class PlateauSchedule(WarmedUp):
    """Multiplied by `gamma` when `monitor.metric` has not improved in `patience` evaluations in a row."""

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
        self.floor, self.gamma, self.patience = floor, gamma, patience
        self.min_delta, self.cooldown = min_delta, cooldown
        self._reset()

    def _reset(self) -> None:
        self._factor = 1.0
        self._best: float | None = None
        self._waited = self._resting = 0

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
        excused = self._resting > 0 or state.clock.step < state.clock.steps(self.warmup)
        self._waited = 0 if improved or excused else self._waited + 1
        self._resting = max(0, self._resting - 1)
        if self._waited >= self.patience:
            before, self._factor = self._factor, max(self.floor, self._factor * self.gamma)
            self._waited, self._resting = 0, self.cooldown
            if self._factor < before:
                log.info(f"{name} has stopped improving, so the rate falls to {self._factor:.3g} of its peak.")

    def state_dict(self) -> dict[str, Any]:
        return {"factor": self._factor, "best": self._best, "waited": self._waited, "resting": self._resting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._factor, self._best = state["factor"], state["best"]
        self._waited, self._resting = state["waited"], state["resting"]
