"""Images a second of `cifar10_resnet50`, of tuned Lightning and of the tuned hand-written loop."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from benchmarks.gpu_report.part import header, outcome, row
from benchmarks.harness import Bench, cores
from benchmarks.sides import by_hand, on_cifar, with_trainctl
from benchmarks.sides.workload import Setup
from benchmarks.table import compare

ROUNDS = 2
# The peers train at full size throughout. They are spared the recipe's MixUp and label smoothing.
RECIPE = ["+recipe=cifar10_resnet50", "~algorithm.progressive_resizing", "logger=[csv]"]


def lines(bench: Bench) -> Iterator[str]:
    yield "Batch 256 at 32 pixels, without progressive resizing. Only trainctl has MixUp and label smoothing.\n"
    yield header("Precision", "trainctl / peer")
    for precision in ("amp_bf16", "amp_fp16") if bench.cuda else ("fp32",):
        yield row(precision, outcome(partial(_against_peers, replace(bench, precision=precision))))
    if not find_spec("lightning"):
        yield row("all", "tuned Lightning is skipped: No module named 'lightning'")


def _against_peers(bench: Bench) -> str:
    work = on_cifar.resnet50(bench, cuda_steps=60)
    tuned = Setup(True, bench.size(min(16, cores() - 1), quick=0))
    sides = {"tuned loop": partial(by_hand.seconds, bench, work, tuned)}
    if find_spec("lightning"):
        from benchmarks.sides import with_lightning

        sides["tuned Lightning"] = partial(with_lightning.seconds, bench, work, tuned)
    recipe = replace(work, overrides=[*RECIPE, *(each for each in work.overrides if not each.startswith("optimizer"))])
    sides["trainctl"] = partial(with_trainctl.seconds, bench, recipe, f"precision={bench.precision}")
    rates = work.rates(bench.alternate(sides, ROUNDS))
    ours = rates.pop("trainctl")
    compared = [compare(name, ours, theirs, "images/s") for name, theirs in rates.items()]
    return "; ".join(f"{line.compared} {line.ratio} ({line.spread}, {line.figures})" for line in compared)
