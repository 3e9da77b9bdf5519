"""Early stopping."""

from typing import Any

from trainctl.core.hooks import Callback
from trainctl.core.schema import NonNegative, PositiveInt
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class EarlyStopping(Callback):
    """A callback that stops the run when `monitor.metric` no longer improves.

    Args:
        patience: Stop after this many evaluations in a row without improvement.
        min_delta: An improvement must beat the best value by more than this.
    """

    def __init__(self, patience: PositiveInt = 3, min_delta: NonNegative = 0.0) -> None:
        self.patience = patience
        self.min_delta = min_delta
        self._best: float | None = None
        self._waited = 0
        self._monitor: list[str] | None = None

    def on_fit_start(self, state: State) -> None:
        if state.ranking.metric is None:
            raise InputError("Early stopping needs validation data, or monitor.metric=train/loss.")
        monitor = [state.ranking.metric, state.ranking.mode]
        if self._monitor != monitor:  # a run that branches from a checkpoint may monitor another metric
            self._best = None
            self._waited = 0
            self._monitor = monitor

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        metric = str(state.ranking.metric)
        if state.ranking.improves(metrics[metric], self._best, self.min_delta):
            self._best = metrics[metric]
            self._waited = 0
            return
        self._waited += 1
        if self._waited >= self.patience and not state.clock.finished:
            state.request_stop(f"{metric} did not improve in {self._waited} evaluations")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited, "monitor": self._monitor}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._best = saved["best"]
        self._waited = saved["waited"]
        self._monitor = saved["monitor"]
