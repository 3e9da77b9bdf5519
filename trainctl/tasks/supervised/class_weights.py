"""Class weights for the loss."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from trainctl.core.info import DataInfo
from trainctl.core.schema import NonNegative
from trainctl.tasks.supervised.base import Constant
from trainctl.utils.errors import InputError, suggest

ClassWeights = list[NonNegative] | dict[Any, NonNegative] | Literal["balanced"] | None


def refuse_weights_with_custom_loss(**options: Any) -> None:
    """Raise `InputError` if a task's options set both `class_weights` and `loss`."""
    if options.get("class_weights") is not None and options.get("loss") is not None:
        raise InputError("'task.class_weights' is for the task's own loss. Give the weights to 'task.loss' instead.")


def resolve_class_weights(
    setting: ClassWeights, classes: list[str], info: DataInfo, balance: Callable[[float], float]
) -> Constant:
    """Turn `task.class_weights` into one weight for each class.

    Args:
        setting: A list by class index, a dict by class name in which a missing class has weight 1, or "balanced".
        classes: The class names, by index.
        info: The data's description, which holds the class counts for "balanced".
        balance: Computes a class's "balanced" weight from its number of training samples.

    Returns:
        The weights, of shape (classes,).
    """
    if isinstance(setting, Mapping):
        named = {str(name): weight for name, weight in setting.items()}
        for name in named.keys() - set(classes):
            raise InputError(f"'task.class_weights' names '{name}', which is not a class. {suggest(name, classes)}")
        weights = [named.get(name, 1.0) for name in classes]
    elif setting == "balanced":
        counts = info.extra.get("class_counts")
        if counts is None:
            raise InputError("task.class_weights=balanced needs data that counts its classes. Give a list instead.")
        weights = [balance(count) if count else 1.0 for count in counts]
        weights += [1.0] * (len(classes) - len(counts))  # the model may have more outputs than the data has classes
    else:
        weights = list(setting or ())
    if len(weights) != len(classes):
        raise InputError(f"'task.class_weights' has {len(weights)} weights, but there are {len(classes)} classes.")
    if not any(weights):
        raise InputError("'task.class_weights' are all 0, so nothing would be learnt.")
    return Constant(weights)
