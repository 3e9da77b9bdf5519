"""The same job as `trainctl fit`, with every other key at its default."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import ClassVar

import torch

from benchmarks.harness import CHECKOUT, Bench, Stopwatch
from benchmarks.sides.workload import Workload
from trainctl import Callback
from trainctl.cli import main
from trainctl.cli.jobs import checked_config
from trainctl.config.build import build_data
from trainctl.config.validate import check_settings
from trainctl.core.batch import to_device
from trainctl.core.draws import Draws
from trainctl.distributed.strategy import Strategy
from trainctl.loading.loaders import DataLoaders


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


def fit(bench: Bench, job: Sequence[str], probe: Probe, project: Path = CHECKOUT) -> None:
    """The command, in this process."""
    Probe.waiting[:] = [probe]
    with bench.folder() as folder:
        place = [f"accelerator={bench.device}", f"output_dir={folder / 'run'}", f"project_dir={project}"]
        if status := main(["fit", *job, *place, f"+callback.probe._target_={__name__}.current"]):
            raise SystemExit(status)


def overrides(work: Workload) -> list[str]:
    """The peers' rate is constant, which spares them a scheduler's step."""
    return [*work.overrides, "scheduler=constant", f"max_duration={work.warmup + work.steps}ba"]


def seconds(bench: Bench, work: Workload, *more: str) -> float:
    watch = Stopwatch(bench, work.warmup, work.steps)
    fit(bench, [*overrides(work), *more], Ticks(watch))
    return watch.seconds


class Input:
    """A job's training batches as the step gets them, with no model behind."""

    def __init__(self, bench: Bench, job: Sequence[str]) -> None:
        config = checked_config(list(job))
        self._bench, self._settings = bench, check_settings(config)
        self._strategy = Strategy(torch.device("cuda", 0) if bench.cuda else torch.device("cpu"))
        self._data = build_data(config, self._settings.seed, self._strategy)

    def rate(self, epochs: int = 1) -> float:
        """Images a second, with the start of any workers."""
        with closing(DataLoaders(self._data, self._settings, self._strategy)) as loaders:
            clock, images, began = loaders.clock(False), 0, self._bench.now()
            for share in loaders.training(clock):
                draws = Draws((self._settings.seed, "batch", clock.step), share.start, share.stop, share.total)
                images += len(self._data.transform(to_device(share.batch, self._strategy.device), draws)[0])
                clock.advance(share.total, 0, share.ends_epoch)
                if clock.epoch == epochs:
                    break
            return images / (self._bench.now() - began)
