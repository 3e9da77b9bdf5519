"""Runs one part of the report: a module with `lines(bench)`, which yields Markdown."""

import math
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from unittest import SkipTest

from benchmarks.harness import Bench

NO_DEVICE = 2
FAILED = 3  # and the part has said what


def row(*cells: object) -> str:
    return "| " + " | ".join(" ".join(str(cell).replace("|", "\\|").split()) for cell in cells) + " |"


def header(*titles: str) -> str:
    return row(*titles) + "\n" + "|---" * len(titles) + "|"


def outcome(measure: Callable[[], str]) -> str:
    """What `measure` returns, or why it could not be taken. One that fails does not end the part."""
    try:
        return measure()
    except (SkipTest, ModuleNotFoundError) as missing:
        return f"skipped: {missing}"
    except (Exception, SystemExit) as error:
        return f"**failed**: {error!r}"


def main(name: str, device: str, cifar10: str | None = None) -> int:
    # Only the Markdown goes to the report. All else that is printed, also by children, goes to the messages.
    report = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
    status = 0
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["TRAINCTL_CACHE"] = str(Path(scratch, "cache"))
        bench = Bench(Path(scratch), math.inf, device, Path(cifar10) if cifar10 else None, quick=device == "cpu")
        try:
            for line in import_module(f"benchmarks.gpu_report.{name}").lines(bench):
                print(line, file=report, flush=True)
                status = FAILED if "**failed**" in line else status
        except ModuleNotFoundError as missing:
            print(f"\nSkipped: {missing}.", file=report, flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
