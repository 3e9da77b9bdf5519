"""The time of `cifar10_94`, eager and compiled."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import cifar
from benchmarks.gpu_report.part import header, outcome, row
from benchmarks.harness import Bench, Stopwatch
from benchmarks.sides.with_trainctl import Ticks, fit
from benchmarks.table import figure


class Timer(Ticks):
    def __init__(self, bench: Bench, steps: int) -> None:
        # The second half has neither cuDNN's tuning nor a compilation, of which the stem's freezing causes one.
        super().__init__(Stopwatch(bench, steps // 2, steps // 2))
        self._now = bench.now

    def on_fit_start(self, state) -> None:
        self.started = self._now()

    def on_eval_start(self, state) -> None:
        self.trained = self._now()

    def on_eval_end(self, state, metrics) -> None:
        self.scored = self._now()
        self.accuracy = metrics["val/accuracy"]


def lines(bench: Bench) -> Iterator[str]:
    data = cifar.write(bench, *bench.size((50_000, 10_000), quick=(40, 10)))
    yield header("compile", "Result")
    for mode in ("false", "reduce-overhead"):
        yield row(mode, outcome(partial(_run, bench, data, mode)))


def _run(bench: Bench, data: Path, mode: str) -> str:
    steps = bench.size(200, quick=2)
    small = ["batch_size=8", "model.widths=[8]", "model.depths=[1]", "algorithm.whitening.bias_duration=2ba"]
    job = ["+recipe=cifar10_94", f"data.root={data}", f"compile={mode}", f"max_duration={steps}ba", "logger=[csv]"]
    timer = Timer(bench, steps)
    fit(bench, [*job, *(small if bench.quick else [])], timer)
    return (
        f"{figure(2 * timer.watch.seconds)} s for {steps} steps at the pace of the second half; "
        f"{figure(timer.trained - timer.started)} s with tuning and compiling; "
        f"{figure(timer.scored - timer.trained)} s to score, with its tuning; "
        + (f"accuracy {timer.accuracy:.2%}" if bench.cifar10 else "random pixels, so no accuracy")
    )
