"""A callback watches a run. It can log values, and ask for a save or a stop."""

import trainctl


class GoodEnough(trainctl.Callback):
    """A callback that stops the run once `times` evaluations have reached `accuracy`."""

    def __init__(self, accuracy: float, times: int = 2) -> None:
        self.accuracy = accuracy
        self.times = times
        self.reached = 0

    def on_eval_end(self, state: trainctl.State, metrics: dict[str, float]) -> None:
        if metrics.get("val/accuracy", 0) >= self.accuracy:
            self.reached += 1
        if self.reached >= self.times:
            state.request_stop(f"val/accuracy reached {self.accuracy} {self.times} times")

    # With these two, the count is saved in every checkpoint.
    def state_dict(self) -> dict[str, int]:
        return {"reached": self.reached}

    def load_state_dict(self, saved: dict[str, int]) -> None:
        self.reached = saved["reached"]
