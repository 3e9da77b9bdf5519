"""`trainctl resume SWEEP`: going on with a sweep from its folder alone."""

from contextlib import chdir
from pathlib import Path

from trainctl.config import changes, overrides
from trainctl.config.compose import recompose
from trainctl.config.groups import Config
from trainctl.config.interpolation import secrets_in
from trainctl.config.layers import merge
from trainctl.config.trust import admit
from trainctl.config.validate import check_settings, validate
from trainctl.reports.record import Record, Trial, read_record, write_note
from trainctl.sweeps.axes import read_axis
from trainctl.sweeps.folder import opened
from trainctl.sweeps.grid import carry_out, resources
from trainctl.sweeps.launchers import launcher_named, typed_launcher, untrusted_launcher
from trainctl.sweeps.plan import Plan, RememberingLibrary, is_the_sweeps, sweep_settings
from trainctl.sweeps.slots import prepare_slots
from trainctl.utils.errors import InputError
from trainctl.utils.text import printable


def resume_sweep(folder: Path, arguments: list[str], trust: bool) -> int:
    with opened(folder, "", read_record(folder)) as (folder, record):
        if not (record.trials or record.sample):
            raise InputError(f"The sweep in {folder} never started. Repeat its command.")
        for config in [trial.config for trial in record.trials] + [record.sample] * bool(record.sample):
            admit(config, folder, trust)
        typed = [overrides.parse(overrides.concealed(argument)) for argument in arguments]
        _change_sweep(folder, record, [each for each in typed if is_the_sweeps(each.key)], trust)
        extra = [each for each in typed if not is_the_sweeps(each.key)]
        _refuse_unfair(record, extra)
        longer = [trial for trial in record.trials if _change_trial(trial, extra)]
        if record.kind == "tune":
            return _resume_search(folder, record, [each.text for each in extra], trust)
        slots = resources(record, record.trials)
        for trial in longer:
            write_note(folder, trial.name, "pending")
        return carry_out(folder, record, record.trials, slots)


def _change_sweep(folder: Path, record: Record, typed: list[overrides.Override], trust: bool) -> None:
    for each in typed:
        if not each.key.startswith(("sweep.", "hydra/", "hydra.launcher.")) or each.key.startswith("sweep.space"):
            raise InputError(f"'{each.key}' cannot change when a sweep is resumed.")
    name = typed_launcher(typed)
    stored = record.launcher if name in (None, record.launcher.get("name")) else {}
    if not trust and (needs := untrusted_launcher(stored, folder)):
        listed = "".join(f"\n  {printable(need)}" for need in needs)
        raise InputError(
            f"This sweep's launcher has settings that can run commands:{listed}\n"
            "Add --trust if you trust whoever made it, or hydra/launcher=basic to go on without them."
        )
    composed = recompose({"sweep": record.settings}, [each.text for each in typed if "/" not in each.key])
    record.settings = composed.config["sweep"]
    sweep_settings(record.settings)
    settings = merge(stored.get("settings") or {}, composed.hydra.get("launcher") or {})
    record.launcher = launcher_named(name or str(stored.get("name", "basic")), settings)


def _refuse_unfair(record: Record, typed: list[overrides.Override]) -> None:
    """A change must leave the trials that are still to run comparable with those that have."""
    allowed = (*changes.HARMLESS, *["max_duration"] * (record.kind == "grid"))
    swept = {key for trial in record.trials for key in trial.values}
    for each in typed:
        if secrets_in(str(each.value)) and each.key not in swept:  # it was not stored, and is given again
            continue
        if each.key in swept or not changes.Change(each.key, None, None).under(*allowed):
            raise InputError(
                f"'{each.key}' cannot change when a sweep is resumed, as its trials would no longer compare. "
                "Repeat the sweep's command with the change."
            )


def _change_trial(trial: Trial, typed: list[overrides.Override]) -> bool:
    """Returns whether the trial is now to train for longer."""
    before = check_settings(recompose(trial.config, []).config).max_duration if typed else None
    composed = recompose(trial.config, [each.text for each in typed])
    after = validate(composed.config, composed.invented).max_duration
    if before and (after.unit != before.unit or after.value < before.value):
        raise InputError(f"'max_duration' is {before}. It can only be raised, in the same unit.")
    keys = {each.key for each in typed}
    kept = [text for text in trial.overrides if overrides.split(text)[1] not in keys]
    trial.config, trial.overrides = composed.config, [*kept, *(each.text for each in typed)]
    return before is not None and after.value > before.value


def _resume_search(folder: Path, record: Record, extra: list[str], trust: bool) -> int:
    """New trials have to be composed, from the recipes and with the relative paths of the search's project."""
    from trainctl.sweeps.tune import checked_space, refuse_other_search, search

    if record.launcher:
        raise InputError("`trainctl tune` runs on this machine, with no launcher. Use sweep.parallel=N.")
    project = Path(record.project_dir) if Path(record.project_dir).is_dir() else Path.cwd()
    record.overrides += extra
    with chdir(project):
        library = RememberingLibrary()
        plan = Plan(library, record.overrides, [axis for text in record.space if (axis := read_axis(text, library))])

    def make(point: dict[str, str]) -> Trial:
        with chdir(project):
            composed = plan.compose(point)
        admit(composed.config, folder, trust)
        with chdir(project):
            return plan.trial(point, composed)

    configs: list[Config] = checked_space(plan, make)
    refuse_other_search(folder, record, record.space, configs[0])
    return search(folder, record, plan, make, prepare_slots(configs, sweep_settings(record.settings).parallel))
