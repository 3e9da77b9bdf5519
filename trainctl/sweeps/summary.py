"""The summary of a sweep: its ranking on standard output and in `results.csv`, and what to do next."""

import shlex
from pathlib import Path

from trainctl.config.trust import untrusted
from trainctl.loggers.viewing import wandb_sweep_command
from trainctl.reports.tables import format_mean, format_overrides, format_score, results_csv
from trainctl.reports.terminal import narrow_tables, output_width, wrap_table
from trainctl.runtime import signals
from trainctl.storage.files import retrying, write_atomically
from trainctl.storage.results import ENDED, RunResult, monitored_metrics, read_trials, repeat_groups, winner
from trainctl.storage.sweep import SweepRecord, Trial
from trainctl.sweeps.launchers import untrusted_launcher
from trainctl.utils.commands import command, display_path
from trainctl.utils.errors import OutOfTime, abridge
from trainctl.utils.messages import log
from trainctl.utils.text import printable

RESULTS = "results.csv"


def write_results(folder: Path, record: SweepRecord) -> list[RunResult]:
    """Write `results.csv`, and return the results, best first."""
    results = read_trials(folder, record)
    retrying(lambda: write_atomically(folder / RESULTS, results_csv(results)), folder / RESULTS)
    return results


def finish_sweep(folder: Path, record: SweepRecord, requested: list[Trial], recipe: Path | None = None) -> int:
    """Write and print the results, and return the command's exit status.

    The ranking has all of the folder's trials. The exit status depends only on the `requested` ones.
    """
    results = write_results(folder, record)
    quoted_folder = shlex.quote(display_path(folder))
    width = output_width()
    print()
    for table in narrow_tables(results, "trial", [], width):
        print(f"{wrap_table(table, width)}\n")
    rows = _winner_rows(record, results)
    if recipe:
        rows.append(("recipe", command("fit", f"+recipe={recipe}")))
    rows.append(("results", display_path(folder / RESULTS)))
    rows.append(("curves", f"{command('compare')} {quoted_folder} --html curves.html"))
    if upload := wandb_sweep_command(folder):
        rows.append(("W&B", upload))
    print("\n".join(f"{label:<12}{printable(text)}" for label, text in rows), flush=True)

    names = {trial.name for trial in requested}
    unfinished = [result for result in results if result.name in names and result.status not in ENDED]
    failed = sorted(result.name for result in unfinished if result.status == "failed")
    if failed:
        log.info(f"\n{len(failed)} of {len(requested)} trials failed: {abridge(failed)}.")
    limited = {trial.name for trial in requested if trial.config.get("time_limit")}
    any_late = any(result.status == "stopped" and result.name in limited for result in unfinished)
    out_of_time = any_late and not failed and not signals.received()
    if unfinished or signals.received():
        stopped = "Stopped at time_limit" if out_of_time else "Stopped"
        heading = "To retry and go on" if failed else f"\n{stopped}. To go on"
        trust = " --trust" if _needs_trust(folder, record) else ""
        log.info(f"{heading}:\n  {command('resume')} {quoted_folder}{trust}")
    if signals.received():
        return 128 + signals.received()
    if out_of_time:
        return OutOfTime.status
    return 1 if unfinished else 0


def _winner_rows(record: SweepRecord, results: list[RunResult]) -> list[tuple[str, str]]:
    """Return the labelled lines that give the best score, its run, and the command that repeats it."""
    best = winner(results)
    if best is None:
        if len(monitored_metrics(results)) > 1:
            return [("best", "none, as the trials monitor different metrics")]
        return []
    if groups := repeat_groups(results):
        outcome = f"{best.metric} {format_mean(groups[0])}"
        values = groups[0].values
        repeats = groups[0].results
    else:
        outcome = f"{best.metric} {format_score(best.best)}"
        values = best.values
        repeats = []
    if values:
        outcome += f" with {format_overrides(values)}"
    return [("best", outcome), ("run", display_path(best.folder)), ("repeat", _repeat_command(record, best, repeats))]


def _repeat_command(record: SweepRecord, best: RunResult, repeats: list[RunResult]) -> str:
    """Return the command that repeats the best trial.

    One fold says little, so a cross-validation is repeated as a whole.
    """
    best_trial = next(trial for trial in record.trials if trial.name == best.name)
    arguments = [text for text in best_trial.overrides if not text.lstrip("+").startswith("checkpoint.dir=")]
    if best_trial.config["checkpoint"]["dir"] and arguments == best_trial.overrides:
        arguments.append("checkpoint.dir=null")  # the folder that the recipe names holds the sweep's checkpoints
    names = {result.name for result in repeats}
    folds = dict.fromkeys(_fold_of(trial) for trial in record.trials if trial.name in names)
    if len(folds) > 1:
        arguments = ["-m", *(text for text in arguments if "data.fold=" not in text), f"data.fold={','.join(folds)}"]
    return command("fit", *arguments)


def _fold_of(trial: Trial) -> str:
    return next((text.partition("=")[2] for text in reversed(trial.overrides) if "data.fold=" in text), "null")


def _needs_trust(folder: Path, record: SweepRecord) -> bool:
    if untrusted_launcher(record.launcher, folder):
        return True
    return any(untrusted(trial.config, folder) for trial in record.trials)
