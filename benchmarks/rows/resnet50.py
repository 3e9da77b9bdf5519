"""Steps of ResNet-50 with the CIFAR stem, end to end. Here the model is nearly all of the work."""

from collections.abc import Iterator

from benchmarks.harness import Bench
from benchmarks.sides import on_cifar
from benchmarks.table import Line, at_least


def measure(bench: Bench) -> Iterator[Line]:
    targets = {"tutorial Lightning": at_least(1.3), "tuned hand-written": at_least(0.97, "within 3%")}
    yield from on_cifar.against_peers(bench, on_cifar.resnet50(bench), targets)
