"""Peak memory of the quickstart's CNN at batch 256 over 10 epochs and over 1, with a score and a save after each."""

import json
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench
from benchmarks.table import Line, compare


def measure(bench: Bench) -> Iterator[Line]:
    def peaks(epochs: int) -> dict[str, int]:
        job = [f"max_duration={epochs}ep", "batch_size=256", "checkpoint.interval=1ep", f"accelerator={bench.device}"]
        job += ["debug.limit_train_batches=1", "debug.limit_val_batches=1"] * bench.quick
        probe = "+callback.probe._target_=benchmarks.scripts.probes.PrintPeaks"
        with bench.folder() as folder:
            printed = bench.command(["-m", "trainctl", "fit", *job, probe], folder)[1]
        return next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))

    found = bench.alternate({"short": partial(peaks, 1), "long": partial(peaks, 10)}, 3)
    for kind in found["short"][0]:
        long, short = ([each[kind] / 1e6 for each in found[length]] for length in ("long", "short"))
        yield compare(f"10 epochs / 1, peak {kind} memory", long, short, "MB")
