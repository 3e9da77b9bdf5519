"""The table that ends a run, on standard output."""

import shlex
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from trainctl.core.commands import command
from trainctl.core.messages import human_time
from trainctl.loggers.viewing import tensorboard_command, wandb_pointer


def print_closing(folder: Path, summary: dict[str, Any], predicts: bool) -> None:
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    run, best = shlex.quote(f"./{shown}" if str(shown).startswith("-") else str(shown)), summary["best"]
    why = f": {summary['stop_reason']}" if summary.get("stop_reason") else ""
    rows = [("finished", f"step {summary['step']:,} in {human_time(summary.get('seconds', 0))}{why}")]
    if best:
        rows.append(("best", f"{best['metric']} {best['value']:.4f} at step {best['step']:,}"))
    for label, kinds in (("last", ("train/", "val")), ("test", ("test",))):
        scores = [f"{name} {_number(value)}" for name, value in summary["metrics"].items() if name.startswith(kinds)]
        rows += [(label, "  ".join(scores[:8]))] if scores else []
    if summary.get("skipped_steps"):
        rows.append(("skipped", f"{summary['skipped_steps']:,} steps, whose loss or gradient was not finite"))
    rows += [("checkpoint", str(shown / where) if "://" not in (where := summary["best_checkpoint"]) else where)]
    rows += [("next", f"{command('eval')} {run}")]
    if predicts:
        rows.append(("", f"{command('predict')} {run} INPUT"))
    if (folder / "tensorboard").is_dir():
        rows.append(("", tensorboard_command(folder)))
    if pointer := wandb_pointer(folder):
        rows.append(("W&B", pointer))
    console = Console(highlight=False, soft_wrap=True)  # a wrapped command could not be pasted
    console.print()
    for label, text in rows:
        console.print(Text.assemble((f"{label:<12}", "bold cyan"), (text, "bold" if label == "best" else "")))


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4f}"
