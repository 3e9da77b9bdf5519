"""Optuna's study of a search: it proposes each trial's values, judges its scores, and is kept in SQLite."""

import math
import sqlite3
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainctl.config.sweep import Sweep
from trainctl.reports.results import Result
from trainctl.sweeps.axes import Axis
from trainctl.utils.errors import InputError, RunError
from trainctl.utils.extras import require

optuna = require("optuna", "tune")

DATABASE = "study.db"
_NAME = "trainctl"
_MOST_DRAWS = 2000
_LEAST_RIVALS = 3


class Study:
    """The stored study begins with the first score, because only a running job knows which way is better."""

    def __init__(self, folder: Path, axes: list[Axis], settings: Sweep, seed: int) -> None:
        self._path, self._settings, self._seed = folder / DATABASE, settings, seed
        self._space = {axis.key: _distribution(axis) for axis in axes}
        self._study: Any = None
        self._storage: Any = None
        self._open: dict[str, Any] = {}  # Optuna's trials that have not been told, by run
        self._early: dict[str, tuple[dict[str, str], Result | None]] = {}  # what happened before there was a study
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        if self._path.exists():
            self._connect(None)

    def propose(self, tried: list[dict[str, str]]) -> dict[str, str] | None:
        """Values that are not among the `tried`, or None if there are none left.

        They are drawn from a copy of the study, so that a draw which repeats a trial leaves no trace.
        """
        if len(tried) >= math.prod(map(_size, self._space.values())):
            return None
        seed = (self._seed * 1_000_003 + len(tried)) % 2**32  # so a resumed search draws as an unbroken one
        random = optuna.samplers.RandomSampler(seed)
        sampler = optuna.samplers.TPESampler(seed=seed) if self._settings.sampler == "tpe" else random
        scratch = optuna.create_study(direction=self._study and self._study.direction, sampler=sampler)
        if self._study:
            scratch.add_trials([each for each in self._study.trials if each.params])
        for _ in range(_MOST_DRAWS):
            point = {key: _spelled(value, self._space[key]) for key, value in scratch.ask(self._space).params.items()}
            if point not in tried:
                return point
            scratch.sampler = random
        return None

    def begin(self, run: str, point: dict[str, str]) -> None:
        """An interrupted trial goes on. A failed one gets another try, as Optuna's verdicts are final."""
        if not self._study:
            self._early[run] = point, None
        elif running := next((each for each in self._trials_of(run) if not each.state.is_finished()), None):
            self._open[run] = optuna.Trial(self._study, running._trial_id)
        else:
            params = {key: _parsed(text, self._space[key]) for key, text in point.items()}
            self._study.enqueue_trial(params, {"run": run})
            self._open[run] = self._study.ask(self._space)

    def report(self, run: str, evaluation: int, value: float, mode: str) -> bool:
        """Whether the trial is doing poorly."""
        self._ensure(mode)
        if evaluation not in list(self._trials_of(run))[-1].intermediate_values:
            self._open[run].report(value, evaluation)
        return self._settings.prune and self._below_median(run, evaluation, 1 if mode == "max" else -1)

    def tell(self, result: Result, point: dict[str, str]) -> None:
        """Safe to repeat. It also catches up with a trial that ended after its search had been killed."""
        states = optuna.trial.TrialState
        state = {"finished": states.COMPLETE, "pruned": states.PRUNED, "diverged": states.PRUNED, "failed": states.FAIL}
        if result.best is not None:
            self._ensure(result.mode)
        if not self._study:
            self._early[result.name] = point, result
        elif wanted := states.FAIL if result.status == "finished" and result.best is None else state.get(result.status):
            if result.name not in self._open:
                if [each.state for each in self._trials_of(result.name)][-1:] == [wanted]:
                    return
                self.begin(result.name, point)
            self._study.tell(self._open.pop(result.name), result.best if wanted == states.COMPLETE else None, wanted)

    def close(self) -> None:
        if self._storage:
            self._storage.remove_session()
            self._storage.engine.dispose()

    def _below_median(self, run: str, evaluation: int, sign: int) -> bool:
        """The median stopping rule, on the best scores so far of all trials that came this far.

        Optuna's `MedianPruner` counts only finished trials. Those are the survivors, so its bar soon stops nearly all.
        """
        best = {}
        for trial in self._study.get_trials(deepcopy=False):
            if evaluation in (scores := trial.intermediate_values) and trial.state != optuna.trial.TrialState.FAIL:
                so_far = [sign * score for at, score in scores.items() if at <= evaluation and math.isfinite(score)]
                best[trial.user_attrs.get("run")] = max(so_far, default=-math.inf)
        own = best.pop(run)
        return len(best) >= _LEAST_RIVALS and own < statistics.median(best.values())

    def _ensure(self, mode: str) -> None:
        if not self._study:
            self._connect("maximize" if mode == "max" else "minimize")
            for run, (point, result) in self._early.items():
                if result:
                    self.tell(result, point)
                else:
                    self.begin(run, point)

    def _connect(self, direction: str | None) -> None:
        # The file is opened by a function, since a URL cannot hold every path.
        engine = {"creator": lambda: sqlite3.connect(self._path, timeout=60, check_same_thread=False)}
        try:
            self._storage = optuna.storages.RDBStorage(f"sqlite:///{DATABASE}", engine)
            if direction or optuna.get_all_study_names(self._storage):
                self._study = optuna.create_study(
                    storage=self._storage, study_name=_NAME, direction=direction, load_if_exists=True
                )
        except Exception as error:  # SQLAlchemy, Alembic and Optuna each have classes of their own
            kind = RunError if direction else InputError
            cause = str(error.__cause__ or error).splitlines()[0]
            raise kind(f"Cannot use {self._path}: {cause}. Remove it, and it is rebuilt from the trials.") from None

    def _trials_of(self, run: str) -> Iterator[Any]:
        return (each for each in self._study.get_trials(deepcopy=False) if each.user_attrs.get("run") == run)


def _distribution(axis: Axis) -> Any:
    if (span := axis.span) is None:
        return optuna.distributions.CategoricalDistribution(list(dict.fromkeys(axis.choices)))
    if span.whole:
        return optuna.distributions.IntDistribution(int(span.low), int(span.high), span.log, int(span.step or 1))
    return optuna.distributions.FloatDistribution(span.low, span.high, span.log, span.step)


def _size(space: Any) -> float:
    if hasattr(space, "choices"):
        return len(space.choices)
    return round((space.high - space.low) / space.step) + 1 if space.step else math.inf


def _spelled(value: Any, space: Any) -> str:
    """Four digits are as good as seventeen, and fit a table. A narrow range gets as many as it needs."""
    if not isinstance(value, float):
        return str(value)
    digits = 12 if space.step else 4 + max(0, int(math.log10(abs(value) / (space.high - space.low) or 1)))
    return str(min(max(float(f"{value:.{digits}g}"), space.low), space.high))


def _parsed(text: str, space: Any) -> Any:
    return text if hasattr(space, "choices") else type(space.low)(text)
