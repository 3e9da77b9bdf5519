"""Training and evaluation mode. A module that is meant to stay in evaluation mode, such as a teacher, does."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from trainctl.core.draws import generators_kept
from trainctl.core.task import Task


@contextmanager
def isolated_evaluation(
    task: Task, device: torch.device, autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> Iterator[None]:
    """Run the task in evaluation mode, without gradients, and leave no trace on training.

    Afterwards every module has the mode that it had, the values that the task logged are dropped, and the global RNGs
    have the states that they had.

    Args:
        task: The task whose forward passes run inside the context.
        device: The device whose RNG state is restored, besides those of the CPU.
        autocast: Makes the mixed-precision context. The default is full precision.
    """
    with generators_kept(device), evaluation_mode(task), task.averages.discarding(), torch.no_grad(), autocast():
        yield


@contextmanager
def modes_kept(root: nn.Module) -> Iterator[None]:
    """Restore the mode of every module under `root` on exit."""
    modes = {module: module.training for module in root.modules()}
    try:
        yield
    finally:
        if root.training != modes[root]:
            root.train(modes[root])  # an override of train() may do more than set the flag
        for module, training in modes.items():
            module.training = training


@contextmanager
def evaluation_mode(root: nn.Module) -> Iterator[None]:
    """Put every module under `root` in evaluation mode, and afterwards in the mode that it had."""
    with modes_kept(root):
        root.eval()
        yield


def set_training_mode(root: nn.Module, held: Iterable[nn.Module]) -> None:
    """Put every module under `root` in training mode, except those in `held`."""
    root.train()
    for module in held:
        module.training = False


def held_in_evaluation_mode(task: nn.Module, model: nn.Module) -> list[nn.Module]:
    """Find the modules that the author of a task or a model has put in evaluation mode on purpose.

    Beside the model, that is any module in evaluation mode. Within the model the mode alone says little, since
    `from_pretrained` returns whole networks in it. There a part is held only if none of its parameters is trained.
    """
    held = _frozen_parts(model) if model.training else []
    within_model = set(model.modules())
    for child in task.children():
        if task.training:
            held += [module for module in child.modules() if not module.training and module not in within_model]
        elif child is not model:  # the whole task was switched, which hides what its author chose
            held += _frozen_parts(child)
    return held


def _frozen_parts(module: nn.Module) -> list[nn.Module]:
    """Return the modules of each largest submodule that is in evaluation mode and has only frozen parameters."""
    if module.training:
        return [part for child in module.children() for part in _frozen_parts(child)]
    parameters = list(module.parameters())
    if not parameters or any(parameter.requires_grad for parameter in parameters):
        return []
    return [part for part in module.modules() if not part.training]
