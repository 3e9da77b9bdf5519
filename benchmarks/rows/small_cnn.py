"""An epoch of the quickstart's CNN on CIFAR-10, end to end: loading, augmenting, steps, validation and a checkpoint."""

from collections.abc import Iterator

from benchmarks.harness import Bench
from benchmarks.sides import on_cifar
from benchmarks.table import Line


def measure(bench: Bench) -> Iterator[Line]:
    yield from on_cifar.against_peers(bench, on_cifar.small_cnn(bench))
