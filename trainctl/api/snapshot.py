"""Saving a checkpoint to a folder that the user chooses."""

import json
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from trainctl.core.task import Task
from trainctl.distributed.strategy import Strategy
from trainctl.engine.checkpoint.state import CheckpointState
from trainctl.engine.setup import PreparedJob
from trainctl.engine.step import Step
from trainctl.storage.checkpoint import MANIFEST, Checkpoint, seal
from trainctl.storage.files import cause
from trainctl.storage.run import is_run
from trainctl.utils.errors import InputError


def holds(task: Task, checkpoint: Checkpoint) -> bool:
    """Return whether the model has exactly the checkpoint's weights."""
    current = task.model.state_dict()
    saved = checkpoint.weights()
    return current.keys() == saved.keys() and all(
        torch.equal(value.cpu(), saved[name]) for name, value in current.items() if isinstance(value, torch.Tensor)
    )


def save_copy(checkpoint: Checkpoint, path: Path, strategy: Strategy) -> None:
    """Copy a checkpoint to `path`. Every rank must call this."""

    def write(folder: Path) -> None:
        if strategy.rank == 0:
            for name in checkpoint.files:
                shutil.copyfile(checkpoint.path / name, folder / name)

    _publish(write, checkpoint.run_id, path, strategy)


def save_weights(prepared: PreparedJob, path: Path) -> None:
    """Save the model's current weights to `path`, with no training state. Every rank must call this."""
    _publish(CheckpointState(prepared, Step(prepared)).files(full=False).write, _new_id(), path, prepared.strategy)


def _publish(write: Callable[[Path], None], run_id: str, path: Path, strategy: Strategy) -> None:
    """Write a checkpoint beside `path` and then rename it, so that a failure leaves what was there."""

    def stage() -> Path:
        _require_replaceable(path)
        folder = path.with_name(f".partial-{_new_id()}")
        folder.mkdir(parents=True)
        return folder

    def finish() -> None:
        seal(staged, run_id)
        old = path.rename(path.with_name(f".replaced-{_new_id()}")) if path.exists() else None
        staged.rename(path)
        if old:
            shutil.rmtree(old)

    try:
        staged = strategy.run_on_rank_zero(stage)
        try:
            write(staged)
            strategy.all_gather_scalars()  # a barrier: every rank has written its files
            strategy.run_on_rank_zero(finish)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write the checkpoint {path}: {cause(error)}.") from None


def _require_replaceable(path: Path) -> None:
    """Raise `InputError` unless `path` is new, empty, or only a checkpoint. A run's own checkpoints are protected."""
    if path.parent.name == "checkpoints" and is_run(path.parent.parent):
        raise InputError(f"{path.parent} belongs to a run, which deletes checkpoints from it. Choose another folder.")
    listed: set[str] = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((path / MANIFEST).read_bytes())
        listed = {MANIFEST, *manifest["files"]} if "run_id" in manifest else set()
    if path.is_file() or (path.is_dir() and {item.name for item in path.iterdir()} - listed):
        raise InputError(f"{path} exists, and is more than a checkpoint. Choose a new or empty folder.")


def _new_id() -> str:
    return uuid.uuid4().hex[:12]
