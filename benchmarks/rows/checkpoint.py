"""How long the loop stands still for a checkpoint of 100 million parameters with AdamW, which is 1.2 GB.

Both sides save the same model and optimizer to the same disk, in turn, in one run. trainctl writes in the background,
which takes cores from the steps that follow, so one line counts what those steps lose as well. A run's first
save has a line of its own, since it depends on memory that was readied in the background.
"""

import json
import os
from collections.abc import Generator, Iterator
from statistics import median

import torch
from torch import nn

from benchmarks.harness import Bench
from benchmarks.sides.with_trainctl import Probe, fit
from benchmarks.table import Line, compare

LAYERS = 24
Steps = Generator[None, None, None]


def wide(width: int) -> nn.Module:
    hidden = [layer for _ in range(LAYERS) for layer in (nn.Linear(width, width), nn.LayerNorm(width))]
    return nn.Sequential(nn.Linear(16, width), *hidden, nn.Linear(width, 4))


class Saves(Probe):
    """`_script` goes on by one `yield` at the end of each step."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._ends: list[float] = []
        self._gap = 0.0  # from the end of the step before to the start of this one, where the loop saves
        self.plain: list[float] = []
        self.stalls: list[float] = []
        self.losses: list[float] = []

    def on_fit_start(self, state) -> None:
        self._state, self._steps = state, self._script()

    def on_step_start(self, state) -> None:
        self._gap = self._bench.now() - self._ends[-1] if self._ends else 0.0

    def on_step_end(self, state) -> None:
        self._ends.append(self._bench.now())
        if next(self._steps, "over") == "over":
            state.request_stop("measured")

    def _script(self) -> Steps:
        yield
        yield from self._plain()
        yield from self._trainctl()
        for number in self._bench.rounds(5):
            for side in (self._plain, self._trainctl) if number % 2 else (self._trainctl, self._plain):
                yield from side()

    def _plain(self) -> Steps:
        state, began = self._state, self._bench.now()
        everything = {"model": state.model.state_dict(), "optimizer": state.optimizers[""].state_dict()}
        with self._bench.folder() as folder, (folder / "plain.pt").open("wb") as file:
            torch.save(everything, file)
            file.flush()
            os.fsync(file.fileno())
            self.plain.append(self._bench.now() - began)
        yield

    def _trainctl(self) -> Steps:
        for _ in range(4):
            yield
        usual = median(later - earlier for earlier, later in zip(self._ends[-4:-1], self._ends[-3:], strict=True))
        step, began = self._state.clock.step, self._ends[-1]
        self._state.request_save()
        yield
        self.stalls.append(self._gap)
        while self._saved_step() != step:
            yield
        self.losses.append(self._ends[-1] - began - usual * (self._state.clock.step - step))
        yield  # for the oldest checkpoint to be removed

    def _saved_step(self) -> int | None:
        last = json.loads((self._state.folder / "summary.json").read_text()).get("last_checkpoint")
        return last and int(last.rpartition("-")[2])


def measure(bench: Bench) -> Iterator[Line]:
    data = ["data=torch_dataset", "data.train._target_=benchmarks.rows.step.points", "data.train.size=1000000"]
    model = [f"model._target_={__name__}.wide", f"model.width={bench.size(2040, quick=32)}", "optimizer.lr=1e-5"]
    saves = Saves(bench)
    fit(bench, [*data, *model, "batch_size=8", "max_duration=1ep", "checkpoint.interval=null"], saves)
    peer = "`torch.save` with fsync"
    yield compare(f"trainctl's stall / {peer}", saves.stalls[1:], saves.plain[1:], "s")
    yield compare("the same for a run's first save", saves.stalls[:1], saves.plain[:1], "s")
    yield compare(f"the stall and what later steps lose to the write / {peer}", saves.losses[1:], saves.plain[1:], "s")
