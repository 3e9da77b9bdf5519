"""The end of a sweep: its ranking on standard output and in `results.csv`, and what to do next."""

import shlex
from pathlib import Path

from trainctl.config.trust import untrusted
from trainctl.loggers.viewing import wandb_sweep_command
from trainctl.reports.record import Record, Trial
from trainctl.reports.results import ENDED, Result, means, metrics_of, read_trials
from trainctl.reports.tables import results_csv, score, spread
from trainctl.reports.terminal import fitted, narrow_tables, output_width
from trainctl.reports.verdict import winner
from trainctl.runtime import signals
from trainctl.storage.files import retrying, write_atomically
from trainctl.sweeps.launchers import untrusted_launcher
from trainctl.sweeps.plan import described
from trainctl.sweeps.progress import nearby
from trainctl.utils.commands import command
from trainctl.utils.errors import abridge
from trainctl.utils.messages import log
from trainctl.utils.text import printable

RESULTS = "results.csv"


def write_results(folder: Path, record: Record) -> list[Result]:
    results = read_trials(folder, record)
    retrying(lambda: write_atomically(folder / RESULTS, results_csv(results)), folder / RESULTS)
    return results


def conclude(folder: Path, record: Record, asked: list[Trial], recipe: Path | None = None) -> int:
    """The exit status, which follows from the `asked` trials. The table has all of the folder's."""
    results, place = write_results(folder, record), shlex.quote(nearby(folder))
    groups, width = means(results), output_width()
    print()
    for table in narrow_tables(results, "trial", [], width):
        print(f"{fitted(table, width)}\n")
    rows = []
    if best := winner(results):
        shared, value = (groups[0].values, spread(groups[0])) if groups else (best.values, score(best.best))
        rows.append(("best", f"{best.metric} {value}{' with ' if shared else ''}{described(shared)}"))
        rows.append(("run", nearby(best.folder)))
        rows.append(("repeat", _repeat(record, best, groups[0].results if groups else [])))
    elif len(metrics_of(results)) > 1:
        rows.append(("best", "none, as the trials monitor different metrics"))
    if recipe:
        rows.append(("recipe", command("fit", f"+recipe={recipe}")))
    rows += [("results", nearby(folder / RESULTS)), ("curves", f"{command('compare')} {place} --html curves.html")]
    if upload := wandb_sweep_command(folder):
        rows.append(("W&B", upload))
    print("\n".join(f"{label:<12}{printable(text)}" for label, text in rows), flush=True)

    names = {trial.name for trial in asked}
    left = [each for each in results if each.name in names and each.status not in ENDED]
    if failed := sorted(each.name for each in left if each.status == "failed"):
        log.info(f"\n{len(failed)} of {len(asked)} trials failed: {abridge(failed)}.")
    if left or signals.received():
        lead = "To retry and go on" if failed else "\nStopped. To go on"
        log.info(f"{lead}:\n  {command('resume')} {place}{' --trust' if _needs_trust(folder, record) else ''}")
    return 128 + signals.received() if signals.received() else int(bool(left))


def _repeat(record: Record, best: Result, repeats: list[Result]) -> str:
    """One fold is no answer, so a cross-validation is repeated as a whole."""
    trial = next(trial for trial in record.trials if trial.name == best.name)
    arguments = [text for text in trial.overrides if not text.lstrip("+").startswith("checkpoint.dir=")]
    if trial.config["checkpoint"]["dir"] and arguments == trial.overrides:
        arguments.append("checkpoint.dir=null")  # the recipe's is taken
    names = {each.name for each in repeats}
    folds = {_fold(each): None for each in record.trials if each.name in names}
    if len(folds) > 1:
        arguments = ["-m", *(text for text in arguments if "data.fold=" not in text), f"data.fold={','.join(folds)}"]
    return command("fit", *arguments)


def _fold(trial: Trial) -> str:
    return next((text.partition("=")[2] for text in reversed(trial.overrides) if "data.fold=" in text), "null")


def _needs_trust(folder: Path, record: Record) -> bool:
    configs = [trial.config for trial in record.trials]
    return bool(untrusted_launcher(record.launcher, folder)) or any(untrusted(each, folder) for each in configs)
