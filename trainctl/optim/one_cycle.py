"""The one-cycle policy, which moves the momentum as well as the rate."""

from functools import partial
from typing import Annotated, Any

from torch.optim import Optimizer

from trainctl.core.clock import Clock
from trainctl.core.duration import Duration
from trainctl.core.schema import NonNegative, Range
from trainctl.core.state import State
from trainctl.optim.schedules import CosineSchedule
from trainctl.utils.errors import InputError

Momentum = Annotated[float, Range(0, 1, above=True)]
Group = dict[str, Any]


class OneCycleSchedule(CosineSchedule):
    """Up to the optimizer's rate and down to a floor, both along a cosine (arXiv 1708.07120).

    Args:
        warmup: When the peak is reached.
        floor: The last rate, as a fraction of the peak.
        length: When the floor is reached, counted from the start.
        initial: The first rate, as a fraction of the peak.
        cycle_momentum: Move the optimizer's `momentum`, or the first of its `betas`, against the rate, as torch's
            `OneCycleLR` does. The optimizer's own value is then unused.
        base_momentum: The momentum at the rate's peak.
        max_momentum: The momentum at the start and at the end.
    """

    def __init__(
        self,
        warmup: Duration | str | None = "0.3dur",
        floor: NonNegative = 4e-6,
        length: Duration | str = "1dur",
        initial: NonNegative = 0.04,
        cycle_momentum: bool = False,
        base_momentum: Momentum = 0.85,
        max_momentum: Momentum = 0.95,
    ) -> None:
        super().__init__(warmup, floor, length, initial)
        if not base_momentum <= max_momentum < 1:
            raise InputError("'scheduler.max_momentum' must be below 1, and at least the base_momentum.")
        self.cycle_momentum = cycle_momentum
        self.base_momentum = base_momentum
        self.max_momentum = max_momentum

    def rise(self, progress: float) -> float:
        return 1 - (1 - self.initial) * self.shape(progress)

    def momentum(self, clock: Clock) -> float:
        """Return the momentum of the next step."""
        warmup = clock.steps(self.warmup)
        if clock.step < warmup:
            height = self.shape(clock.step / warmup)
        else:
            height = 1 - self.shape(self.decay_progress(clock, warmup))
        return self.base_momentum + (self.max_momentum - self.base_momentum) * height

    def start(self, state: State) -> None:
        """Have the optimizers take the cycled momentum for the length of each update.

        Between updates a group has its configured value, so a checkpoint holds nothing of the cycle.
        """
        super().start(state)
        if not self.cycle_momentum:
            return
        for optimizer in state.optimizers.values():
            groups = [group for group in optimizer.param_groups if group["schedule"] is self]
            configured = [(group, _momentum_settings(group, optimizer)) for group in groups]
            optimizer.register_step_pre_hook(partial(self._set_momentum, state, configured))
            optimizer.register_step_post_hook(partial(_restore, configured))

    def _set_momentum(self, state: State, configured: list[tuple[Group, Group]], *_: object) -> None:
        momentum = self.momentum(state.clock)
        for group, settings in configured:
            if "momentum" in settings:
                group["momentum"] = momentum
            if "betas" in settings:
                group["betas"] = (momentum, *settings["betas"][1:])


def _momentum_settings(group: Group, optimizer: Optimizer) -> Group:
    """Return the group's `momentum` and `betas`, as far as it uses them. Muon has both."""
    settings = {key: group[key] for key in ("momentum", "betas") if group.get(key)}
    if not settings:
        name = type(optimizer).__name__
        advice = "Set its momentum above 0" if "momentum" in group else "Choose another optimizer"
        raise InputError(f"'scheduler.cycle_momentum' is true, but {name} has no momentum. {advice}, or turn that off.")
    return settings


def _restore(configured: list[tuple[Group, Group]], *_: object) -> None:
    for group, settings in configured:
        group.update(settings)
