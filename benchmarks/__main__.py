"""Measure trainctl against a hand-written loop and Lightning, and print the table as Markdown."""

import argparse
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

from benchmarks.harness import CHECKOUT, Bench, Skipped
from benchmarks.rows import ROWS
from benchmarks.table import HEADER, Line, machine

CUDA_SECONDS = 460  # the whole of `make bench-gpu` stays under 8 minutes
OVERRUN = 3  # on CUDA, a row is ended at this many times its budget


def parse() -> argparse.Namespace:
    rows = "rows:\n" + "\n".join(f"  {name:13}{row.title}" for name, row in ROWS.items())
    rows += "\n\nfile_list.py, sweep_isolation.py and vilt_padding.py in this folder are run by themselves."
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=rows, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="by default all")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--cifar10", type=Path, default=os.environ.get("CIFAR10") or None, metavar="DIR", help="as data.root; $CIFAR10")
    add("--quick", action="store_true", help="tiny sizes, to try the rows out; the figures mean nothing")
    add("--cpu-time", action="store_true", help="count CPU seconds, for a busy machine; use with OMP_NUM_THREADS=1")
    add("--in-process", action="store_true", help="only the rows' lines, and all their messages, for a profiler")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row '{unknown[0]}'. The rows are: {', '.join(ROWS)}")
    if options.cifar10 and not options.cifar10.exists():
        parser.error(f"{options.cifar10} does not exist")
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
        try:
            for number, line in enumerate(import_module(f"benchmarks.rows.{name}").measure(bench)):
                print(line.markdown("" if number else row.title), file=out, flush=True)
        except Skipped as why:
            print(Line(str(why), result="skipped").markdown(row.title), file=out, flush=True)


def isolated(name: str, options: argparse.Namespace, seconds: float | None) -> bool:
    """A process of its own keeps a row's memory, threads and crashes from the others. Returns whether it ended well."""
    flags = ["--device", options.device, *["--quick"] * options.quick, *["--cpu-time"] * options.cpu_time]
    flags += ["--cifar10", str(options.cifar10.resolve())] if options.cifar10 else []
    with tempfile.TemporaryDirectory(prefix="trainctl-bench-") as scratch, tempfile.TemporaryFile() as messages:
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks", name, "--in-process", *flags],
            cwd=CHECKOUT,
            env=os.environ | {"TMPDIR": scratch},
            stdout=subprocess.PIPE,
            stderr=messages,
            text=True,
            process_group=0,
            stdin=subprocess.DEVNULL,
        )

        def end() -> None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

        def relay() -> None:
            for line in process.stdout:
                print(line, end="", flush=True)

        reader = threading.Thread(target=relay)
        reader.start()
        try:
            failure = process.wait(seconds) and f"It ended with status {process.returncode}"
        except subprocess.TimeoutExpired:
            failure = f"It was ended after {seconds:.0f} s"
        finally:
            end()
            process.wait()
            reader.join()
        if failure:
            print(Line(failure, result="**failed**").markdown(ROWS[name].title), flush=True)
            messages.seek(0)
            print(*messages.read().decode(errors="replace").splitlines()[-30:], sep="\n", file=sys.stderr)
    return not failure


def main() -> int:
    """The status is 1 if a row failed. A missed target is a result, not a failure."""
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
    footer, sound = machine(options.device), True
    print(HEADER, flush=True)
    for name in options.rows:
        left = CUDA_SECONDS - (time.monotonic() - started)
        if cuda and left < ROWS[name].cuda_seconds / 2:
            print(Line(f"No time is left. Run the row '{name}' alone", result="skipped").markdown(ROWS[name].title))
        else:
            sound &= isolated(name, options, min(left, OVERRUN * ROWS[name].cuda_seconds) if cuda else None)
    modes = " Times are CPU seconds." * options.cpu_time + " Tiny sizes: the figures mean nothing." * options.quick
    print(f"\n{footer} The rows took {(time.monotonic() - started) / 60:.1f} minutes.{modes}")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
