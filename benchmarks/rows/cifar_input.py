"""Shuffled CIFAR-10 batches of 128, cropped, flipped and normalised, as floats on the device."""

from collections.abc import Iterator

from benchmarks import cifar
from benchmarks.harness import Bench
from benchmarks.sides import by_hand, with_trainctl
from benchmarks.sides.workload import Setup
from benchmarks.table import Line, compare

BATCH = 128


def measure(bench: Bench) -> Iterator[Line]:
    whole = cifar.write(bench, bench.size(50_000, quick=BATCH), 10)
    ours = with_trainctl.Input(bench, ["data=cifar10", f"data.root={whole}", f"batch_size={BATCH}"])

    def pillow(workers: int) -> float:
        """It reads fewer images, since it takes far longer."""
        part = cifar.write(bench, BATCH * bench.size(30, quick=1) * max(1, workers), 10)
        return by_hand.rate(
            bench, Setup(True, workers).loader(cifar.PillowCifar(part, "train"), BATCH, True, bench.cuda)
        )

    best = bench.workers(lambda count: 1 / pillow(count)).best
    rates = bench.alternate({"alone": lambda: pillow(0), "trainctl": ours.rate, "best": lambda: pillow(best)}, 7)
    yield compare("trainctl / the Pillow loader", rates["trainctl"], rates["alone"], "images/s")
    yield compare(f"trainctl / the same, tuned ({Setup(True, best)})", rates["trainctl"], rates["best"], "images/s")
