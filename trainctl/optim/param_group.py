"""Optimizer settings for one part of a model. Importing this must not import torch."""

from dataclasses import dataclass, field
from typing import Any

from trainctl.core.schema import NonNegative

Pattern = str | int  # the layers of a Sequential have numbers for names


@dataclass(frozen=True)
class ParamGroup:
    """Optimizer settings for the parameters that match a pattern.

    What is left unset comes from a group that contains this one, or else from the optimizer.

    Args:
        match: A pattern or a list of patterns. None makes the group's name its pattern.
        lr: The peak learning rate.
        lr_scale: A multiple of the optimizer's rate, in place of `lr`.
        weight_decay: The weight decay, in the optimizer's own sense.
        scheduler: A `Schedule`. In a config, it is the node that names one.
        options: Other arguments of the optimizer, such as `momentum`.
    """

    match: Pattern | list[Pattern] | None = None
    lr: NonNegative | None = None
    lr_scale: NonNegative | None = None
    weight_decay: NonNegative | None = None
    scheduler: Any = None
    options: dict[str, Any] = field(default_factory=dict)


def patterns(value: Pattern | list[Pattern] | tuple[Pattern, ...]) -> list[str]:
    """Return one pattern or several as a list of strings."""
    if isinstance(value, list | tuple):
        return [str(pattern) for pattern in value]
    return [str(value)]
