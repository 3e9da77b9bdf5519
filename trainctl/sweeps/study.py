"""Optuna's study of a search: it proposes each trial's values, decides which to prune, and is stored in SQLite."""

import math
import sqlite3
import statistics
from pathlib import Path
from typing import Any

from trainctl.config.sweep import Sweep
from trainctl.storage.results import RunResult
from trainctl.sweeps.axes import Axis
from trainctl.utils.errors import InputError, RunError
from trainctl.utils.extras import require

optuna = require("optuna", "experiments")

DATABASE = "study.db"
_NAME = "trainctl"
_MAX_SAMPLING_ATTEMPTS = 2000
_MIN_TRIALS_FOR_MEDIAN = 3


class Study:
    """An Optuna study whose trials are identified by the names of their runs.

    The stored study is created at the first score, because only a running job knows whether higher or lower is better.
    """

    def __init__(self, folder: Path, axes: list[Axis], settings: Sweep, seed: int) -> None:
        self._path = folder / DATABASE
        self._settings = settings
        self._seed = seed
        self._space = {axis.key: _distribution(axis) for axis in axes}
        self._study: Any = None
        self._storage: Any = None
        self._open_trials: dict[str, Any] = {}  # Optuna's trials that have no result yet, by run
        self._backlog: dict[str, tuple[dict[str, str], RunResult | None]] = {}  # events from before the study existed
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        if self._path.exists():
            self._connect(None)

    def propose(self, tried: list[dict[str, str]]) -> dict[str, str] | None:
        """Return a point that is not among the `tried`, or None if none is left.

        Points are sampled from a copy of the study, so that a sample which repeats a trial is not recorded.
        """
        if len(tried) >= math.prod(map(_num_values, self._space.values())):
            return None
        # Seeded by the number of trials, so that a resumed search samples as an uninterrupted one does.
        seed = (self._seed * 1_000_003 + len(tried)) % 2**32
        random_sampler = optuna.samplers.RandomSampler(seed)
        sampler = optuna.samplers.TPESampler(seed=seed) if self._settings.sampler == "tpe" else random_sampler
        scratch = optuna.create_study(direction=self._study.direction if self._study else None, sampler=sampler)
        if self._study:
            scratch.add_trials([trial for trial in self._study.trials if trial.params])
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            params = scratch.ask(self._space).params
            point = {key: _format_param(value, self._space[key]) for key, value in params.items()}
            if point not in tried:
                return point
            scratch.sampler = random_sampler
        return None

    def begin(self, run: str, point: dict[str, str]) -> None:
        """Record that a run has started.

        An interrupted run continues its Optuna trial. A failed run gets a new one, since Optuna's end states are final.
        """
        if not self._study:
            self._backlog[run] = point, None
        elif unfinished := [trial for trial in self._trials_of(run) if not trial.state.is_finished()]:
            self._open_trials[run] = optuna.Trial(self._study, unfinished[0]._trial_id)
        else:
            params = {key: _parse_param(text, self._space[key]) for key, text in point.items()}
            self._study.enqueue_trial(params, {"run": run})
            self._open_trials[run] = self._study.ask(self._space)

    def report(self, run: str, evaluation: int, value: float, mode: str) -> bool:
        """Record a run's score at its numbered `evaluation`, and return whether the run should be pruned."""
        self._ensure_study(mode)
        if evaluation not in self._trials_of(run)[-1].intermediate_values:
            self._open_trials[run].report(value, evaluation)
        return self._settings.prune and self._below_median(run, evaluation, 1 if mode == "max" else -1)

    def tell(self, result: RunResult, point: dict[str, str]) -> None:
        """Record a run's final result, if it has one.

        This is safe to repeat, and also catches up with a trial that ended after its search had been killed.
        """
        if result.best is not None:
            self._ensure_study(result.mode)
        if not self._study:
            self._backlog[result.name] = point, result
            return
        state = _end_state(result)
        if state is None:
            return
        if result.name not in self._open_trials:
            earlier = self._trials_of(result.name)
            if earlier and earlier[-1].state == state:
                return
            self.begin(result.name, point)
        value = result.best if state == optuna.trial.TrialState.COMPLETE else None
        self._study.tell(self._open_trials.pop(result.name), value, state)

    def close(self) -> None:
        if self._storage:
            self._storage.remove_session()
            self._storage.engine.dispose()

    def _below_median(self, run: str, evaluation: int, sign: int) -> bool:
        """Apply the median stopping rule to the best scores so far of all trials that reached this evaluation.

        Optuna's `MedianPruner` counts only finished trials. Those are the survivors, so it soon prunes nearly all.
        """
        best_by_run = {}
        for trial in self._study.get_trials(deepcopy=False):
            scores = trial.intermediate_values
            if evaluation in scores and trial.state != optuna.trial.TrialState.FAIL:
                so_far = [sign * score for at, score in scores.items() if at <= evaluation and math.isfinite(score)]
                best_by_run[trial.user_attrs.get("run")] = max(so_far, default=-math.inf)
        best = best_by_run.pop(run)
        return len(best_by_run) >= _MIN_TRIALS_FOR_MEDIAN and best < statistics.median(best_by_run.values())

    def _ensure_study(self, mode: str) -> None:
        """Create the stored study if there is none, and replay the backlog into it."""
        if not self._study:
            self._connect("maximize" if mode == "max" else "minimize")
            for run, (point, result) in self._backlog.items():
                if result:
                    self.tell(result, point)
                else:
                    self.begin(run, point)

    def _connect(self, direction: str | None) -> None:
        """Open the database and load its study. With a `direction`, create the study if it is missing."""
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

    def _trials_of(self, run: str) -> list[Any]:
        return [trial for trial in self._study.get_trials(deepcopy=False) if trial.user_attrs.get("run") == run]


def _end_state(result: RunResult) -> Any:
    """Return Optuna's state for a run that has ended, or None for one that may still continue."""
    states = optuna.trial.TrialState
    if result.status == "finished":
        return states.FAIL if result.best is None else states.COMPLETE
    return {"pruned": states.PRUNED, "diverged": states.PRUNED, "failed": states.FAIL}.get(result.status)


def _distribution(axis: Axis) -> Any:
    numbers = axis.numbers
    if numbers is None:
        return optuna.distributions.CategoricalDistribution(list(dict.fromkeys(axis.choices)))
    if numbers.integer:
        step = int(numbers.step or 1)
        return optuna.distributions.IntDistribution(int(numbers.low), int(numbers.high), numbers.log, step)
    return optuna.distributions.FloatDistribution(numbers.low, numbers.high, numbers.log, numbers.step)


def _num_values(distribution: Any) -> float:
    if hasattr(distribution, "choices"):
        return len(distribution.choices)
    if not distribution.step:
        return math.inf
    return round((distribution.high - distribution.low) / distribution.step) + 1


def _format_param(value: Any, distribution: Any) -> str:
    """Format a sampled value for an override.

    A continuous value is rounded to four digits, which are as good as seventeen and fit a table. A narrow range gets
    as many more as it needs.
    """
    if not isinstance(value, float):
        return str(value)
    if distribution.step:
        digits = 12
    else:
        narrowness = abs(value) / (distribution.high - distribution.low)
        digits = 4 + max(0, int(math.log10(narrowness or 1)))
    rounded = float(f"{value:.{digits}g}")
    return str(min(max(rounded, distribution.low), distribution.high))


def _parse_param(text: str, distribution: Any) -> Any:
    return text if hasattr(distribution, "choices") else type(distribution.low)(text)
