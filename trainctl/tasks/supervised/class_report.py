"""Per-class metrics and the confusion matrix, in full for a file and shortened for a terminal."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.cells import cell_len, set_cell_size

from trainctl.utils.tables import aligned
from trainctl.utils.text import printable

_MAX_CLASSES = 30
"""With more classes than this, a terminal shows only the weakest classes and the most frequent mistakes."""
_WEAKEST = 20
_MISTAKES = 15
_NAME_WIDTH = 32


@dataclass(frozen=True)
class ClassScore:
    """One class's counts, and the metrics that follow from them. An undefined metric is None.

    Attributes:
        name: The class's name.
        samples: How often it is the true class.
        predicted: How often it is predicted.
        correct: How often it is both.
    """

    name: str
    samples: int
    predicted: int
    correct: int

    @property
    def precision(self) -> float | None:
        return self.correct / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.correct / self.samples if self.samples else None

    @property
    def f1(self) -> float | None:
        total = self.samples + self.predicted
        return 2 * self.correct / total if total else None


@dataclass
class ClassReport:
    """The per-class results of one split.

    Attributes:
        scores: Each class's counts, by index.
        pairs: The confusion matrix, as counts by (true class, predicted class). It is empty for multi-label data.
    """

    scores: list[ClassScore]
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)

    @classmethod
    def from_pairs(cls, classes: list[str], pairs: Counter[tuple[int, int]]) -> "ClassReport":
        """Build a report from counts by (true class, predicted class)."""
        samples: Counter[int] = Counter()
        predicted: Counter[int] = Counter()
        for (true, guess), count in pairs.items():
            samples[true] += count
            predicted[guess] += count
        scores = [ClassScore(name, samples[i], predicted[i], pairs[i, i]) for i, name in enumerate(classes)]
        return cls(scores, pairs)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield each class's metrics with its row of the confusion matrix."""
        for true, score in enumerate(self.scores):
            row = {"class": score.name, "samples": score.samples}
            row |= {"precision": score.precision, "recall": score.recall, "f1": score.f1}
            if self.pairs:
                row |= {f"predicted {other.name}": self.pairs[true, guess] for guess, other in enumerate(self.scores)}
            yield row

    def lines(self, width: int) -> Iterator[str]:
        """Yield the report for a terminal. A list of mistakes replaces a matrix that is wider than `width`."""
        seen = [index for index, score in enumerate(self.scores) if score.samples or score.predicted]
        shown = [self.scores[index] for index in seen]
        if len(seen) > _MAX_CLASSES:
            yield f"The {_WEAKEST} weakest of {len(seen):,} classes; --output FILE.csv writes them all."
            shown = sorted(shown, key=lambda score: (not score.samples, score.f1, -score.samples))[:_WEAKEST]
        table = [["class", "samples", "precision", "recall", "f1"]]
        for score in shown:
            metrics = map(_format_score, (score.precision, score.recall, score.f1))
            table.append([_format_name(score.name), f"{score.samples:,}", *metrics])
        yield from aligned(table)
        if not self.pairs:
            return
        matrix = self._matrix(seen) if len(seen) <= _MAX_CLASSES else []
        if matrix and max(map(cell_len, matrix)) <= width:
            yield from ("", "Confusion matrix: a row is the true class, a column the predicted one.", *matrix)
        elif mistakes := self._mistakes():
            yield from ("", "The commonest mistakes:", *mistakes)

    def _matrix(self, seen: list[int]) -> list[str]:
        """Format the confusion matrix. Columns are headed by the class names if those are short, else by numbers."""
        names = [_format_name(self.scores[index].name) for index in seen]
        headers = names
        if max(map(cell_len, names)) > 6 and sum(cell_len(name) + 2 for name in names) > 60:
            headers = [f"#{index}" for index in seen]
            names = [f"{head:<{len(headers[-1])}} {name}" for head, name in zip(headers, names, strict=True)]
        counts = [[str(self.pairs[true, guess] or ".") for guess in seen] for true in seen]
        return aligned([["", *headers], *([name, *row] for name, row in zip(names, counts, strict=True))])

    def _mistakes(self) -> list[str]:
        """Format the most frequent mistakes as a table."""
        wrong = sorted((-count, true, guess) for (true, guess), count in self.pairs.items() if true != guess)
        table = [
            [_format_name(self.scores[true].name), _format_name(self.scores[guess].name), f"{-negated:,}"]
            for negated, true, guess in wrong[:_MISTAKES]
        ]
        return aligned([["class", "taken for", "samples"], *table], text_columns=2) if table else []


def _format_name(name: str) -> str:
    """Shorten a class name and make it printable, since it comes from the data and must not control the terminal."""
    text = printable(name)
    return text if cell_len(text) <= _NAME_WIDTH else set_cell_size(text, _NAME_WIDTH - 3) + "..."


def _format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
