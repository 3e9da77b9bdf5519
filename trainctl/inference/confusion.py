"""Counting, during an evaluation, which classes are taken for which."""

from collections import Counter, defaultdict
from typing import Any

import torch

from trainctl.core.batch import Batch
from trainctl.core.hooks import Callback
from trainctl.core.state import Ranks, State
from trainctl.inference.class_report import ClassReport, ClassScore
from trainctl.inference.intake import is_task


class Confusions(Callback):
    """Only the pairs that occur are kept, so thousands of classes cost no more than the samples do."""

    def __init__(self) -> None:
        self._classes: list[str] = []
        self._pairs: dict[str, Counter[tuple[int, int]]] = defaultdict(Counter)
        self._labels: dict[str, torch.Tensor] = {}  # by label: samples that have it, predictions of it, and both

    def on_eval_batch(self, state: State, split: str, batch: Batch, outputs: Any) -> None:
        task: Any = state.task
        if is_task(task, "Classification"):
            self._classes = task.classes
            targets = task.scored_targets(outputs, batch)
            pairs = torch.stack([targets.flatten(), outputs.argmax(1).flatten()], dim=1)
            self._pairs[split].update(map(tuple, pairs[pairs[:, 0] >= 0].tolist()))
        elif is_task(task, "MultiLabel"):
            self._classes, true, guessed = task.classes, batch[1] > 0.5, outputs.float().sigmoid() > task.threshold
            counts = torch.stack([true, guessed, true & guessed], dim=-1).sum(0)
            self._labels[split] = counts + self._labels.get(split, 0)

    def pool(self, ranks: Ranks) -> None:
        """Add the other ranks' counts. Every rank calls this, once."""
        everyone = ranks.gather((self._pairs, {split: counts.cpu() for split, counts in self._labels.items()}))
        self._pairs, self._labels = defaultdict(Counter), {}
        for pairs, labels in everyone:
            for split, counted in pairs.items():
                self._pairs[split].update(counted)
            for split, counts in labels.items():
                self._labels[split] = counts + self._labels.get(split, 0)

    def reports(self) -> dict[str, ClassReport]:
        """By split. There are none for a task without classes."""
        reports = {split: ClassReport.from_pairs(self._classes, pairs) for split, pairs in self._pairs.items()}
        for split, counts in self._labels.items():
            named = zip(self._classes, counts.tolist(), strict=True)
            reports[split] = ClassReport([ClassScore(name, *numbers) for name, numbers in named])
        return reports
