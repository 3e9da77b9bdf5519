"""The learning rate of each parameter group."""

from trainctl.callbacks.monitors import is_training_row
from trainctl.core.hooks import Callback
from trainctl.core.state import State


class LearningRateMonitor(Callback):
    """A callback that logs `lr/GROUP` for every parameter group, as the last step used it. It takes no arguments.

    Without it, groups are logged only where their rates differ.
    """

    def on_log(self, state: State, metrics: dict[str, float]) -> None:
        if not is_training_row(metrics):
            return
        for optimizer in state.optimizers.values():
            metrics |= {f"lr/{group['name']}": float(group["lr"]) for group in optimizer.param_groups}
