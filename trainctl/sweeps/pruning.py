"""A trial's side of pruning: at each evaluation it hands its score to the search, and waits for the verdict.

They talk through two files, so only the search writes to the study, however many trials and ranks there are.
"""

import json
import time
from pathlib import Path

from trainctl.core.hooks import Callback
from trainctl.core.state import State
from trainctl.reports.results import PRUNED
from trainctl.runtime import signals
from trainctl.storage.files import write_atomically
from trainctl.utils.errors import InputError

GRACE = 0.2
"""The share of a run in which it is not pruned, since a slow start says little while the learning rate warms up."""


class Pruning(Callback):
    def __init__(self, question: Path, answer: Path) -> None:
        self._question, self._answer = question, answer

    def on_fit_start(self, state: State) -> None:
        if state.ranking.metric is None:
            raise InputError("A search needs validation data, or monitor.metric=train/loss.")

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        interval, clock = state.settings.eval_interval, state.clock
        if state.ranks.rank:
            return
        # Evaluations are counted and not steps, so that trials with different batch sizes compare.
        evaluation = clock.periods(interval) if interval else 1
        score = {"evaluation": evaluation, "value": metrics[str(state.ranking.metric)], "mode": state.ranking.mode}
        write_atomically(self._question, json.dumps(score))
        while not self._answer.exists():
            if signals.received():
                return
            time.sleep(0.005)
        poor = json.loads(self._answer.read_bytes())
        self._answer.unlink()
        if poor and clock.progress >= GRACE - 1e-9 and not clock.finished and state.stop_request is None:
            state.request_stop(f"{PRUNED}, as {state.ranking.metric} was worse than the median of the other trials")
