"""Gathering what the report shows of a split, in memory that does not grow with it."""

import heapq
import io
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from trainctl.callbacks.sample_display import SampleDisplay
from trainctl.core.generative import GenerativeTask
from trainctl.core.state import State
from trainctl.engine.by_sample import ScoredBatch
from trainctl.inference.mistakes.findings import Finding
from trainctl.inference.mistakes.tallies import Calibration, ClassCounts, ClassRow, GroupedReports

WORST_SAMPLES = 60
SAMPLES_PER_CELL = 12
MAX_MATRIX_CLASSES = 30
_MAX_CELL_CARDS = 3000  # with pictures or texts. Further samples of the matrix are only named
_MAX_CELLS = 20_000  # that keep any samples
_PICTURE_SIDE = 192
_DRAWN_PICTURE_SIDE = 384

Cell = tuple[str, str]
"""A true class and a predicted one."""


@dataclass(order=True)
class Card:
    """One sample as the page shows it. A worse sample is greater, and of two equally bad ones the earlier."""

    badness: float
    earliness: int
    row: dict[str, Any] = field(compare=False)
    pictures: dict[str, bytes] = field(default_factory=dict, compare=False)
    """JPEG files, by their captions."""
    text: str = field(default="", compare=False)
    is_text: bool = field(default=False, compare=False)
    """Whether the sample is one text, which its `input` shows already."""


class SplitSummary:
    """The scores, the confusions and the worst samples of one split.

    Attributes:
        samples: How many there are.
        confusions: The number of samples in each cell of the confusion matrix. Empty unless a sample has one class.
        calibration: How the confidences compare with the accuracy.
    """

    def __init__(self, state: State) -> None:
        self._task = state.task
        self._outputs = state.task.output_spec()
        self._display = SampleDisplay(state.info, self._outputs)
        self._takes_one_text = state.info.preprocessing.get("type") == "text"
        self._worst: list[Card] = []
        self._cells: dict[Cell, list[Card]] = defaultdict(list)
        self._cell_cards = 0
        self._counts = ClassCounts()
        self._reports = GroupedReports(state.task)
        self.samples = 0
        self.confusions: Counter[Cell] = Counter()
        self.calibration = Calibration()

    @property
    def classes(self) -> list[str]:
        return self._outputs.names or []

    def add(self, scored: ScoredBatch, findings: Iterable[Finding]) -> None:
        """Count some samples, and keep those that are among the worst so far."""
        every_label = self._task.predict(scored.outputs, len(self.classes)) if self._outputs.kind == "labels" else []
        for row, finding in enumerate(findings):
            self.samples += 1
            cell = self._count(scored, row, finding, every_label[row] if every_label else {})
            self._keep(scored, row, finding, cell)

    def class_rows(self) -> list[ClassRow]:
        """Return the scores of each class, if the task has classes."""
        if self._counts:
            return list(self._counts.rows(self.classes))
        return list(self._reports.rows()) if self._reports else []

    def worst(self, cell: Cell | None = None) -> list[Card]:
        """Return the worst samples of the split, or of one cell of its confusion matrix, the worst first."""
        return sorted(self._worst if cell is None else self._cells.get(cell, ()), reverse=True)

    def _count(self, scored: ScoredBatch, row: int, finding: Finding, every_label: dict[str, Any]) -> Cell | None:
        """Add a sample to the tallies, and return its cell of the confusion matrix if it has one."""
        label, prediction = finding.label, finding.prediction
        if self._outputs.kind == "classes" and isinstance(label, str) and isinstance(prediction, str):
            self._counts.add([label], [prediction])
            self.calibration.add(finding.predicted["confidence"], label == prediction)
            self.confusions[label, prediction] += 1
            return label, prediction
        if every_label and label is not None:
            self._counts.add(label, prediction)
            for name, confidence in zip(every_label["prediction"], every_label["confidence"], strict=True):
                self.calibration.add(confidence, name in label)
        elif self._reports:
            self._reports.add(*scored.sample(row))
        elif self._outputs.kind == "classes" and isinstance(label, list):  # any of several is right
            self.calibration.add(finding.predicted["confidence"], prediction in label)
        return None

    def _keep(self, scored: ScoredBatch, row: int, finding: Finding, cell: Cell | None) -> None:
        card = Card(finding.badness, -self.samples, finding.row())
        is_shown = _push(self._worst, card, WORST_SAMPLES)
        if cell is not None and (cell in self._cells or len(self._cells) < _MAX_CELLS):
            cards = self._cells[cell]
            before = len(cards)
            may_be_listed = cell[0] != cell[1] or len(self.classes) <= MAX_MATRIX_CLASSES
            if _push(cards, card, SAMPLES_PER_CELL) and may_be_listed and self._cell_cards < _MAX_CELL_CARDS:
                self._cell_cards += len(cards) - before
                is_shown = True
        if is_shown:
            self._illustrate(card, scored.sample(row)[1], finding)

    def _illustrate(self, card: Card, sample: Any, finding: Finding) -> None:
        """Give a card the sample's pictures and text, as the model saw them."""
        if isinstance(self._task, GenerativeTask):
            ((prompt, _),) = self._task.prompts_and_references(sample)
            card.text = self._task.codec.decode(prompt)
            return
        shown = self._display(sample, finding.predicted)
        card.text = shown.lines.get("input", "")
        card.is_text = self._takes_one_text and isinstance(finding.shown["input"], str)
        side = _DRAWN_PICTURE_SIDE if self._outputs.is_drawn else _PICTURE_SIDE
        images = {"predicted" if shown.target_image else "": shown.image, "annotated": shown.target_image}
        card.pictures = {caption: _jpeg(image, side) for caption, image in images.items() if image is not None}


def _push(heap: list[Card], card: Card, limit: int) -> bool:
    """Keep the `limit` worst cards, and return whether `card` is one of them."""
    if len(heap) < limit:
        heapq.heappush(heap, card)
        return True
    return heapq.heappushpop(heap, card) is not card


def _jpeg(image: Image, side: int) -> bytes:
    small = image.convert("RGB")
    small.thumbnail((side, side))
    file = io.BytesIO()
    small.save(file, "JPEG", quality=85)
    return file.getvalue()
