"""What `torch.compile` with CUDA graphs gives, once it has compiled, to trainctl and to the tuned hand-written loop."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness import Bench, cores
from benchmarks.rows import step
from benchmarks.sides import by_hand, on_cifar, with_trainctl
from benchmarks.sides.workload import Setup
from benchmarks.table import Line, compare

MODE = "reduce-overhead"


def afresh(seconds: Callable[..., float], *arguments: object) -> float:
    """Each side has a new model, which would otherwise count against Dynamo's limit of recompilations."""
    torch.compiler.reset()
    return seconds(*arguments)


def measure(bench: Bench) -> Iterator[Line]:
    small = partial(on_cifar.small_cnn, validates=False)
    for name, make in (("MLP", step.workload), ("small CNN", small), ("ResNet-50", on_cifar.resnet50)):
        work = make(bench)
        workers = cores() // 2 if name == "MLP" or bench.quick else on_cifar.workers_for(bench, work).best
        sides = {
            "eager": partial(with_trainctl.seconds, bench, work),
            "compiled": partial(afresh, with_trainctl.seconds, bench, work, f"compile={MODE}"),
            "by hand": partial(afresh, by_hand.seconds, bench, work, Setup(True, workers, MODE)),
        }
        rates = work.rates(bench.alternate(sides, 1 if name == "ResNet-50" else 2))
        ours = rates["compiled"]
        yield compare(f"{name}: trainctl, compiled / not", ours, rates["eager"], "samples/s")
        yield compare(f"{name}: trainctl / tuned hand-written, both compiled", ours, rates["by hand"], "samples/s")
