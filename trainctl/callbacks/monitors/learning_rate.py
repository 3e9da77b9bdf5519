"""The learning rate of each parameter group."""

from trainctl.callbacks.monitors.rows import is_training_row
from trainctl.core.hooks import Callback
from trainctl.core.state import State


class LearningRateMonitor(Callback):
    """Logs `lr/GROUP` as the last step used it. Without it, groups are logged only where their rates differ."""

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        for optimizer in state.optimizers.values() if is_training_row(metrics) else ():
            metrics |= {f"lr/{group['name']}": float(group["lr"]) for group in optimizer.param_groups}
