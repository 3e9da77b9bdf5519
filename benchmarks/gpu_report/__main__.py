"""Check and time trainctl on this machine's GPU, and write the findings to one Markdown file as they come.

It needs no network, no data and no installation. What lacks a library is skipped by name.
"""

import argparse
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_report.part import FAILED, NO_DEVICE
from benchmarks.isolation import run_isolated


class Part(NamedTuple):
    module: str
    title: str
    deadline: float
    """Seconds from the start, so that a part may use what those before it left."""


PARTS = [
    Part("machine", "Versions and device", 30),
    Part("checks", "Tests", 270),
    Part("waits", "The host's waits in a step", 330),
    Part("resnet50", "`cifar10_resnet50` against its tuned peers", 420),
    Part("speed_run", "`cifar10_94`", 525),
]
CPU_SLOWDOWN = 4


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(part.module for part in PARTS)}")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the report itself, at tiny sizes")
    add("--output", type=Path, default=Path("gpu-report.md"), metavar="FILE")
    add("--cifar10", type=Path, metavar="DIR", help="real images, for an accuracy; by default random pixels")
    options = parser.parse_intermixed_args()
    if unknown := set(options.parts) - {part.module for part in PARTS}:
        parser.error(f"there is no part '{min(unknown)}'")
    if options.cifar10 and not options.cifar10.exists():
        parser.error(f"{options.cifar10} does not exist")
    return options


def report(options: argparse.Namespace, write: Callable[[str], None]) -> int:
    """Returns 0, or 1 if something failed or ran out of time, or 2 without a usable GPU."""
    started, status = time.monotonic(), 0
    write("# trainctl on a GPU" if options.device == "cuda" else "# A trial of the GPU report, on the CPU")
    for part in PARTS:
        if options.parts and part.module not in ("machine", *options.parts):
            continue
        write(f"\n## {part.title}\n")
        arguments = [part.module, options.device, *([options.cifar10.resolve()] if options.cifar10 else [])]
        deadline = part.deadline * (1 if options.device == "cuda" else CPU_SLOWDOWN)
        ending = run_isolated(["benchmarks.gpu_report.part", *arguments], started + deadline - time.monotonic(), write)
        if ending.status == NO_DEVICE:
            return NO_DEVICE
        if ending.failure and ending.status != FAILED:
            write(f"\n**Failed.** {ending.failure}. To run it alone: `make gpu-report PARTS={part.module}`")
            write(f"\n```\n{ending.messages}\n```")
        status = 1 if ending.failure else status
    write(f"\nThe report took {(time.monotonic() - started) / 60:.1f} minutes.")
    return status


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so that the part at work is ended too
    with options.output.open("w", encoding="utf-8") as file:

        def write(line: str) -> None:
            line = line.replace(str(Path.home()), "~")  # the file is meant to be passed on
            print(line, file=file, flush=True)
            print(line, flush=True)

        status = report(options, write)
    print(f"Wrote {options.output}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
