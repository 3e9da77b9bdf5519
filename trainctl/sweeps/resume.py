"""`trainctl resume SWEEP`: continuing a sweep from its folder alone."""

from contextlib import chdir, closing
from pathlib import Path

from trainctl.config import changes, overrides
from trainctl.config.compose import recompose
from trainctl.config.interpolation import secrets_in
from trainctl.config.layers import merge
from trainctl.config.trust import require_trusted
from trainctl.config.validate import check_settings, validate
from trainctl.storage.run import RunFolder, labels_of, read_summary
from trainctl.storage.sweep import SweepRecord, Trial, read_record, write_trial_status
from trainctl.sweeps.axes import read_axis
from trainctl.sweeps.folder import open_sweep
from trainctl.sweeps.grid import prepare_resources, run_trials
from trainctl.sweeps.launchers import launcher_named, typed_launcher, untrusted_launcher
from trainctl.sweeps.plan import CachingLibrary, SweepPlan, is_sweep_key, sweep_settings
from trainctl.sweeps.slots import prepare_slots
from trainctl.utils.errors import InputError
from trainctl.utils.text import printable


def resume_sweep(folder: Path, arguments: list[str], trust: bool) -> int:
    """Apply the overrides in `arguments` to a stored sweep, run what is left of it, and return the exit status."""
    with open_sweep(folder, "", read_record(folder)) as (folder, record):
        if not (record.trials or record.sample):
            raise InputError(f"The sweep in {folder} never started. Repeat its command.")
        for trial in record.trials:
            require_trusted(trial.config, folder, trust)
        if record.sample:
            require_trusted(record.sample, folder, trust)
        typed = [overrides.parse(overrides.concealed(argument)) for argument in arguments]
        sweep_overrides = [override for override in typed if is_sweep_key(override.key)]
        job_overrides = [override for override in typed if not is_sweep_key(override.key)]
        _update_sweep(folder, record, sweep_overrides, trust)
        _require_comparable(record, job_overrides)
        extended = []
        for trial in record.trials:
            if _update_trial(trial, job_overrides):
                extended.append(trial)
        _relabel_runs(folder, record, [override.text for override in typed if override.key in changes.LABEL_KEYS])
        if record.kind == "tune":
            return _resume_search(folder, record, [override.text for override in job_overrides], trust)
        slots = prepare_resources(record, record.trials)
        for trial in extended:
            write_trial_status(folder, trial.name, "pending")
        return run_trials(folder, record, record.trials, slots)


def _update_sweep(folder: Path, record: SweepRecord, typed: list[overrides.Override], trust: bool) -> None:
    """Apply overrides to the record's `sweep` keys and launcher."""
    for override in typed:
        key = override.key
        if not key.startswith(("sweep.", "hydra/", "hydra.launcher.")) or key.startswith("sweep.space"):
            raise InputError(f"'{key}' cannot change when a sweep is resumed.")
    name = typed_launcher(typed)
    stored = record.launcher if name in (None, record.launcher.get("name")) else {}
    untrusted = [] if trust else untrusted_launcher(stored, folder)
    if untrusted:
        listed = "".join(f"\n  {printable(setting)}" for setting in untrusted)
        raise InputError(
            f"This sweep's launcher has settings that can run commands:{listed}\n"
            "Add --trust if you trust whoever made it, or hydra/launcher=basic to go on without them."
        )
    composed = recompose({"sweep": record.settings}, [override.text for override in typed if "/" not in override.key])
    record.settings = composed.config["sweep"]
    sweep_settings(record.settings)  # raises if they are invalid
    settings = merge(stored.get("settings") or {}, composed.hydra.get("launcher") or {})
    record.launcher = launcher_named(name or str(stored.get("name", "basic")), settings)


def _require_comparable(record: SweepRecord, typed: list[overrides.Override]) -> None:
    """Raise `InputError` for an override that would make the remaining trials incomparable with the finished ones."""
    allowed = list(changes.SPEED_KEYS)
    if record.kind == "grid":
        allowed.append("max_duration")
    swept = {key for trial in record.trials for key in trial.values}
    for override in typed:
        if secrets_in(str(override.value)) and override.key not in swept:  # it was not stored, and is given again
            continue
        if override.key in swept or not changes.Change(override.key, None, None).under(*allowed):
            raise InputError(
                f"'{override.key}' cannot change when a sweep is resumed, as its trials would not be comparable. "
                "Repeat the sweep's command with the change."
            )


def _update_trial(trial: Trial, typed: list[overrides.Override]) -> bool:
    """Apply overrides to a trial, and return whether they raise its `max_duration`."""
    before = check_settings(recompose(trial.config, []).config).max_duration if typed else None
    texts = [override.text for override in typed]
    composed = recompose(trial.config, texts)
    after = validate(composed.config, composed.invented).max_duration
    if before and (after.unit != before.unit or after.value < before.value):
        raise InputError(f"'max_duration' is {before}. It can only be raised, in the same unit.")
    keys = {override.key for override in typed}
    kept = [text for text in trial.overrides if overrides.split(text)[1] not in keys]
    trial.config = composed.config
    trial.overrides = [*kept, *texts]
    return before is not None and after.value > before.value


def _relabel_runs(folder: Path, record: SweepRecord, arguments: list[str]) -> None:
    """Apply overrides of `tags` and `note` to the trials' own folders, since a finished trial is not opened again."""
    if not arguments:
        return
    for trial in record.trials:
        if summary := read_summary(folder / trial.name):
            labels = recompose(labels_of(summary), arguments).config
            with closing(RunFolder(folder / trial.name)) as run:
                run.relabel(labels)


def _resume_search(folder: Path, record: SweepRecord, new_overrides: list[str], trust: bool) -> int:
    """Continue a search.

    Its new trials are composed in the search's project folder, which holds its recipes and anchors its relative paths.
    """
    from trainctl.sweeps.tune import require_same_search, run_search, validate_space

    if record.launcher:
        raise InputError("`trainctl tune` runs on this machine, with no launcher. Use sweep.parallel=N.")
    project = Path(record.project_dir) if Path(record.project_dir).is_dir() else Path.cwd()
    record.overrides += new_overrides
    with chdir(project):
        library = CachingLibrary()
        axes = [read_axis(text, library) for text in record.space]
    plan = SweepPlan(library, record.overrides, [axis for axis in axes if axis])

    def make_trial(point: dict[str, str]) -> Trial:
        with chdir(project):
            composed = plan.compose(point)
        require_trusted(composed.config, folder, trust)
        with chdir(project):
            return plan.trial(point, composed)

    configs = validate_space(plan, make_trial)
    require_same_search(folder, record, record.space, configs[0])
    slots = prepare_slots(configs, sweep_settings(record.settings).parallel)
    return run_search(folder, record, plan, make_trial, slots)
