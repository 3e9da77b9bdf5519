"""The summary table that is printed on standard output when a run ends."""

import shlex
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from trainctl.cli.next_commands import next_commands
from trainctl.loggers.viewing import mlflow_pointer, tensorboard_command, wandb_pointer
from trainctl.utils.messages import human_time
from trainctl.utils.text import printable

_MAX_METRICS = 8  # in one row


def print_closing(folder: Path, summary: dict[str, Any]) -> None:
    """Print a run's results, its best checkpoint and the commands to try next.

    Args:
        folder: The run's folder.
        summary: The contents of its summary file.
    """
    shown_folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    rows = _result_rows(summary)
    checkpoint = summary["best_checkpoint"]
    rows.append(("checkpoint", checkpoint if "://" in checkpoint else str(shown_folder / checkpoint)))

    run_argument = str(shown_folder)
    if run_argument.startswith("-"):  # it would be parsed as an option
        run_argument = f"./{run_argument}"
    commands = next_commands(folder, shlex.quote(run_argument))
    if (folder / "tensorboard").is_dir():
        commands.append(tensorboard_command(folder))
    rows += [("next" if index == 0 else "", command) for index, command in enumerate(commands)]
    if pointer := wandb_pointer(folder):
        rows.append(("W&B", pointer))
    if pointer := mlflow_pointer(folder):
        rows.append(("MLflow", printable(pointer)))

    console = Console(highlight=False, soft_wrap=True)  # a wrapped command could not be pasted
    console.print()
    for label, text in rows:
        style = "bold" if label in ("best", "final") else ""
        console.print(Text.assemble((f"{label:<12}", "bold cyan"), (text, style)))


def _result_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the label and the text of each row that reports how the run went."""
    reason = f": {summary['stop_reason']}" if summary.get("stop_reason") else ""
    rows = [("finished", f"step {summary['step']:,} in {human_time(summary.get('seconds', 0))}{reason}")]
    copies = summary.get("copies") or {}
    if summary["best"]:
        rows.append(_best_row(summary["best"], summary.get("picks_best", True), copies))
    for label, prefixes in (("last", ("train/", "val")), ("test", ("test",))):
        if metrics := {name: value for name, value in summary["metrics"].items() if name.startswith(prefixes)}:
            rows.append((label, _format_metrics(metrics)))
    rows += [("copies", _describe_copies(split, split_copies)) for split, split_copies in copies.items()]
    if summary.get("skipped_steps"):
        rows.append(("skipped", f"{summary['skipped_steps']:,} steps, whose loss or gradient was not finite"))
    return rows


def _best_row(best: dict[str, Any], picks_best: bool, copies: dict[str, Any]) -> tuple[str, str]:
    """Return the row of the monitored metric, with a caveat if its split holds copies of training samples."""
    metric = best["metric"]
    text = f"{metric} {_number(best['value'])} at step {best['step']:,}"
    if not picks_best:
        return "final", f"{text}, on the test split, which picks no checkpoint"
    split_copies = copies.get(metric.partition("/")[0])
    if split_copies and split_copies["copies"] == split_copies["samples"]:
        return "best", f"{text}, on training samples"
    if split_copies and metric in split_copies["scores"]:
        return "best", f"{text}, and {_number(split_copies['scores'][metric])} without copies of training samples"
    return "best", text


def _describe_copies(split: str, split_copies: dict[str, Any]) -> str:
    """Say how many of a split's samples are also in the training data, and give its metrics without them."""
    count = split_copies["copies"]
    total = split_copies["samples"]
    if count == total:
        return f"all {total:,} {split} samples are in training too, so its scores are on training samples"
    metrics = _format_metrics(split_copies["scores"])
    return f"{count:,} of {total:,} {split} samples are in training too; without them, {metrics}"


def _format_metrics(metrics: dict[str, float | None]) -> str:
    cells = [f"{name} {_number(value)}" for name, value in metrics.items()]
    return "  ".join(cells[:_MAX_METRICS])


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4f}"
