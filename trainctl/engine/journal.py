"""Reading logged values back from the device, stopping at a non-finite loss, and handing rows to the loggers."""

import math

from trainctl.core.errors import RunError
from trainctl.core.hooks import Callback, overriding
from trainctl.core.messages import log
from trainctl.engine.rig import Rig
from trainctl.engine.step import Step

_MOST_UNREAD_STEPS = 200


class Journal:
    def __init__(self, rig: Rig, step: Step) -> None:
        self._rig, self._state, self._step = rig, rig.state, step
        self.loggers = list(rig.job.loggers.values()) if rig.parallel.rank == 0 else []
        self._on_log = overriding(rig.job.callbacks.values(), Callback, "on_log")
        self._losses = {f"loss_{name}" if name else "loss" for name in rig.state.optimizers}
        # Reading is free on one CPU, so there a bad loss is caught, and the display fed, at every step.
        self._free = rig.state.device.type == "cpu" and rig.parallel.size == 1

    def after_step(self) -> None:
        if self._free or self._state.clock.step % _MOST_UNREAD_STEPS == 0:
            self.settle()

    def settle(self) -> None:
        """Wait for the device. No checkpoint is written, and no score taken, without this."""
        state, total, count = self._state, 0.0, 0.0
        for step, name, value, weight in state.task.averages.settle(self._rig.parallel.gather):
            if name.startswith("loss"):
                if not math.isfinite(value):
                    raise RunError(
                        f"The loss is {value} at step {step}. Lower the learning rate, set grad_clip.threshold, look "
                        "for bad samples, or set on_nonfinite=skip to pass over such steps."
                    )
                if step == state.clock.step and name in self._losses:
                    total, count = total + value, count + weight
        if count:
            state.loss = total / count
        state.skipped_steps = self._step.skipped + self._rig.precision.overflows()

    def training_row(self) -> dict[str, float]:
        """Means since the last row, and the learning rates of the last step."""
        state, groups = self._state, self._step.groups
        self.settle()
        values = state.task.averages.take() | (self._step.metrics.take() if self._step.metrics else {})
        values |= state.task.derived(values) if values else {}
        row = {"epoch": round(state.clock.elapsed("ep"), 6)} | {f"train/{name}": values[name] for name in values}
        row["lr"] = groups[0]["lr"]
        if len({(group["initial_lr"], id(group["schedule"])) for group in groups}) > 1:
            row |= {f"lr/{group['name']}": group["lr"] for group in groups}
        if self._rig.precision.scaler or state.settings.on_nonfinite == "skip":
            row["skipped_steps"] = state.skipped_steps
        return row

    def write(self, row: dict[str, float]) -> None:
        state = self._state
        for hook in self._on_log:
            hook(state, row)
        state.metrics.update(row)
        for logger in self.loggers:
            logger.log(row, state.clock.step)
        if bad := [name for name in row if name.startswith(("val", "test")) and not math.isfinite(row[name])]:
            log.warning(f"{bad[0]} is {row[bad[0]]} at step {state.clock.step}.")

    def flush(self) -> None:
        for logger in self.loggers:
            logger.flush()
