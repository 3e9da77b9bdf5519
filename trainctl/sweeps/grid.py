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
from trainctl.reports.tables import format_overrides, format_value
from trainctl.storage.results import ENDED, RunResult, read_trial
from trainctl.storage.sweep import SweepRecord, Trial
from trainctl.sweeps.axes import grid
from trainctl.sweeps.folder import open_sweep, refuse_stale_trials
from trainctl.sweeps.folds import expand_folds
from trainctl.sweeps.launcher_monitor import run_with_launcher
from trainctl.sweeps.launchers import make_launcher
from trainctl.sweeps.plan import SweepRequest, read_request, sweep_settings, unquoted
from trainctl.sweeps.pool import TrialQueue, run_pool
from trainctl.sweeps.progress import SweepProgress
from trainctl.sweeps.slots import TrialSlot, prepare_slots
from trainctl.sweeps.summary import finish_sweep, write_results
from trainctl.utils.commands import display_path
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log
from trainctl.utils.text import plural


def run_grid(arguments: list[str], with_space: bool) -> int:
    """Run the grid that the arguments describe, and return the exit status.

    With `with_space`, the keys in the config's `sweep.space` are swept too.
    """
    use_project(Path.cwd())
    request = read_request(arguments, with_space)
    trials = _build_trials(request)
    new_record = SweepRecord("grid", str(Path.cwd()), request.settings, request.launcher)
    slots = prepare_resources(new_record, trials)
    with open_sweep(request.output_dir, request.name, new_record) as (folder, record):
        record.project_dir = new_record.project_dir
        record.settings = new_record.settings
        record.launcher = new_record.launcher
        _register_trials(record, trials)
        return run_trials(folder, record, trials, slots)


def prepare_resources(record: SweepRecord, trials: list[Trial]) -> list[TrialSlot]:
    """Check that the trials can be run as the record asks, and return their slots. A launcher needs none."""
    parallel = sweep_settings(record.settings).parallel
    configs = [trial.config for trial in trials]
    if not record.launcher:
        return prepare_slots(configs, min(parallel, len(trials)))
    if parallel > 1:
        raise InputError("'sweep.parallel' is for trainctl's own launcher. Use one of them, not both.")
    make_launcher(record.launcher, configs, Path.cwd())
    return []


def run_trials(folder: Path, record: SweepRecord, requested: list[Trial], slots: list[TrialSlot]) -> int:
    """Run the `requested` trials that have not finished, and return the exit status."""
    refuse_stale_trials(folder, record.trials, Path(record.project_dir))
    record.save(folder)
    write_results(folder, record)
    waiting = [trial for trial in requested if read_trial(folder, record, trial).status not in ENDED]
    done = len(requested) - len(waiting)
    fail_fast = sweep_settings(record.settings).fail_fast
    already = f", of which {done} had finished" if done else ""
    log.info(f"{plural(len(requested), 'trial')} in {display_path(folder)}{already}")
    queue = _GridQueue(folder, record, waiting)
    with closing(SweepProgress(folder, done, len(requested))) as progress:
        if record.launcher and waiting:
            run_with_launcher(folder, record, queue, progress, fail_fast)
        else:
            run_pool(folder, record, queue, slots, progress, fail_fast)
    return finish_sweep(folder, record, requested)


class _GridQueue(TrialQueue):
    """A queue that rewrites `results.csv` whenever a trial ends."""

    def __init__(self, folder: Path, record: SweepRecord, trials: list[Trial]) -> None:
        super().__init__(trials)
        self._folder = folder
        self._record = record

    def on_trial_end(self, trial: Trial, result: RunResult) -> None:
        write_results(self._folder, self._record)


def _build_trials(request: SweepRequest) -> list[Trial]:
    """Return a validated trial for each distinct job of the grid."""
    plan = request.plan
    settings = sweep_settings(request.settings)
    if settings.trials or settings.timeout:
        log.warning("'sweep.trials' and 'sweep.timeout' are the budget of `trainctl tune`. A grid runs every point.")
    jobs = [(point, plan.compose(point)) for point in grid(plan.axes, settings.paired)]
    for note in dict.fromkeys(note for _, composed in jobs for note in composed.notes):
        log.info(note)
    by_config: dict[str, Trial] = {}
    for trial in expand_folds(plan, jobs):
        first = by_config.setdefault(repr(sorted(flatten(trial.config).items())), trial)
        if first is not trial:
            duplicate = format_overrides(trial.values)
            log.warning(f"{duplicate} is the same job as {format_overrides(first.values)}, so it runs once.")
    return list(by_config.values())


def _register_trials(record: SweepRecord, trials: list[Trial]) -> None:
    """Name the trials and put them in the record.

    A trial that the record already has keeps its folder, and none of the record's trials is dropped.
    """
    defaults = recompose({}, []).config
    for old in record.trials:
        old.config = merge(copy.deepcopy(defaults), old.config)  # it may be older than some keys
    # Comparing every pair would be slow in a large grid, so trials are first grouped by the keys that all have.
    shared_keys = set.intersection(*(set(flatten(trial.config)) for trial in (*record.trials, *trials)))
    unmatched = defaultdict(list)
    for old in record.trials:
        unmatched[_match_key(old, shared_keys)].append(old)
    for trial in trials:
        candidates = unmatched[_match_key(trial, shared_keys)]
        if match := next((old for old in candidates if _is_same_job(old, trial)), None):
            candidates.remove(match)
            trial.name = match.name
            trial.values = match.values | trial.values
            record.trials[record.trials.index(match)] = trial
        else:
            trial.name = record.next_name()
            record.trials.append(trial)
    if others := len(record.trials) - len(trials):
        log.info(f"The folder has {plural(others, 'other trial')} from before, which the table includes.")
        _add_distinguishing_values(record.trials)


def _match_key(trial: Trial, keys: set[str]) -> str:
    items = [(key, value) for key, value in flatten(trial.config).items() if key in keys and _affects_result(key)]
    return repr(sorted(items))


def _is_same_job(old: Trial, new: Trial) -> bool:
    """Return whether two trials are the same. A swept key distinguishes them even if it cannot change the result."""
    differences = changes.differences(old.config, new.config)
    return not any(_affects_result(change.key) or change.under(*old.values, *new.values) for change in differences)


def _add_distinguishing_values(trials: list[Trial]) -> None:
    """Give trials from several commands a column for each key that differs between those commands."""
    typed_values = [_typed_values(trial) for trial in trials]
    flat_configs = [flatten(trial.config) for trial in trials]
    columns = dict.fromkeys(key for trial in trials for key in trial.values)
    for key in dict.fromkeys(key for typed in typed_values for key in typed):
        if _affects_result(key) and len({typed.get(key) for typed in typed_values}) > 1:
            columns[key] = None
    by_values = defaultdict(list)
    for trial, typed, config in zip(trials, typed_values, flat_configs, strict=True):
        defaults = {key: typed.get(key, format_value(config.get(key, ""))) for key in columns}
        trial.values = defaults | trial.values
        by_values[repr(trial.values)].append(trial)

    # Trials that still look alike can only differ by an edit to a config file.
    edited_keys: list[str] = []
    for first, *others in by_values.values():
        for other in others:
            edited_keys += [change.key for change in changes.differences(first.config, other.config)]
    for key in filter(_affects_result, edited_keys):
        for trial, config in zip(trials, flat_configs, strict=True):
            trial.values.setdefault(key, format_value(config.get(key, "")))


def _typed_values(trial: Trial) -> dict[str, str]:
    """Return the values that the trial's command line gave, by key."""
    typed = {}
    for _, key, raw in map(overrides.split, trial.overrides):
        with suppress(InputError):  # a path with a comma parses only while it exists
            typed[key] = "(removed)" if raw is None else unquoted(key, raw)
    return typed


def _affects_result(key: str) -> bool:
    return not changes.Change(key, None, None).under(*changes.SPEED_KEYS, "project_dir")
