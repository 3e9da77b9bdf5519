"""`trainctl tune`: trials that Optuna proposes, one after another, until the budget is spent."""

import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from trainctl.config import changes, overrides
from trainctl.config.compose import recompose
from trainctl.config.groups import TARGET, Config
from trainctl.config.imports import locate, use_project
from trainctl.config.sweep import MAX_TRIALS
from trainctl.reports.tables import format_score
from trainctl.storage.files import retrying, write_atomically
from trainctl.storage.results import ENDED, REPEATS, RunResult, read_trial, winner
from trainctl.storage.sweep import SweepRecord, Trial, is_sweep, log_file, read_record
from trainctl.sweeps.folder import open_sweep, refuse_stale_trials
from trainctl.sweeps.folds import wants_all_folds
from trainctl.sweeps.plan import SweepPlan, read_request, sweep_settings
from trainctl.sweeps.pool import TrialQueue, run_pool
from trainctl.sweeps.progress import SweepProgress
from trainctl.sweeps.recipe import recipe_text
from trainctl.sweeps.slots import TrialSlot, prepare_slots
from trainctl.sweeps.study import Study
from trainctl.sweeps.summary import finish_sweep, write_results
from trainctl.utils.commands import display_path
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

RECIPE = "best.yaml"
_DEFAULT_TRIALS = 20
_HOLD_OUT = "data.val_fraction=0.1"
_MAX_INITIAL_FAILURES = 3  # so many failures without one success point to a broken job, not to bad luck
_MAX_INVALID_PROPOSALS = 100

MakeTrial = Callable[[dict[str, str]], Trial]
"""Returns the validated trial at a point of the search space, or raises `InputError`."""


def run_tune(arguments: list[str]) -> int:
    """Start or continue the search that the arguments describe, and return the exit status."""
    use_project(Path.cwd())
    request = read_request(arguments)
    plan = request.plan
    settings = sweep_settings(request.settings)
    if request.launcher:
        raise InputError("`trainctl tune` runs on this machine, with no launcher. Use sweep.parallel=N.")
    if settings.paired:
        raise InputError("'sweep.paired' is for `trainctl fit -m`. A search samples each key independently.")
    configs = validate_space(plan, plan.trial)
    if any(map(_validates_on_test, configs)) and not _began_on_test_split(request.output_dir):
        log.info(f"A search must not choose by the test split, so it sets {_HOLD_OUT}.")
        plan.overrides.append(_HOLD_OUT)
        configs = validate_space(plan, plan.trial)
    for note in plan.compose(plan.corner()).notes:
        log.info(note)
    slots = prepare_slots(configs, settings.parallel)
    space = [axis.text for axis in plan.axes]
    record = SweepRecord(
        "tune", str(Path.cwd()), request.settings, overrides=plan.overrides, space=space, sample=configs[0]
    )
    with open_sweep(request.output_dir, request.name, record) as (folder, stored):
        if stored.trials:
            require_same_search(folder, stored, space, configs[0])
        record.trials = _recompose_trials(stored, plan)
        record.seconds = stored.seconds
        record.split_by = stored.split_by
        return run_search(folder, record, plan, plan.trial, slots)


def validate_space(plan: SweepPlan, make_trial: MakeTrial) -> list[Config]:
    """Validate a config for each choice and for each end of each range, and return them.

    The first is the config at the space's first corner. Each of the others differs from it in one key.
    """
    if not plan.axes:
        raise InputError("There is nothing to search. Give a range, as in 'optimizer.lr=tag(log,interval(1e-4,0.1))'.")
    corner = plan.corner()
    if any(axis.key in REPEATS for axis in plan.axes) or wants_all_folds(plan.compose(corner).config):
        raise InputError("A search over seeds or folds would find only luck. Repeat its winner with `trainctl fit -m`.")
    others = [corner | {axis.key: value} for axis in plan.axes for value in axis.choices_or_bounds()[1:]]
    return [make_trial(point).config for point in (corner, *others)]


def require_same_search(folder: Path, record: SweepRecord, space: list[str], sample: Config) -> None:
    """Raise `InputError` if the record is of a search over a different space or job.

    Its scores would mislead the sampler and the ranking. `sample` is the config at the first corner of `space`.
    """
    stored = recompose(record.sample, []).config  # it may be older than some keys
    differences = [
        str(change) for change in changes.differences(stored, sample) if not change.under(*changes.SPEED_KEYS)
    ]
    if _canonical(space) != _canonical(record.space):
        differences = [f"the space: {' '.join(record.space)} -> {' '.join(space)}"]
    if differences:
        listed = "".join(f"  {difference}\n" for difference in differences)
        raise InputError(
            f"{folder} holds another search:\n{listed}"
            "Put that back to go on with it, or start a new one with another 'output_dir'."
        )


def run_search(
    folder: Path, record: SweepRecord, plan: SweepPlan, make_trial: MakeTrial, slots: list[TrialSlot]
) -> int:
    """Run trials until the budget is spent, write the best as a recipe, and return the exit status."""
    settings = sweep_settings(record.settings)
    refuse_stale_trials(folder, record.trials, Path(record.project_dir))
    if _validates_on_test(record.sample):
        log.warning("An earlier trainctl began this search on the test split, so its best score is too good.")
    record.save(folder)
    with closing(Study(folder, plan.axes, settings, record.sample["seed"])) as study:
        queue = _SearchQueue(folder, record, study, make_trial)
        total = None
        limits = []
        if settings.trials or not settings.timeout:
            total = max(queue.budget, len(record.trials))
            limits.append(f"{total} trials")
        if settings.timeout:
            limits.append(str(settings.timeout))
        log.info(f"A search of {' or '.join(limits)} in {display_path(folder)}")
        with closing(SweepProgress(folder, len(record.trials) - len(queue.waiting), total)) as progress:
            run_pool(folder, record, queue, slots, progress, settings.fail_fast)
    best = winner(write_results(folder, record))
    recipe = _write_recipe(folder, record, best) if best else None
    return finish_sweep(folder, record, record.trials, recipe)


class _SearchQueue(TrialQueue):
    """A queue of the record's trials that have not ended, followed by new ones that the study proposes."""

    def __init__(self, folder: Path, record: SweepRecord, study: Study, make_trial: MakeTrial) -> None:
        super().__init__([])
        self._folder = folder
        self._record = record
        self._study = study
        self._make_trial = make_trial
        settings = sweep_settings(record.settings)
        self.budget = settings.trials or (MAX_TRIALS if settings.timeout else _DEFAULT_TRIALS)
        self._timeout = settings.timeout.value if settings.timeout else float("inf")
        self._started = time.monotonic() - record.seconds
        self._exhausted = False
        self._statuses: list[str] = []  # of the trials that have ended
        for trial in record.trials:
            result = read_trial(folder, record, trial)
            study.tell(result, _point_of(trial, record))
            if result.status in ENDED:
                self._statuses.append(result.status)
            else:
                self.waiting.append(trial)

    def take(self) -> Trial | None:
        trial = super().take() or self._propose()
        if trial:
            for path in self._pruning_files(trial):
                path.unlink(missing_ok=True)
            self._study.begin(trial.name, _point_of(trial, self._record))
        return trial

    def callbacks(self, trial: Trial) -> dict[str, Any]:
        from trainctl.sweeps.pruning import Pruning

        return {"_pruning": Pruning(*self._pruning_files(trial))}

    def poll(self, trial: Trial) -> None:
        """Answer the trial's `Pruning` callback, if it has reported a score."""
        score_file, verdict_file = self._pruning_files(trial)
        if score_file.exists():
            should_prune = self._study.report(trial.name, **json.loads(score_file.read_bytes()))
            score_file.unlink()
            write_atomically(verdict_file, json.dumps(bool(should_prune)))

    def on_trial_end(self, trial: Trial, result: RunResult) -> None:
        self._study.tell(result, _point_of(trial, self._record))
        self._statuses.append(result.status)
        self._save()
        write_results(self._folder, self._record)

    def _propose(self) -> Trial | None:
        """Add a new trial to the record and return it. Return None if the search is to start no more."""
        trials = self._record.trials
        if self._exhausted or len(trials) >= self.budget or time.monotonic() - self._started >= self._timeout:
            return None
        if len(self._statuses) >= _MAX_INITIAL_FAILURES and set(self._statuses) == {"failed"}:
            self._stop_proposing("Every trial so far has failed, so no more are started.")
            return None
        tried = [_point_of(trial, self._record) for trial in trials]
        for _ in range(_MAX_INVALID_PROPOSALS):
            point = self._study.propose(tried)
            if point is None:
                self._stop_proposing("Every point of the space has been tried.")
                return None
            try:
                trial = self._make_trial(point)
            except InputError as error:  # each value is valid, but this combination is not
                log.warning(f"Skipping an invalid proposal. {' '.join(str(error).splitlines())}")
                tried.append(point)
                continue
            trial.name = self._record.next_name()
            trials.append(trial)
            self._save()
            return trial
        self._stop_proposing(f"No valid point of the space was found in {_MAX_INVALID_PROPOSALS} attempts.")
        return None

    def _stop_proposing(self, reason: str) -> None:
        self._exhausted = True
        log.info(reason)

    def _pruning_files(self, trial: Trial) -> tuple[Path, Path]:
        return log_file(self._folder, trial.name, "score"), log_file(self._folder, trial.name, "verdict")

    def _save(self) -> None:
        self._record.seconds = round(time.monotonic() - self._started, 3)
        self._record.save(self._folder)


def _write_recipe(folder: Path, record: SweepRecord, best: RunResult) -> Path:
    config = next(trial.config for trial in record.trials if trial.name == best.name)
    comment = f"The best of {len(record.trials)} trials, with {best.metric} {format_score(best.best)}."
    text = recipe_text(config, comment)
    path = folder / RECIPE
    retrying(lambda: write_atomically(path, text), path)
    return path


def _validates_on_test(config: Config) -> bool:
    data = config["data"]
    return getattr(locate(data[TARGET], f"data.{TARGET}"), "validates_on_test", False) and not data.get("val_fraction")


def _began_on_test_split(folder: Path | None) -> bool:
    """Return whether the folder holds a search whose trials already validate on the test split."""
    if not (folder and is_sweep(folder)):
        return False
    record = read_record(folder)
    return bool(record.trials) and _validates_on_test(record.sample)


def _point_of(trial: Trial, record: SweepRecord) -> dict[str, str]:
    """Recover a trial's point. Its overrides are the search's, with a value in place of each axis."""
    replaced = Counter(trial.overrides) - Counter(record.overrides)
    values = {key: raw for _, key, raw in map(overrides.split, replaced)}
    return {key: str(values[key]) for _, key, _ in map(overrides.split, record.space)}


def _recompose_trials(record: SweepRecord, plan: SweepPlan) -> list[Trial]:
    """Compose the record's trials again, since this command may have changed keys that do not affect results."""
    trials = []
    for old in record.trials:
        trial = plan.trial(_point_of(old, record))
        trial.name = old.name
        trials.append(trial)
    return trials


def _canonical(space: list[str]) -> set[str]:
    return {"".join(text.split()) for text in space}
