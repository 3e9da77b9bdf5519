"""The same job as `trainctl fit`, with every other key at its default."""

from collections.abc import Sequence
from typing import ClassVar

from benchmarks.harness import CHECKOUT, Bench, Stopwatch
from benchmarks.sides.workload import Workload
from trainctl import Callback
from trainctl.cli import main


class Probe(Callback):
    """A config can only name a class, so `fit` leaves the object here for `current` to find."""

    waiting: ClassVar[list["Probe"]] = []


def current() -> Probe:
    return Probe.waiting[-1]


class Ticks(Probe):
    def __init__(self, watch: Stopwatch) -> None:
        self.watch = watch

    def on_step_end(self, state) -> None:
        self.watch.tick()


def fit(bench: Bench, overrides: Sequence[str], probe: Probe) -> None:
    """The command, in this process."""
    Probe.waiting[:] = [probe]
    with bench.folder() as folder:
        place = [f"accelerator={bench.device}", f"output_dir={folder / 'run'}", f"project_dir={CHECKOUT}"]
        if status := main(["fit", *overrides, *place, f"+callback.probe._target_={__name__}.current"]):
            raise SystemExit(status)


def seconds(bench: Bench, work: Workload, *more: str) -> float:
    watch = Stopwatch(bench, work.warmup, work.steps)
    fit(
        bench,
        [*work.overrides, "scheduler=constant", f"max_duration={work.warmup + work.steps}ba", *more],
        Ticks(watch),
    )
    return watch.seconds
