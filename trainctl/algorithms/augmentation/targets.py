"""Checking that a task takes the soft targets that mixing and smoothing make."""

from trainctl.algorithms.batches import try_batch
from trainctl.core.state import State
from trainctl.utils.errors import InputError


def require_soft_targets(state: State, name: str) -> None:
    """Refuse the algorithm `name` unless the task makes soft targets and its loss takes them."""
    inputs, targets = state.example[:2] if isinstance(state.example, tuple | list) else (state.example, None)
    try:
        soft = state.task.soft_targets(targets)
    except InputError as error:
        raise InputError(f"{name}: {str(error).removesuffix('.')}. To leave it out, add '~algorithm.{name}'.") from None
    try_batch(state, (inputs, soft), f"{name} needs a 'task.loss' that takes probabilities as targets")
