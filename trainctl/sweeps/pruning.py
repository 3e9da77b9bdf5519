"""A trial's side of pruning: at each evaluation it reports its score to the search, and waits for the decision.

They communicate through two files, so only the search writes to the study, however many trials and ranks there are.
"""

import json
import time
from pathlib import Path

from trainctl.core.hooks import Callback
from trainctl.core.state import State
from trainctl.runtime import signals
from trainctl.storage.files import write_atomically
from trainctl.storage.results import PRUNED
from trainctl.utils.errors import InputError

GRACE_FRACTION = 0.2
"""The first part of a run is never pruned, since a slow start says little while the learning rate warms up."""


class Pruning(Callback):
    """A callback that stops its trial when the search decides to prune it.

    Args:
        score_file: Where the trial writes each evaluation's score.
        verdict_file: Where the search writes whether to prune the trial.
    """

    def __init__(self, score_file: Path, verdict_file: Path) -> None:
        self._score_file = score_file
        self._verdict_file = verdict_file

    def on_fit_start(self, state: State) -> None:
        if state.ranking.metric is None:
            raise InputError("A search needs validation data, or monitor.metric=train/loss.")

    def on_eval_end(self, state: State, metrics: dict[str, float]) -> None:
        if state.ranks.rank:
            return
        interval = state.settings.eval_interval
        clock = state.clock
        # Evaluations are counted and not steps, so that trials with different batch sizes are comparable.
        evaluation = clock.periods(interval) if interval else 1
        score = {"evaluation": evaluation, "value": metrics[str(state.ranking.metric)], "mode": state.ranking.mode}
        write_atomically(self._score_file, json.dumps(score))
        while not self._verdict_file.exists():
            if signals.received():
                return
            time.sleep(0.005)
        should_prune = json.loads(self._verdict_file.read_bytes())
        self._verdict_file.unlink()
        past_grace = clock.progress >= GRACE_FRACTION - 1e-9
        if should_prune and past_grace and not clock.finished and state.stop_request is None:
            state.request_stop(f"{PRUNED}, as {state.ranking.metric} was worse than the median of the other trials")
