"""Reading logged values from the device, stopping at a non-finite loss, and passing rows to the loggers."""

import math

from trainctl.core.hooks import Callback, overriding
from trainctl.engine.setup import PreparedJob
from trainctl.engine.step import Step
from trainctl.utils.errors import RunError
from trainctl.utils.messages import log

_MAX_UNSYNCED_STEPS = 200


class MetricsRecorder:
    """Turns what the task logs in training into rows of metrics, and writes rows to the loggers."""

    def __init__(self, prepared: PreparedJob, step: Step) -> None:
        self._state = prepared.state
        self._strategy = prepared.strategy
        self._precision = prepared.precision
        self._step = step
        self.loggers = list(prepared.job.loggers.values()) if prepared.strategy.rank == 0 else []
        self._on_log = overriding(prepared.job.callbacks.values(), Callback, "on_log")
        self._loss_names = {f"loss_{name}" if name else "loss" for name in prepared.state.optimizers}
        # Reading is free on one CPU, so there a bad loss is caught, and the display fed, at every step.
        self._syncs_every_step = prepared.state.device.type == "cpu" and prepared.strategy.size == 1

    def after_step(self) -> None:
        """Sync if that costs nothing, or if it has not been done for many steps."""
        if self._syncs_every_step or self._state.clock.step % _MAX_UNSYNCED_STEPS == 0:
            self.sync()

    def sync(self) -> None:
        """Read the logged values of all ranks, and raise if a loss is not finite.

        This waits for the device. It comes before every checkpoint and every evaluation.
        """
        state = self._state
        total = 0.0
        count = 0.0
        for step, name, value, weight in state.task.averages.sync(self._strategy.gather):
            if name.startswith("loss"):
                if not math.isfinite(value):
                    raise RunError(
                        f"The loss is {value} at step {step}. Lower the learning rate, set grad_clip.threshold, look "
                        "for bad samples, or set on_nonfinite=skip to skip such steps."
                    )
                if step == state.clock.step and name in self._loss_names:
                    total = total + value
                    count = count + weight
        if count:
            state.loss = total / count
        state.skipped_steps = self._step.skipped + self._precision.overflows()

    def training_row(self) -> dict[str, float]:
        """Return the means since the last row, and the learning rates of the last step."""
        state = self._state
        groups = self._step.groups
        self.sync()
        values = state.task.averages.take()
        if self._step.metrics:
            values |= self._step.metrics.take()
        if values:
            values |= state.task.derived(values)
        row = {"epoch": round(state.clock.elapsed("ep"), 6)} | {f"train/{name}": values[name] for name in values}
        row["lr"] = groups[0]["lr"]
        if len({(group["initial_lr"], id(group["schedule"])) for group in groups}) > 1:
            row |= {f"lr/{group['name']}": group["lr"] for group in groups}
        if self._precision.scaler or state.settings.on_nonfinite == "skip":
            row["skipped_steps"] = state.skipped_steps
        return row

    def write(self, row: dict[str, float]) -> None:
        """Pass `row` to the callbacks' `on_log`, then to `state.metrics` and the loggers."""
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
