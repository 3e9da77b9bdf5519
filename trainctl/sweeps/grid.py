"""`trainctl fit -m`: every point of a grid as a trial."""

import copy
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

from trainctl.config import changes, overrides
from trainctl.config.compose import recompose
from trainctl.config.groups import flatten
from trainctl.config.imports import use_project
from trainctl.config.layers import merge
from trainctl.reports.record import Record, Trial
from trainctl.reports.results import ENDED, Result, read_trial
from trainctl.reports.tables import shown
from trainctl.sweeps.axes import grid
from trainctl.sweeps.closing import conclude, write_results
from trainctl.sweeps.folder import opened
from trainctl.sweeps.folds import with_folds
from trainctl.sweeps.launched import run_launched
from trainctl.sweeps.launchers import make_launcher
from trainctl.sweeps.plan import Request, described, label, read_request, sweep_settings
from trainctl.sweeps.pool import Queue, run_pool
from trainctl.sweeps.progress import Progress, nearby
from trainctl.sweeps.slots import prepare_slots
from trainctl.sweeps.staleness import refuse_stale_trials
from trainctl.sweeps.trial import Slot
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


def run_grid(arguments: list[str], with_space: bool) -> int:
    use_project(Path.cwd())
    request = read_request(arguments, with_space)
    trials = _trials(request)
    blank = Record("grid", str(Path.cwd()), request.settings, request.launcher)
    slots = resources(blank, trials)
    with opened(request.output_dir, request.name, blank) as (folder, record):
        record.project_dir, record.settings, record.launcher = blank.project_dir, blank.settings, blank.launcher
        return carry_out(folder, record, _enter(record, trials), slots)


def resources(record: Record, trials: list[Trial]) -> list[Slot]:
    """Check that the trials can be run as the record asks. A launcher needs no slots."""
    parallel = sweep_settings(record.settings).parallel
    if not record.launcher:
        return prepare_slots([trial.config for trial in trials], min(parallel, len(trials)))
    if parallel > 1:
        raise InputError("'sweep.parallel' is for trainctl's own launcher. Use one of them, not both.")
    make_launcher(record.launcher, [trial.config for trial in trials], Path.cwd())
    return []


def carry_out(folder: Path, record: Record, asked: list[Trial], slots: list[Slot]) -> int:
    """Run those of the `asked` trials that have not finished."""
    refuse_stale_trials(folder, record.trials, Path(record.project_dir))
    record.save(folder)
    write_results(folder, record)
    waiting = [trial for trial in asked if read_trial(folder, record, trial).status not in ENDED]
    done, fail_fast = len(asked) - len(waiting), sweep_settings(record.settings).fail_fast
    already = f", of which {done} had finished" if done else ""
    log.info(f"{len(asked)} trial{'s' * (len(asked) > 1)} in {nearby(folder)}{already}")
    queue = _Recording(folder, record, waiting)
    with closing(Progress(folder, done, len(asked))) as progress:
        if record.launcher and waiting:
            run_launched(folder, record, queue, progress, fail_fast)
        else:
            run_pool(folder, record, queue, slots, progress, fail_fast)
    return conclude(folder, record, asked)


class _Recording(Queue):
    def __init__(self, folder: Path, record: Record, trials: list[Trial]) -> None:
        super().__init__(trials)
        self._folder, self._record = folder, record

    def ended(self, trial: Trial, result: Result) -> None:
        write_results(self._folder, self._record)


def _trials(request: Request) -> list[Trial]:
    plan, settings = request.plan, sweep_settings(request.settings)
    if settings.trials or settings.timeout:
        log.warning("'sweep.trials' and 'sweep.timeout' are the budget of `trainctl tune`. A grid runs whole.")
    points = grid(plan.axes, settings.paired)
    composed = [plan.compose(point) for point in points]
    for note in dict.fromkeys(note for each in composed for note in each.notes):
        log.info(note)
    trials: dict[str, Trial] = {}
    for trial in with_folds(plan, list(zip(points, composed, strict=True))):
        if (first := trials.setdefault(repr(sorted(flatten(trial.config).items())), trial)) is not trial:
            log.warning(f"{described(trial.values)} is the same job as {described(first.values)}, so it runs once.")
    return list(trials.values())


def _enter(record: Record, trials: list[Trial]) -> list[Trial]:
    """Add the trials that the record lacks. Those that it has already keep their folders, and none is dropped."""
    unmatched, defaults = defaultdict(list), recompose({}, []).config
    for old in record.trials:
        old.config = merge(copy.deepcopy(defaults), old.config)  # it may be older than some keys
    # The keys that every trial has narrow the search, since to compare each pair would be slow in a large grid.
    shared = set.intersection(*(set(flatten(trial.config)) for trial in (*record.trials, *trials)))
    for old in record.trials:
        unmatched[_identity(old, shared)].append(old)
    for trial in trials:
        candidates = unmatched[_identity(trial, shared)]
        if same := [old for old in candidates if _is_same_job(old, trial)]:
            candidates.remove(same[0])
            trial.name, trial.values = same[0].name, same[0].values | trial.values
            record.trials[record.trials.index(same[0])] = trial
        else:
            trial.name = record.next_name()
            record.trials.append(trial)
    if others := len(record.trials) - len(trials):
        log.info(f"The folder has {others} other trial{'s' * (others > 1)} from before, which the table includes.")
        _tell_apart(record.trials)
    return trials


def _identity(trial: Trial, keys: set[str]) -> str:
    return repr(sorted(item for item in flatten(trial.config).items() if item[0] in keys and _counts(item[0])))


def _is_same_job(old: Trial, new: Trial) -> bool:
    """A key that cannot change the result still tells trials apart when it is swept."""
    differences = changes.differences(old.config, new.config)
    return not any(_counts(change.key) or change.under(*old.values, *new.values) for change in differences)


def _tell_apart(trials: list[Trial]) -> None:
    """Trials from several commands need a column for whatever differs between those commands."""
    typed = [_typed(trial) for trial in trials]
    flat = [flatten(trial.config) for trial in trials]
    keys = {key: None for trial in trials for key in trial.values}
    keys |= {key: None for each in typed for key in each if _counts(key) and len({it.get(key) for it in typed}) > 1}
    twins = defaultdict(list)
    for trial, given, config in zip(trials, typed, flat, strict=True):
        defaults = {key: given.get(key, shown(config[key]) if key in config else "") for key in keys}
        trial.values = defaults | trial.values
        twins[repr(trial.values)].append(trial)
    # What is left can only be an edit to a config file.
    edits = [changes.differences(group[0].config, other.config) for group in twins.values() for other in group[1:]]
    for key in (change.key for edit in edits for change in edit if _counts(change.key)):
        for trial, config in zip(trials, flat, strict=True):
            trial.values.setdefault(key, shown(config[key]) if key in config else "")


def _typed(trial: Trial) -> dict[str, str]:
    typed = {}
    for _, key, raw in map(overrides.split, trial.overrides):
        with suppress(InputError):  # a path with a comma, which has gone since
            typed[key] = "(removed)" if raw is None else label(key, raw)
    return typed


def _counts(key: str) -> bool:
    return not changes.Change(key, None, None).under(*changes.HARMLESS, "project_dir")
