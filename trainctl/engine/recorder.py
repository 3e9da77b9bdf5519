"""Reading logged values back from the device, stopping at a non-finite loss, and handing rows to the loggers."""

import math

from trainctl.core.hooks import Callback, overriding
from trainctl.engine.setup import PreparedJob
from trainctl.engine.step import Step
from trainctl.utils.errors import RunError
from trainctl.utils.messages import log

_MOST_UNREAD_STEPS = 200


class MetricsRecorder:
    def __init__(self, prepared: PreparedJob, step: Step) -> None:
        self._prepared, self._state, self._step = prepared, prepared.state, step
        self.loggers = list(prepared.job.loggers.values()) if prepared.strategy.rank == 0 else []
        self._on_log = overriding(prepared.job.callbacks.values(), Callback, "on_log")
        self._losses = {f"loss_{name}" if name else "loss" for name in prepared.state.optimizers}
        # Reading is free on one CPU, so there a bad loss is caught, and the display fed, at every step.
        self._free = prepared.state.device.type == "cpu" and prepared.strategy.size == 1

    def after_step(self) -> None:
        if self._free or self._state.clock.step % _MOST_UNREAD_STEPS == 0:
            self.sync()

    def sync(self) -> None:
        """Wait for the device. No checkpoint is written, and no score taken, without this."""
        state, total, count = self._state, 0.0, 0.0
        for step, name, value, weight in state.task.averages.sync(self._prepared.strategy.gather):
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
        state.skipped_steps = self._step.skipped + self._prepared.precision.overflows()

    def training_row(self) -> dict[str, float]:
        """Means since the last row, and the learning rates of the last step."""
        state, groups = self._state, self._step.groups
        self.sync()
        values = state.task.averages.take() | (self._step.metrics.take() if self._step.metrics else {})
        values |= state.task.derived(values) if values else {}
        row = {"epoch": round(state.clock.elapsed("ep"), 6)} | {f"train/{name}": values[name] for name in values}
        row["lr"] = groups[0]["lr"]
        if len({(group["initial_lr"], id(group["schedule"])) for group in groups}) > 1:
            row |= {f"lr/{group['name']}": group["lr"] for group in groups}
        if self._prepared.precision.scaler or state.settings.on_nonfinite == "skip":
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
