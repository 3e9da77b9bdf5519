"""Steps of ResNet-50 with the CIFAR stem, end to end. Here the model is nearly all of the work.

On a CPU the batch size matters, since larger feature maps leave the caches and are allocated anew in each step.
"""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness import Bench
from benchmarks.sides import on_cifar
from benchmarks.table import Line


def measure(bench: Bench) -> Iterator[Line]:
    workers = on_cifar.workers_for(bench, on_cifar.resnet50(bench))
    for cpu_batch, share_of_budget in bench.size({16: 0.2, 64: 0.5, 128: 1}, quick={16: 1}, cuda={16: 1}).items():
        part = replace(bench, budget=bench.budget * share_of_budget)
        work = on_cifar.resnet50(part, cpu_batch)
        yield from on_cifar.against_peers(part, work, workers, f"batch {work.batch}: ")
