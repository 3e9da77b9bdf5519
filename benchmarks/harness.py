"""What the rows share: the options, the clock, and taking turns."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")

CHECKOUT = Path(__file__).parents[1]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Skipped(Exception):
    """Says why a row cannot be measured here."""


class Workers(NamedTuple):
    tutorial: int
    """The faster of the two that tutorials use: none, or half the cores."""
    best: int


@dataclass
class Bench:
    scratch: Path
    budget: float
    """Seconds, from the row's start."""
    device: str = "cpu"
    cifar10: Path | None = None
    quick: bool = False
    cpu_time: bool = False
    precision: str = "auto"
    gsm8k: Path | None = None
    chat_model: str = CHAT_MODEL
    started: float = field(default_factory=time.monotonic)

    @property
    def cuda(self) -> bool:
        return self.device == "cuda"

    def size(self, cpu: T, quick: T, cuda: T | None = None) -> T:
        return quick if self.quick else cuda if self.cuda and cuda is not None else cpu

    def now(self) -> float:
        """Seconds, once the device has done all that it was given."""
        if self.cuda:
            import torch

            torch.cuda.synchronize()
        if self.cpu_time:
            times = os.times()
            return time.process_time() + times.children_user + times.children_system
        return time.perf_counter()

    def rounds(self, most: int) -> Iterator[int]:
        """Up to `most`, while another as long as the last fits the budget."""
        for number in range(1 if self.quick else most):
            began = time.monotonic()
            yield number
            if 2 * time.monotonic() - began > self.started + self.budget:
                return

    def alternate(self, sides: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
        """Each side once a round, in an order that turns round each time, so that drift falls on all alike."""
        found: dict[str, list[T]] = {name: [] for name in sides}
        for number in self.rounds(rounds):
            for name in reversed(list(sides)) if number % 2 else sides:
                found[name].append(sides[name]())
        return found

    def workers(self, seconds: Callable[[int], float]) -> Workers:
        """The peers' numbers of loader workers, found by trial."""
        if self.cpu_time or self.quick:  # a living worker's CPU time is not counted
            return Workers(0, 0)
        usual = [cores() // 2] if self.cuda else [0, cores() // 2]  # no tutorial starves a GPU
        tried = {count: seconds(count) for count in sorted({*usual, cores() // 4 or cores(), cores()})}
        return Workers(min(usual, key=tried.__getitem__), min(tried, key=tried.__getitem__))

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as path:
            yield Path(path)

    def command(self, arguments: Sequence[object], folder: Path) -> tuple[float, str]:
        """The seconds that `python ARGUMENTS` takes in `folder`, and what it prints."""
        command, began = [sys.executable, *map(str, arguments)], self.now()
        done = subprocess.run(command, cwd=folder, env=with_checkout(), stdout=subprocess.PIPE, text=True, check=True)
        return self.now() - began, done.stdout


class Stopwatch:
    """Times `steps` steps after `warmup`. Every side calls `tick` at the end of each step."""

    def __init__(self, bench: Bench, warmup: int, steps: int) -> None:
        self._now, self._first, self._last = bench.now, warmup, warmup + steps
        self._step, self._marks = 0, []

    def tick(self) -> None:
        self._step += 1
        if self._step == self._first or self._step == self._last:
            self._marks.append(self._now())

    @property
    def seconds(self) -> float:
        start, end = self._marks
        return end - start


def with_checkout() -> dict[str, str]:
    """The environment, for a process that imports from this checkout whether or not it is installed."""
    paths = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
