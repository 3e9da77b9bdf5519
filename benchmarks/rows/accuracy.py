"""Whole commands, from start to exit: `cifar10_fast` on three seeds, around one run of the Lightning baseline.

Both read the same files of raw pixels, so neither decodes an image. Both are scored on the test split with their last
weights. The ratio comes from the model and the recipe as much as from the engine.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import cifar
from benchmarks.harness import Bench
from benchmarks.sides import on_cifar, with_lightning
from benchmarks.sides.workload import Setup
from benchmarks.table import Line, figure, skipped
from trainctl.models import CifarResNet


class Run(NamedTuple):
    seconds: float
    accuracy: float
    loop_seconds: float = 0.0


def recipe(bench: Bench, data: Path, name: str, seed: int) -> Run:
    command = ["-m", "trainctl", "fit", f"+recipe={name}", f"data.root={data}", f"seed={seed}", "output_dir=run"]
    with bench.folder() as folder:
        seconds, _ = bench.command(
            [*command, f"accelerator={bench.device}", *["max_duration=2ba"] * bench.quick], folder
        )
        summary = json.loads((folder / "run/summary.json").read_text())
    return Run(seconds, summary["metrics"].get("test/accuracy", summary["metrics"]["val/accuracy"]), summary["seconds"])


def baseline(bench: Bench, data: Path) -> Run:
    trial = on_cifar.workload(bench, data, partial(CifarResNet, 10), [], 128, *bench.size((3, 12), quick=(1, 1)))
    workers = bench.workers(lambda count: with_lightning.seconds(bench, trial, Setup(False, count))).tutorial
    script = ["-m", "benchmarks.scripts.lightning_resnet20", data, bench.device, workers, bench.size(5, quick=1)]
    with bench.folder() as folder:
        seconds, printed = bench.command(script, folder)
    return Run(seconds, float(printed.split()[-1]))


def measure(bench: Bench) -> Iterator[Line]:
    data = cifar.write(bench, *bench.size((50_000, 10_000), quick=(300, 50)))
    if bench.cifar10:
        yield from _race(bench, data)
    else:
        yield skipped("It needs real images: give --cifar10 DIR")
    if bench.cuda:
        run = recipe(bench, data, "cifar10_94", 0)
        score = f"{run.accuracy:.2%}" if bench.cifar10 else "random pixels"
        times = f"{figure(run.loop_seconds)} s in the loop, {figure(run.seconds)} s in all"
        yield Line("`cifar10_94`", spread="1 seed", figures=f"{score}; {times}")


def _race(bench: Bench, data: Path) -> Iterator[Line]:
    runs = [recipe(bench, data, "cifar10_fast", 0)]
    slow = baseline(bench, data)
    runs += [recipe(bench, data, "cifar10_fast", seed) for seed in bench.size((1, 2), quick=())]
    ratios, scores = [slow.seconds / run.seconds for run in runs], [run.accuracy for run in runs]
    yield Line(
        "Lightning's ResNet-20 / `cifar10_fast`",
        f"{figure(median(ratios))}×",
        f"{figure(min(ratios))}–{figure(max(ratios))}, {len(runs)} seeds",
        f"{figure(slow.seconds)} s to {slow.accuracy:.2%} / {figure(median(run.seconds for run in runs))} s to "
        + ", ".join(f"{score:.2%}" for score in scores),
    )
