"""The table that ends a run, on standard output."""

import shlex
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from trainctl.cli.next_commands import next_commands
from trainctl.loggers.viewing import tensorboard_command, wandb_pointer
from trainctl.utils.messages import human_time


def print_closing(folder: Path, summary: dict[str, Any]) -> None:
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    run, best = shlex.quote(f"./{shown}" if str(shown).startswith("-") else str(shown)), summary["best"]
    why = f": {summary['stop_reason']}" if summary.get("stop_reason") else ""
    rows = [("finished", f"step {summary['step']:,} in {human_time(summary.get('seconds', 0))}{why}")]
    copies = summary.get("copies") or {}
    if best:
        rows.append(_headline(best, summary.get("picks_best", True), copies))
    for label, kinds in (("last", ("train/", "val")), ("test", ("test",))):
        scores = [f"{name} {_number(value)}" for name, value in summary["metrics"].items() if name.startswith(kinds)]
        rows += [(label, "  ".join(scores[:8]))] if scores else []
    rows += [("copies", _copies(split, found)) for split, found in copies.items()]
    if summary.get("skipped_steps"):
        rows.append(("skipped", f"{summary['skipped_steps']:,} steps, whose loss or gradient was not finite"))
    rows += [("checkpoint", str(shown / where) if "://" not in (where := summary["best_checkpoint"]) else where)]
    commands = next_commands(folder, run)
    if (folder / "tensorboard").is_dir():
        commands.append(tensorboard_command(folder))
    rows += [("" if index else "next", text) for index, text in enumerate(commands)]
    if pointer := wandb_pointer(folder):
        rows.append(("W&B", pointer))
    console = Console(highlight=False, soft_wrap=True)  # a wrapped command could not be pasted
    console.print()
    for label, text in rows:
        console.print(
            Text.assemble((f"{label:<12}", "bold cyan"), (text, "bold" if label in ("best", "final") else ""))
        )


def _headline(best: dict[str, Any], picks_best: bool, copies: dict[str, Any]) -> tuple[str, str]:
    text = f"{best['metric']} {_number(best['value'])} at step {best['step']:,}"
    if not picks_best:
        return "final", f"{text}, on the test split, which picks no checkpoint"
    found = copies.get(best["metric"].partition("/")[0])
    if found and found["copies"] == found["samples"]:
        return "best", f"{text}, on training samples"
    if found and best["metric"] in found["scores"]:
        return "best", f"{text}, and {_number(found['scores'][best['metric']])} without copies of training samples"
    return "best", text


def _copies(split: str, found: dict[str, Any]) -> str:
    if found["copies"] == found["samples"]:
        return f"all {found['samples']:,} {split} samples are in training too, so its scores are on training samples"
    scores = [f"{name} {_number(value)}" for name, value in found["scores"].items()]
    count = f"{found['copies']:,} of {found['samples']:,} {split} samples are in training too"
    return f"{count}; without them, {'  '.join(scores[:8])}"


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4f}"
