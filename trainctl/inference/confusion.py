"""Counting, during an evaluation, which classes are taken for which."""

from collections import Counter, defaultdict
from typing import Any

import torch

from trainctl.core.batch import Batch
from trainctl.core.hooks import Callback
from trainctl.core.state import State
from trainctl.tasks.classification import Classification


class Confusions(Callback):
    def __init__(self) -> None:
        self.classes: list[str] = []
        self.pairs: dict[str, Counter[tuple[int, int]]] = defaultdict(Counter)

    def on_eval_batch(self, state: State, split: str, batch: Batch, outputs: Any) -> None:
        if isinstance(state.task, Classification):
            self.classes, targets = state.task.classes, batch[1]
            targets = targets.argmax(1) if targets.shape == outputs.shape else targets.long()
            pairs = torch.stack([targets.flatten(), outputs.argmax(1).flatten()], dim=1)
            self.pairs[split].update(map(tuple, pairs[pairs[:, 0] >= 0].tolist()))
