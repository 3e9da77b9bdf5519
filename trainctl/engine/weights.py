"""Putting weights into a model, permanently or temporarily."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.draws import address, seed_cpu
from trainctl.core.hooks import Algorithm, overriding
from trainctl.core.task import Task
from trainctl.distributed.shards import fingerprint, is_sharded, like
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.errors import InputError, abridge


def apply_model_surgery(model: nn.Module, algorithms: Mapping[str, Algorithm], seed: int) -> None:
    """Run each algorithm's `modify_model`, in the order given.

    A caller in Python may bring the same model again, so the model records which ones have been applied.
    """
    for name, algorithm in algorithms.items():
        if overriding([algorithm], Algorithm, "modify_model") and name not in vars(model).get("_surgeries", ()):
            seed_cpu(address(seed, "surgery", name))
            algorithm.modify_model(model)
            vars(model).setdefault("_surgeries", set()).add(name)


def initialise(
    model: nn.Module, algorithms: Mapping[str, Algorithm], seed: int, samples: Callable[[int], Iterable[Batch]]
) -> None:
    """Run each algorithm's `initialise`, unless the model has had starting weights or a checkpoint's already."""
    if vars(model).get("_initialised"):
        return
    for name, algorithm in algorithms.items():
        if overriding([algorithm], Algorithm, "initialise"):
            seed_cpu(address(seed, "initialise", name))
            algorithm.initialise(model, samples)
            vars(model)["_initialised"] = True


def load_trained(
    task: Task, checkpoint: Checkpoint, weights: Mapping[str, Any] | None = None, *, other_task: bool = False
) -> None:
    """Load a checkpoint's weights into the task: its evaluation weights, unless `weights` is given.

    With `other_task`, the task is not of the run's kind, and takes only what it has a place for of that one's state.

    Raises:
        InputError: If they do not fit the model, or are adapters that were trained on another base model.
    """
    vars(task.model)["_initialised"] = True
    entries = {f"model.{name}": value for name, value in (weights or checkpoint.weights()).items()}
    current = task.state_dict()
    entries |= {name: value for name, value in checkpoint.task_state().items() if name in current or not other_task}
    base = {f"model.{name}": expected for name, expected in checkpoint.progress["base"].items()}
    mismatches = [f"{name} is not in the checkpoint" for name in current if name not in entries and name not in base]
    mismatches += [f"{name} is not in the model" for name in base if name not in current]
    mismatches += [f"{name} is not in the model" for name in entries if name not in current]
    mismatches += [
        f"{name} has shape {list(entries[name].shape)} in the checkpoint and {list(value.shape)} in the model"
        for name, value in current.items()
        if name in entries and isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
        if entries[name].shape != value.shape
    ]
    if mismatches:
        raise InputError(
            f"{checkpoint.location} does not fit the model. Has its code changed? {abridge(mismatches, 3)}."
        )
    if changed := [
        name.removeprefix("model.") for name, expected in base.items() if fingerprint(current[name]) != expected
    ]:
        raise InputError(
            f"{checkpoint.location} holds only adapters, and the base model is not the one that they were trained on: "
            f"it differs in {abridge(changed, 3)}. Put the original back where the config's 'model' looks for it."
        )
    placed = {
        name: like(current[name], value) if is_sharded(current[name]) else value for name, value in entries.items()
    }
    task.load_state_dict(placed, strict=not base)


def eval_weights(algorithms: Iterable[Algorithm]) -> dict[str, torch.Tensor]:
    """Return the state dict entries that algorithms want evaluated in place of the trained ones."""
    return {name: value for algorithm in algorithms for name, value in (algorithm.eval_weights() or {}).items()}


@contextmanager
def swapped(model: nn.Module, weights: Mapping[str, Any]) -> Iterator[None]:
    """Put `weights` into the model, and on exit restore exactly what it had."""
    current = model.state_dict() if weights else {}
    originals = {name: current[name].clone() for name, value in weights.items() if isinstance(value, torch.Tensor)}
    try:
        for name in originals:
            current[name].copy_(like(current[name], weights[name]) if is_sharded(current[name]) else weights[name])
        yield
    finally:
        for name, value in originals.items():
            current[name].copy_(value)
