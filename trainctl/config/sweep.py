"""The top-level keys for sweeps. Importing this must not import torch."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from trainctl.core.duration import Duration
from trainctl.core.schema import Range
from trainctl.utils.errors import InputError

MAX_TRIALS = 1000
TrialCount = Annotated[int, Range(1, MAX_TRIALS)]


@dataclass(frozen=True)
class Sweep:
    """The keys under `sweep`. `configs/sweep.yaml` explains each."""

    parallel: TrialCount = 1
    fail_fast: bool = False
    paired: bool | list[str] = False
    space: dict[str, Any] = field(default_factory=dict)
    trials: TrialCount | None = None
    timeout: Duration | None = None
    sampler: Literal["tpe", "random"] = "tpe"
    prune: bool = True

    def __post_init__(self) -> None:
        if self.timeout and (self.timeout.unit != "sec" or not self.timeout.value):
            raise InputError("'sweep.timeout' must be a wall-clock time, such as 2hr.")


@dataclass(frozen=True)
class Sweeping:
    """The section of the top-level config that holds `sweep`."""

    sweep: Sweep = field(default_factory=Sweep)
