"""What algorithms need to know about a job's batches, checked once at the start."""

import torch
from torch import nn

from trainctl.core.errors import InputError
from trainctl.core.state import State
from trainctl.tasks.classification import IGNORED, Classification


def require_floats(state: State, name: str) -> torch.Tensor:
    """The example batch's inputs."""
    inputs = state.example[0] if isinstance(state.example, tuple | list) else None
    if not isinstance(inputs, torch.Tensor) or not inputs.is_floating_point():
        raise InputError(f"{name} needs samples (input, label) with a floating-point input, not token ids or a dict.")
    return inputs


def require_images(state: State, name: str) -> torch.Tensor:
    if (inputs := require_floats(state, name)).ndim != 4:
        raise InputError(
            f"{name} needs images (channels, height, width), but an input has shape {list(inputs.shape[1:])}."
        )
    return inputs


def require_soft_targets(state: State, name: str) -> int:
    """The number of classes, for a job whose loss can take probabilities as targets."""
    task = state.task
    if not isinstance(task, Classification):
        raise InputError(f"{name} needs a classification task, not {type(task).__name__}.")
    if (
        isinstance(task.criterion, nn.NLLLoss | nn.MultiMarginLoss)
        or getattr(task.criterion, "ignore_index", IGNORED) != IGNORED
    ):
        raise InputError(f"{name} needs a loss that takes probabilities as targets, which {task.criterion} cannot.")
    return task.num_classes


def probabilities(targets: torch.Tensor, classes: int) -> torch.Tensor:
    """Targets with the classes along dimension 1. An ignored one is all zeros."""
    if targets.ndim > 1 and targets.shape[1] == classes and targets.is_floating_point():
        return targets
    if targets.ndim == 2 and targets.shape[1] == 1:
        targets = targets[:, 0]
    kept = targets != IGNORED
    indices = (targets.long() * kept).unsqueeze(1)
    shape = (len(targets), classes, *targets.shape[1:])
    # Unlike one_hot, scatter checks the indices without reading them from the device.
    return torch.zeros(shape, device=targets.device).scatter_(1, indices, kept.unsqueeze(1).float())
