"""What an algorithm may use beyond the run's state: the job's data, its other algorithms, and other runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainctl.core.data import DataModule
from trainctl.core.info import DataInfo
from trainctl.core.task import Task

if TYPE_CHECKING:
    from trainctl.core.hooks import Algorithm


@dataclass(frozen=True)
class LoadedRun:
    """The trained model of another run.

    Attributes:
        task: The task with its trained weights, in evaluation mode, on the CPU.
        info: The description of the data that it was trained on.
        location: The checkpoint that it came from.
    """

    task: Task
    info: DataInfo
    location: str


@dataclass(frozen=True)
class Resources:
    """What `Algorithm.connect` is given.

    Attributes:
        data: The job's data, already set up.
        algorithms: All of the job's algorithms, by name.
        load_run: `load_run(run, trust)` opens a run's best checkpoint, or one checkpoint, as `trainctl.load` does.
    """

    data: DataModule
    algorithms: Mapping[str, Algorithm]
    load_run: Callable[[str | Path, bool], LoadedRun]
