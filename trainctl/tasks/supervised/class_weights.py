"""Making some classes count for more in the loss."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from trainctl.core.info import DataInfo
from trainctl.core.schema import NonNegative
from trainctl.tasks.supervised.base import Constant
from trainctl.utils.errors import InputError, suggest

ClassWeights = list[NonNegative] | dict[Any, NonNegative] | Literal["balanced"] | None


def refuse_with_own_loss(**options: Any) -> None:
    if options.get("class_weights") is not None and options.get("loss") is not None:
        raise InputError("'task.class_weights' is for the task's own loss. Give the weights to 'task.loss' instead.")


def resolve(given: ClassWeights, classes: list[str], info: DataInfo, balance: Callable[[float], float]) -> Constant:
    """A weight for each of `classes`. `balance` gives a class's from its number of training samples."""
    if isinstance(given, Mapping):
        named = {str(name): weight for name, weight in given.items()}
        for name in named.keys() - set(classes):
            raise InputError(f"'task.class_weights' names '{name}', which is not a class. {suggest(name, classes)}")
        weights = [named.get(name, 1.0) for name in classes]
    elif given == "balanced":
        if (counts := info.extra.get("class_counts")) is None:
            raise InputError("task.class_weights=balanced needs data that counts its classes. Give a list instead.")
        weights = [balance(count) if count else 1.0 for count in [*counts, *[0] * (len(classes) - len(counts))]]
    else:
        weights = list(given or ())
    if len(weights) != len(classes):
        raise InputError(f"'task.class_weights' has {len(weights)} weights, but there are {len(classes)} classes.")
    if not any(weights):
        raise InputError("'task.class_weights' are all 0, so nothing would be learnt.")
    return Constant(weights)
