"""Scores by class and the confusion matrix: in full for a file, and as much as can be read for a terminal."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.cells import cell_len, set_cell_size

from trainctl.utils.tables import aligned
from trainctl.utils.text import printable

MOST_CLASSES = 30
"""Past this many, a terminal gets the weakest classes and the commonest mistakes."""
_WEAKEST, _MISTAKES, _NAME_WIDTH = 20, 15, 32


@dataclass(frozen=True)
class ClassScore:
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
        return 2 * self.correct / total if (total := self.samples + self.predicted) else None


@dataclass
class ClassReport:
    """Of one split. Multi-label data has no `pairs`."""

    scores: list[ClassScore]
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)
    """How often the first class was predicted to be the second."""

    @classmethod
    def from_pairs(cls, classes: list[str], pairs: Counter[tuple[int, int]]) -> "ClassReport":
        samples, predicted = Counter[int](), Counter[int]()
        for (true, guess), count in pairs.items():
            samples[true] += count
            predicted[guess] += count
        return cls([ClassScore(name, samples[i], predicted[i], pairs[i, i]) for i, name in enumerate(classes)], pairs)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Every class, with its row of the confusion matrix."""
        for true, score in enumerate(self.scores):
            row = {"class": score.name, "samples": score.samples}
            row |= {"precision": score.precision, "recall": score.recall, "f1": score.f1}
            guesses = enumerate(self.scores) if self.pairs else ()
            yield row | {f"predicted {other.name}": self.pairs[true, guess] for guess, other in guesses}

    def lines(self, width: int) -> Iterator[str]:
        seen = [index for index, score in enumerate(self.scores) if score.samples or score.predicted]
        shown = [self.scores[index] for index in seen]
        if len(seen) > MOST_CLASSES:
            yield f"The {_WEAKEST} weakest of {len(seen):,} classes; --output FILE.csv writes them all."
            shown = sorted(shown, key=lambda score: (not score.samples, score.f1, -score.samples))[:_WEAKEST]
        table = [
            [_name(each.name), f"{each.samples:,}", *map(_share, (each.precision, each.recall, each.f1))]
            for each in shown
        ]
        yield from aligned([["class", "samples", "precision", "recall", "f1"], *table])
        if not self.pairs:
            return
        matrix = self._matrix(seen) if len(seen) <= MOST_CLASSES else []
        if matrix and max(map(cell_len, matrix)) <= width:
            yield from ("", "Confusion matrix: a row is the true class, a column the predicted one.", *matrix)
        elif mistakes := self._mistakes():
            yield from ("", "The commonest mistakes:", *mistakes)

    def _matrix(self, seen: list[int]) -> list[str]:
        """Columns carry the names if those are short, and else the numbers that the rows are given."""
        names = [_name(self.scores[index].name) for index in seen]
        heads = names
        if max(map(cell_len, names)) > 6 and sum(cell_len(name) + 2 for name in names) > 60:
            heads = [f"#{index}" for index in seen]
            names = [f"{head:<{len(heads[-1])}} {name}" for head, name in zip(heads, names, strict=True)]
        counts = [[str(self.pairs[true, guess] or ".") for guess in seen] for true in seen]
        return aligned([["", *heads], *([name, *row] for name, row in zip(names, counts, strict=True))])

    def _mistakes(self) -> list[str]:
        wrong = sorted((-count, true, guess) for (true, guess), count in self.pairs.items() if true != guess)
        table = [
            [_name(self.scores[true].name), _name(self.scores[guess].name), f"{-negated:,}"]
            for negated, true, guess in wrong[:_MISTAKES]
        ]
        return aligned([["class", "taken for", "samples"], *table], text_columns=2) if table else []


def _name(name: str) -> str:
    """A class's name comes from the data, and must not steer the terminal."""
    text = printable(name)
    return text if cell_len(text) <= _NAME_WIDTH else set_cell_size(text, _NAME_WIDTH - 3) + "..."


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
