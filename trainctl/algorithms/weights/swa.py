"""Stochastic weight averaging (arXiv 1803.05407)."""

import math
from typing import Any, Literal

from torch.nn.modules.batchnorm import _BatchNorm

from trainctl.algorithms.timing import planned, positive, require_countable, updates_between
from trainctl.algorithms.weights.averaging import WeightAverage
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Positive, PositiveInt
from trainctl.core.state import State
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class SWA(Algorithm):
    """Replaces the weights at `swa_end` with the mean of snapshots. The rest of the run refreshes BatchNorm."""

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
        self.swa_start, self.swa_end = Duration.parse(swa_start), Duration.parse(swa_end)
        self.update_interval = positive(update_interval, "algorithm.swa.update_interval")
        self.schedule_swa_lr, self.swa_lr = schedule_swa_lr, swa_lr
        self.anneal_strategy, self.anneal_steps = anneal_strategy, anneal_steps

    def start(self, state: State) -> None:
        times = {"swa_start": self.swa_start, "swa_end": self.swa_end, "update_interval": self.update_interval}
        require_countable(state, "swa", **times)
        self._average = WeightAverage(state, "swa", buffers=False)
        self._snapshots, self._ended = 0, False
        self._rates: dict[str, float] = {}  # of each parameter group, when averaging began
        if plan := planned(state, *times.values()):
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
            self._ended, self._average.values = True, {}

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self._average.values, "snapshots": self._snapshots, "ended": self._ended, "rates": self._rates}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._average.load(saved["mean"])
        self._snapshots, self._ended, self._rates = saved["snapshots"], saved["ended"], dict(saved["rates"])

    def _anneal(self, state: State) -> None:
        """`swa_lr` is for the fastest parameter group, and the others keep their ratio to it."""
        groups = [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]
        fastest = max(group["initial_lr"] for group in groups) or 1.0
        done = min(1.0, self._snapshots / self.anneal_steps)
        done = done if self.anneal_strategy == "linear" else (1 - math.cos(math.pi * done)) / 2
        for group in groups:
            first = self._rates.setdefault(group["name"], group["lr"])
            last = first if self.swa_lr is None else self.swa_lr * group["initial_lr"] / fastest
            group["lr"] = first + done * (last - first)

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
