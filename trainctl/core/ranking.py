"""What "best" means, and which steps are best so far."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Score(NamedTuple):
    """A value of the monitored metric, and the step that had it."""

    value: float
    step: int


@dataclass
class Ranking:
    """The `top_k` best scores, best first. A tie goes to the earlier step; a non-finite score is never ranked."""

    metric: str | None  # None when there is nothing to rank by, and best means last
    mode: str = "min"
    top_k: int = 1
    scores: list[Score] = field(default_factory=list)

    @property
    def best(self) -> Score | None:
        return self.scores[0] if self.scores else None

    def improves(self, value: float, on: float | None, margin: float = 0.0) -> bool:
        """Return whether `value` is finite and beats `on` by more than `margin`. Any such value beats None."""
        if not math.isfinite(value):
            return False
        return on is None or (value > on + margin if self.mode == "max" else value < on - margin)

    def add(self, value: float, step: int) -> bool:
        """Record a step's score, and return whether it is among the best."""
        if not math.isfinite(value):
            return False
        sign = -1 if self.mode == "max" else 1
        scores = [*(score for score in self.scores if score.step != step), Score(value, step)]
        self.scores = sorted(scores, key=lambda score: (sign * score.value, score.step))[: self.top_k]
        return Score(value, step) in self.scores

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "mode": self.mode, "scores": [list(score) for score in self.scores]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores = [Score(*score) for score in state["scores"]][: self.top_k]
