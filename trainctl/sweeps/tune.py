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
from trainctl.reports.record import Record, Trial, is_sweep, log_file, read_record
from trainctl.reports.results import ENDED, REPEATS, Result, read_trial
from trainctl.reports.tables import score
from trainctl.reports.verdict import winner
from trainctl.storage.files import retrying, write_atomically
from trainctl.sweeps.closing import conclude, write_results
from trainctl.sweeps.folder import opened
from trainctl.sweeps.folds import wants_all_folds
from trainctl.sweeps.plan import Plan, read_request, sweep_settings
from trainctl.sweeps.pool import Queue, run_pool
from trainctl.sweeps.progress import Progress, nearby
from trainctl.sweeps.recipe import recipe_text
from trainctl.sweeps.slots import prepare_slots
from trainctl.sweeps.staleness import refuse_stale_trials
from trainctl.sweeps.study import Study
from trainctl.sweeps.trial import Slot
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

RECIPE = "best.yaml"
_DEFAULT_TRIALS = 20
_HOLD_OUT = "data.val_fraction=0.1"
_HOPELESS = 3  # so many failures and nothing else are no bad luck

MakeTrial = Callable[[dict[str, str]], Trial]


def run_tune(arguments: list[str]) -> int:
    use_project(Path.cwd())
    request = read_request(arguments)
    plan, settings = request.plan, sweep_settings(request.settings)
    if request.launcher:
        raise InputError("`trainctl tune` runs on this machine, with no launcher. Use sweep.parallel=N.")
    if settings.paired:
        raise InputError("'sweep.paired' is for `trainctl fit -m`. A search draws each key by itself.")
    configs = checked_space(plan, plan.trial)
    begun = request.output_dir and is_sweep(request.output_dir) and read_record(request.output_dir)
    if any(map(_validates_on_test, configs)) and not (begun and begun.trials and _validates_on_test(begun.sample)):
        log.info(f"A search must not choose by the test split, so it sets {_HOLD_OUT}.")
        plan.overrides.append(_HOLD_OUT)
        configs = checked_space(plan, plan.trial)
    for note in plan.compose(plan.corner()).notes:
        log.info(note)
    slots = prepare_slots(configs, settings.parallel)
    space = [axis.text for axis in plan.axes]
    blank = Record("tune", str(Path.cwd()), request.settings, overrides=plan.overrides, space=space, sample=configs[0])
    with opened(request.output_dir, request.name, blank) as (folder, record):
        if record.trials:
            refuse_other_search(folder, record, space, configs[0])
        blank.trials, blank.seconds = _carried_over(record, plan), record.seconds
        blank.split_by = record.split_by
        return search(folder, blank, plan, plan.trial, slots)


def checked_space(plan: Plan, make: MakeTrial) -> list[Config]:
    """The configs with each choice, and each end of each range. The first is the corner's."""
    if not plan.axes:
        raise InputError("There is nothing to search. Give a range, as in 'optimizer.lr=tag(log,interval(1e-4,0.1))'.")
    corner = plan.corner()
    if any(axis.key in REPEATS for axis in plan.axes) or wants_all_folds(plan.compose(corner).config):
        raise InputError("A search over seeds or folds would find only luck. Repeat its winner with `trainctl fit -m`.")
    others = [corner | {axis.key: value} for axis in plan.axes for value in axis.landmarks()[1:]]
    return [make(point).config for point in (corner, *others)]


def refuse_other_search(folder: Path, record: Record, space: list[str], sample: Config) -> None:
    """Scores from another job or another space would mislead the sampler and the ranking."""
    stored = recompose(record.sample, []).config  # it may be older than some keys
    found = [str(each) for each in changes.differences(stored, sample) if not each.under(*changes.HARMLESS)]
    if _canonical(space) != _canonical(record.space):
        found = [f"the space: {' '.join(record.space)} -> {' '.join(space)}"]
    if found:
        raise InputError(
            f"{folder} holds another search:\n" + "".join(f"  {each}\n" for each in found) + "Put that back to go on "
            "with it, or start a new one with another 'output_dir'."
        )


def search(folder: Path, record: Record, plan: Plan, make: MakeTrial, slots: list[Slot]) -> int:
    settings = sweep_settings(record.settings)
    refuse_stale_trials(folder, record.trials, Path(record.project_dir))
    if _validates_on_test(record.sample):
        log.warning("An earlier trainctl began this search on the test split, so its best score is too good.")
    record.save(folder)
    with closing(Study(folder, plan.axes, settings, record.sample["seed"])) as study:
        queue = _Proposals(folder, record, study, make)
        total = max(queue.budget, len(record.trials)) if settings.trials or not settings.timeout else None
        limits = [f"{total} trials"] * bool(total) + [str(settings.timeout)] * bool(settings.timeout)
        log.info(f"A search of {' or '.join(limits)} in {nearby(folder)}")
        with closing(Progress(folder, len(record.trials) - len(queue.waiting), total)) as progress:
            run_pool(folder, record, queue, slots, progress, settings.fail_fast)
    recipe = None
    if best := winner(write_results(folder, record)):
        config = next(trial.config for trial in record.trials if trial.name == best.name)
        text = recipe_text(config, f"The best of {len(record.trials)} trials, with {best.metric} {score(best.best)}.")
        retrying(lambda: write_atomically(folder / RECIPE, text), recipe := folder / RECIPE)
    return conclude(folder, record, record.trials, recipe)


class _Proposals(Queue):
    """First the trials that have not ended, then new ones."""

    def __init__(self, folder: Path, record: Record, study: Study, make: MakeTrial) -> None:
        self._folder, self._record, self._study, self._make = folder, record, study, make
        settings = sweep_settings(record.settings)
        self.budget = settings.trials or (MAX_TRIALS if settings.timeout else _DEFAULT_TRIALS)
        self._timeout = settings.timeout.value if settings.timeout else float("inf")
        self._started = time.monotonic() - record.seconds
        self._spent = False
        results = [read_trial(folder, record, trial) for trial in record.trials]
        for trial, result in zip(record.trials, results, strict=True):
            study.tell(result, self._point(trial))
        super().__init__([each for each, it in zip(record.trials, results, strict=True) if it.status not in ENDED])
        self._outcomes = [result.status for result in results if result.status in ENDED]

    def take(self) -> Trial | None:
        if trial := super().take() or self._propose():
            for suffix in ("score", "verdict"):
                log_file(self._folder, trial.name, suffix).unlink(missing_ok=True)
            self._study.begin(trial.name, self._point(trial))
        return trial

    def callbacks(self, trial: Trial) -> dict[str, Any]:
        from trainctl.sweeps.pruning import Pruning

        return {"_pruning": Pruning(*(log_file(self._folder, trial.name, suffix) for suffix in ("score", "verdict")))}

    def attend(self, trial: Trial) -> None:
        if (question := log_file(self._folder, trial.name, "score")).exists():
            poor = self._study.report(trial.name, **json.loads(question.read_bytes()))
            question.unlink()
            write_atomically(log_file(self._folder, trial.name, "verdict"), json.dumps(bool(poor)))

    def ended(self, trial: Trial, result: Result) -> None:
        self._study.tell(result, self._point(trial))
        self._outcomes.append(result.status)
        self._save()
        write_results(self._folder, self._record)

    def _propose(self) -> Trial | None:
        trials = self._record.trials
        if self._spent or len(trials) >= self.budget or time.monotonic() - self._started >= self._timeout:
            return None
        if len(self._outcomes) >= _HOPELESS and set(self._outcomes) == {"failed"}:
            return self._give_up("Every trial so far has failed, so no more are started.")
        tried = [self._point(trial) for trial in trials]
        for _ in range(100):
            if (point := self._study.propose(tried)) is None:
                return self._give_up("Every point of the space has been tried.")
            try:
                trial = self._make(point)
            except InputError as error:  # each value is sound, but not with these others
                log.warning(f"A proposal is passed over. {' '.join(str(error).splitlines())}")
                tried.append(point)
                continue
            trial.name = self._record.next_name()
            trials.append(trial)
            self._save()
            return trial
        return self._give_up("No valid point of the space was found in 100 draws.")

    def _give_up(self, why: str) -> Trial | None:
        self._spent = True
        log.info(why)
        return None

    def _point(self, trial: Trial) -> dict[str, str]:
        return _point_of(trial, self._record)

    def _save(self) -> None:
        self._record.seconds = round(time.monotonic() - self._started, 3)
        self._record.save(self._folder)


def _validates_on_test(config: Config) -> bool:
    data = config["data"]
    return getattr(locate(data[TARGET], f"data.{TARGET}"), "validates_on_test", False) and not data.get("val_fraction")


def _point_of(trial: Trial, record: Record) -> dict[str, str]:
    """A trial's overrides are the search's, with a value in place of each axis."""
    own = {key: raw for _, key, raw in map(overrides.split, Counter(trial.overrides) - Counter(record.overrides))}
    return {key: str(own[key]) for _, key, _ in map(overrides.split, record.space)}


def _carried_over(record: Record, plan: Plan) -> list[Trial]:
    """The folder's trials, composed anew, as this command may have changed what is harmless."""
    trials = []
    for old in record.trials:
        trials.append(plan.trial(_point_of(old, record)))
        trials[-1].name = old.name
    return trials


def _canonical(space: list[str]) -> set[str]:
    return {"".join(text.split()) for text in space}
