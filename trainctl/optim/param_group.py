"""What a user says about one part of a model. Importing this must not import torch."""

from dataclasses import dataclass, field
from typing import Any

from trainctl.core.schema import NonNegative

Pattern = str | int  # the layers of a Sequential have numbers for names


@dataclass(frozen=True)
class ParamGroup:
    """What is left unset is the optimizer's, or that of a group that contains this one."""

    match: Pattern | list[Pattern] | None = None
    """None makes the group's name its pattern."""
    lr: NonNegative | None = None
    lr_scale: NonNegative | None = None
    """A multiple of the optimizer's rate, in place of `lr`."""
    weight_decay: NonNegative | None = None
    scheduler: Any = None
    """A `Schedule`. In a config it is what names one."""
    options: dict[str, Any] = field(default_factory=dict)
    """Other arguments of the optimizer, such as `momentum`."""


def patterns(given: Pattern | list[Pattern] | tuple[Pattern, ...]) -> list[str]:
    return [str(pattern) for pattern in (given if isinstance(given, list | tuple) else [given])]
