"""Putting weights into a model, for good or for a while."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.draws import address, seed_cpu
from trainctl.core.hooks import Algorithm, overriding
from trainctl.core.task import Task
from trainctl.distributed.shards import is_sharded, like, whole
from trainctl.storage.checkpoint import Checkpoint
from trainctl.utils.errors import InputError, abridge


def apply_model_surgery(model: nn.Module, algorithms: Mapping[str, Algorithm], seed: int) -> None:
    """Model surgery, in the order given. A caller in Python may bring the same model again, so each is done once."""
    for name, algorithm in algorithms.items():
        if overriding([algorithm], Algorithm, "modify_model") and name not in vars(model).get("_surgeries", ()):
            seed_cpu(address(seed, "surgery", name))
            algorithm.modify_model(model)
            vars(model).setdefault("_surgeries", set()).add(name)


def initialise(
    model: nn.Module, algorithms: Mapping[str, Algorithm], seed: int, samples: Callable[[int], Iterable[Batch]]
) -> None:
    """The algorithms' starting weights. A model that has had them, or a checkpoint's, keeps what it has learnt."""
    if vars(model).get("_initialised"):
        return
    for name, algorithm in algorithms.items():
        if overriding([algorithm], Algorithm, "initialise"):
            seed_cpu(address(seed, "initialise", name))
            algorithm.initialise(model, samples)
            vars(model)["_initialised"] = True


def load_trained(task: Task, checkpoint: Checkpoint, weights: Mapping[str, Any] | None = None) -> None:
    """Give the task a checkpoint's weights: those for evaluation, unless `weights` says otherwise."""
    vars(task.model)["_initialised"] = True
    entries = {f"model.{name}": value for name, value in (weights or checkpoint.weights()).items()}
    entries |= checkpoint.task_state()
    own, base = task.state_dict(), {f"model.{name}": mark for name, mark in checkpoint.progress["base"].items()}
    faults = [f"{name} is not in the checkpoint" for name in own if name not in entries and name not in base]
    faults += [f"{name} is not in the model" for name in base if name not in own]
    faults += [f"{name} is not in the model" for name in entries if name not in own]
    faults += [
        f"{name} has shape {list(entries[name].shape)} in the checkpoint and {list(value.shape)} in the model"
        for name, value in own.items()
        if name in entries and isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
        if entries[name].shape != value.shape
    ]
    if faults:
        raise InputError(f"{checkpoint.location} does not fit the model. Has its code changed? {abridge(faults, 3)}.")
    if others := [name.removeprefix("model.") for name, mark in base.items() if fingerprint(own[name]) != mark]:
        raise InputError(
            f"{checkpoint.location} holds only adapters, and the base model is not the one that they were trained on: "
            f"it differs in {abridge(others, 3)}. Put the original back where the config's 'model' looks for it."
        )
    placed = {name: like(own[name], v) if is_sharded(own[name]) else v for name, v in entries.items()}
    task.load_state_dict(placed, strict=not base)


def fingerprint(tensor: torch.Tensor) -> str:
    """Of about a thousand evenly spaced values, which is enough to tell one pretrained model from another."""
    values = whole(tensor.detach()).reshape(-1)
    sample = values[:: len(values) // 1024 + 1].to("cpu", torch.float32).contiguous()
    return hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:12]


def eval_weights(algorithms: Iterable[Algorithm]) -> dict[str, torch.Tensor]:
    return {name: value for algorithm in algorithms for name, value in (algorithm.eval_weights() or {}).items()}


@contextmanager
def swapped(model: nn.Module, weights: Mapping[str, Any]) -> Iterator[None]:
    """The model holds `weights` for a while, then exactly what it had."""
    own = model.state_dict() if weights else {}
    kept = {name: own[name].clone() for name, value in weights.items() if isinstance(value, torch.Tensor)}
    try:
        for name in kept:
            own[name].copy_(like(own[name], weights[name]) if is_sharded(own[name]) else weights[name])
        yield
    finally:
        for name, value in kept.items():
            own[name].copy_(value)
