"""Training and evaluation mode. A module that is meant to stay in evaluation mode, such as a teacher, does."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def modes_kept(root: nn.Module) -> Iterator[None]:
    """Give every module under `root` the mode back that it had."""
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
    """The modules of each largest part that is in evaluation mode and has parameters, all of them frozen."""
    if module.training:
        return [part for child in module.children() for part in _frozen_parts(child)]
    parameters = list(module.parameters())
    if not parameters or any(parameter.requires_grad for parameter in parameters):
        return []
    return [part for part in module.modules() if not part.training]
