"""Giving the algorithms of a training job their `Resources`."""

from collections.abc import Mapping
from pathlib import Path

from trainctl.core.data import DataModule
from trainctl.core.hooks import Algorithm, overriding
from trainctl.core.resources import LoadedRun, Resources
from trainctl.storage.locate import best_checkpoint, origin_of


def connect_algorithms(algorithms: Mapping[str, Algorithm], data: DataModule) -> None:
    """Call each algorithm's `connect`. Evaluation and prediction do not, so they open no other run."""
    for connect in overriding(algorithms.values(), Algorithm, "connect"):
        connect(Resources(data, algorithms, _load_run))


def _load_run(run: str | Path, trust: bool) -> LoadedRun:
    from trainctl.runner.restore import restore  # most jobs need none of the code for inference

    checkpoint = best_checkpoint(run)
    trained = restore(checkpoint, origin_of(run), trust=trust)
    return LoadedRun(trained.task, trained.info, checkpoint.location)
