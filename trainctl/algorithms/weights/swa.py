"""Stochastic weight averaging (arXiv 1803.05407)."""

import math
from typing import Any, Literal

from torch.nn.modules.batchnorm import _BatchNorm

from trainctl.algorithms.timing import planned_steps, positive, require_countable, updates_between
from trainctl.algorithms.weights.averaging import WeightAverage
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Positive, PositiveInt
from trainctl.core.state import State
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class SWA(Algorithm):
    """Stochastic weight averaging: at `swa_end`, the mean of several snapshots replaces the weights.

    Use it with a constant or cyclic learning rate. At least two snapshots must fit between `swa_start` and `swa_end`.
    The rest of the run refreshes the BatchNorm statistics. Paper: arXiv 1803.05407.

    Only checkpoints from `swa_end` on hold the mean. The best checkpoint may be an earlier one, and a run that stops
    early never gets the mean.

    Args:
        swa_start: When the snapshots begin.
        swa_end: When they end. At least two must fit.
        update_interval: The time between snapshots.
        schedule_swa_lr: Between start and end, anneal the learning rate to `swa_lr` in place of the schedule.
        anneal_strategy: The shape of that annealing.
        anneal_steps: The number of snapshots that it lasts.
        swa_lr: The final rate of the parameter group with the highest rate. The others keep their ratio to it. None
            holds the rates of `swa_start`.
    """

    rank = 900

    def __init__(
        self,
        swa_start: Duration | str = "0.7dur",
        swa_end: Duration | str = "0.97dur",
        update_interval: Duration | str = "1ep",
        schedule_swa_lr: bool = False,
        anneal_strategy: Literal["linear", "cos"] = "linear",
        anneal_steps: PositiveInt = 10,
        swa_lr: Positive | None = None,
    ) -> None:
        if swa_lr is not None and not schedule_swa_lr:
            raise InputError("'algorithm.swa.swa_lr' has no effect without algorithm.swa.schedule_swa_lr=true.")
        self.swa_start = Duration.parse(swa_start)
        self.swa_end = Duration.parse(swa_end)
        self.update_interval = positive(update_interval, "algorithm.swa.update_interval")
        self.schedule_swa_lr = schedule_swa_lr
        self.swa_lr = swa_lr
        self.anneal_strategy = anneal_strategy
        self.anneal_steps = anneal_steps

    def start(self, state: State) -> None:
        times = {"swa_start": self.swa_start, "swa_end": self.swa_end, "update_interval": self.update_interval}
        require_countable(state, "swa", **times)
        self._average = WeightAverage(state, "swa", buffers=False)
        self._snapshots = 0
        self._ended = False
        self._rates: dict[str, float] = {}  # of each parameter group, when averaging began
        if plan := planned_steps(state, *times.values()):
            self._check_plan(state, plan[0], plan[1], plan[-1])

    def before_step(self, state: State) -> None:
        self._periods = state.clock.periods(self.update_interval)
        if self.schedule_swa_lr and not self._ended and state.clock.reached(self.swa_start):
            self._anneal(state)

    def after_step(self, state: State) -> None:
        clock = state.clock
        if self._ended:
            return
        if clock.periods(self.update_interval) > self._periods and clock.reached(self.swa_start):
            self._snapshots += 1
            self._average.add(1 / self._snapshots)
        if clock.reached(self.swa_end):
            if self._snapshots > 1:
                self._average.put_in_model()
                log.info(f"The weights are now the mean of {self._snapshots:,} snapshots (swa).")
            else:
                log.warning("swa ended with fewer than two snapshots, so the weights stay as they are.")
            self._ended = True
            self._average.values = {}

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self._average.values, "snapshots": self._snapshots, "ended": self._ended, "rates": self._rates}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._average.load(saved["mean"])
        self._snapshots = saved["snapshots"]
        self._ended = saved["ended"]
        self._rates = dict(saved["rates"])

    def _anneal(self, state: State) -> None:
        """Move each group's learning rate towards `swa_lr`, scaled by its ratio to the highest peak rate."""
        groups = [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]
        highest_lr = max(group["initial_lr"] for group in groups) or 1.0
        progress = min(1.0, self._snapshots / self.anneal_steps)
        if self.anneal_strategy != "linear":
            progress = (1 - math.cos(math.pi * progress)) / 2
        for group in groups:
            start_lr = self._rates.setdefault(group["name"], group["lr"])
            end_lr = start_lr if self.swa_lr is None else self.swa_lr * group["initial_lr"] / highest_lr
            group["lr"] = start_lr + progress * (end_lr - start_lr)

    def _check_plan(self, state: State, first: int, end: int, last: int) -> None:
        if end > last:
            raise InputError(
                f"'algorithm.swa.swa_end' is {self.swa_end}, which this run of {last:,} steps never reaches."
            )
        if updates_between(state.clock, first, end, self.update_interval) < 2:
            raise InputError(
                f"swa needs at least two snapshots, but takes one every {self.update_interval} from {self.swa_start} "
                f"to {self.swa_end}, in {last:,} steps. Lower 'algorithm.swa.update_interval', or train longer."
            )
        if end == last and any(isinstance(layer, _BatchNorm) for layer in state.model.modules()):
            raise InputError(
                f"'algorithm.swa.swa_end' is {self.swa_end}, which leaves no step to refresh the BatchNorm statistics "
                "for the averaged weights. Make it earlier."
            )
