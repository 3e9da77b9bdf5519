"""Measure trainctl against a hand-written loop, Lightning and TRL, and print the table as Markdown."""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.harness import CHAT_MODEL, Bench, Skipped
from benchmarks.isolation import run_isolated
from benchmarks.rows import ROWS
from benchmarks.table import HEADER, failed, machine, skipped

CUDA_SECONDS = 460  # the whole of `make bench-gpu` stays under 8 minutes
OVERRUN = 3  # on CUDA, a row is ended at this many times its budget


def parse() -> argparse.Namespace:
    rows = "rows:\n" + "\n".join(f"  {name:16}{row.title}" for name, row in ROWS.items())
    rows += "\n\nfile_list.py, sweep_isolation.py and vilt_*.py in this folder are run by themselves."
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=rows, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="by default all")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--cifar10", type=Path, default=os.environ.get("CIFAR10") or None, metavar="DIR", help="as data.root; $CIFAR10")
    add("--gsm8k", type=Path, default=os.environ.get("GSM8K") or None, metavar="FILE", help="its train.jsonl; $GSM8K")
    add("--chat-model", default=CHAT_MODEL, metavar="NAME", help="for the row `chat`: on the hub, or an absolute path")
    add("--quick", action="store_true", help="tiny sizes, to try the rows out; the figures mean nothing")
    add("--cpu-time", action="store_true", help="count CPU seconds, for a busy machine; use with OMP_NUM_THREADS=1")
    add("--in-process", action="store_true", help="only the rows' lines, and all their messages, for a profiler")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row '{unknown[0]}'. The rows are: {', '.join(ROWS)}")
    for path in filter(None, (options.cifar10, options.gsm8k)):
        if not path.exists():
            parser.error(f"{path} does not exist")
    if options.cpu_time and options.device == "cuda":
        parser.error("--cpu-time is for --device cpu")
    options.rows = options.rows or [name for name, row in ROWS.items() if row.cpu_seconds or options.device == "cuda"]
    return options


def measure(name: str, options: argparse.Namespace) -> None:
    row, out = ROWS[name], sys.stdout
    budget = row.cuda_seconds if options.device == "cuda" else row.cpu_seconds or math.inf
    with tempfile.TemporaryDirectory(prefix="trainctl-bench-") as scratch, redirect_stdout(sys.stderr):
        cifar10 = options.cifar10 and options.cifar10.resolve()
        bench = Bench(Path(scratch), budget, options.device, cifar10, options.quick, options.cpu_time)
        bench.gsm8k = options.gsm8k and options.gsm8k.resolve()
        bench.chat_model = options.chat_model
        try:
            for number, line in enumerate(import_module(f"benchmarks.rows.{name}").measure(bench)):
                print(line.markdown("" if number else row.title), file=out, flush=True)
        except Skipped as why:
            print(skipped(str(why)).markdown(row.title), file=out, flush=True)


def isolated(name: str, options: argparse.Namespace, seconds: float | None) -> bool:
    """Measure a row in a process of its own. Returns whether it ended well."""
    flags = ["--device", options.device, *["--quick"] * options.quick, *["--cpu-time"] * options.cpu_time]
    flags += ["--cifar10", str(options.cifar10.resolve())] if options.cifar10 else []
    flags += ["--gsm8k", str(options.gsm8k.resolve())] if options.gsm8k else []
    flags += ["--chat-model", options.chat_model]
    ending = run_isolated(["benchmarks", name, "--in-process", *flags], seconds, partial(print, flush=True))
    if ending.failure:
        print(failed(ending.failure).markdown(ROWS[name].title), flush=True)
        print(ending.messages, file=sys.stderr)
    return not ending.failure


def main() -> int:
    """The status is 1 if a row failed."""
    options, started = parse(), time.monotonic()
    if options.in_process:
        for name in options.rows:
            measure(name, options)
        return 0
    import torch

    cuda = options.device == "cuda"
    if cuda and not torch.cuda.is_available():
        print("torch finds no CUDA device.", file=sys.stderr)
        return 2
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so that the row at work is ended too
    footer, succeeded = machine(options.device), True
    print(HEADER, flush=True)
    for name in options.rows:
        left = CUDA_SECONDS - (time.monotonic() - started)
        if cuda and left < ROWS[name].cuda_seconds / 2:
            print(skipped(f"No time is left. Run the row '{name}' alone").markdown(ROWS[name].title))
        else:
            succeeded &= isolated(name, options, min(left, OVERRUN * ROWS[name].cuda_seconds) if cuda else None)
    modes = " Times are CPU seconds." * options.cpu_time + " Tiny sizes: the figures mean nothing." * options.quick
    print(f"\n{footer} The rows took {(time.monotonic() - started) / 60:.1f} minutes.{modes}")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
