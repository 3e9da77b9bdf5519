"""The list of answers that a model chooses from, and each question's scores for them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trainctl.core.info import DataInfo
from trainctl.data.image_text.annotated_samples import AnnotatedSamples
from trainctl.data.labelled.label_text import cells_of
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import RawLabel, Samples
from trainctl.data.questions.answers import ANSWER_TYPES, PANEL_SIZE, answer_type, fold, normalize, soft_accuracy
from trainctl.utils.errors import InputError

_INDICES, _TARGETS, _SCORES, _TYPE = range(4)  # the planes of an encoded question


class AnswerLabels(Labels):
    """The encoder of questions' answers.

    A question becomes an array of shape (4, width), padded with zeros. Its rows are the indices of the listed answers
    that were given, their training targets, their official scores, and the index of the question's answer type.

    Args:
        answers: The listed answers.
        separator: What separates the answers in one cell, if a cell may hold several.
    """

    def __init__(self, answers: list[str], separator: str | None) -> None:
        self.classes: list[str] = answers
        self._separator = separator
        self._by_normalized: dict[str, list[int]] = defaultdict(list)
        self._by_folded: dict[str, list[int]] = defaultdict(list)
        for index, answer in enumerate(answers):
            self._by_normalized[normalize(answer)].append(index)
            self._by_folded[fold(answer)].append(index)

    def encode(self, samples: Samples) -> np.ndarray:
        assert isinstance(samples, AnnotatedSamples)
        given = [_answers(samples, raw, self._separator) for raw in samples.labels.values]
        scored = [self._scored(answers) for answers in given]
        counts = np.array([len(entries) for entries in scored])
        distinct = np.zeros((len(scored), max(1, counts.max()), 4), dtype=np.float32)
        filled = np.arange(distinct.shape[1]) < counts[:, None]
        distinct[filled, :_TYPE] = np.reshape([entry for entries in scored for entry in entries], (-1, _TYPE))
        encoded = distinct.transpose(0, 2, 1)[samples.labels.codes]
        if samples.tags.values:
            types, codes = list(samples.tags.values), samples.tags.codes
        else:
            types, codes = [answer_type(_commonest(answers)) for answers in given], samples.labels.codes
        encoded[:, _TYPE] = np.array([ANSWER_TYPES.index(name) for name in types])[codes, None]
        return encoded

    def target(self, row: np.ndarray) -> dict[str, Any]:
        return {
            "answers": row[_INDICES].astype(np.int64),
            "targets": row[_TARGETS].copy(),
            "scores": row[_SCORES].copy(),
            "types": int(row[_TYPE, 0]),
        }

    def strata(self, encoded: np.ndarray) -> np.ndarray:
        return np.zeros(len(encoded), dtype=np.int64)

    def describe(self, train: np.ndarray) -> DataInfo:
        return DataInfo(self.classes, len(self.classes), extra={"label_type": "answers"})

    def report(self, encoded: dict[str, np.ndarray]) -> list[str]:
        lines = [f"The model chooses from {len(self.classes):,} answers."]
        for name, rows in encoded.items():
            best = rows[:, _SCORES].max(1)
            lines.append(
                f"{name}: {len(rows):,} questions, {(best == 0).sum():,} without a listed answer; "
                f"the highest accuracy within reach is {best.mean():.1%}"
            )
        return lines

    def _scored(self, answers: list[str]) -> list[tuple[int, float, float]]:
        """Return the index, the training target and the score of each listed answer that is among `answers`."""
        if len(answers) < PANEL_SIZE:
            distinct = dict.fromkeys(map(fold, answers))
            return [(index, 1.0, 1.0) for answer in distinct for index in self._by_folded.get(answer, ())]
        is_unanimous = answers.count(answers[0]) == len(answers)
        normalized = list(map(normalize, answers))
        entries = []
        for answer in dict.fromkeys(normalized):
            for index in self._by_normalized.get(answer, ()):
                target = soft_accuracy(normalized.count(answer), len(answers))
                # Where all agree, the official scorer compares the texts as they are.
                is_missed = is_unanimous and self.classes[index] != answers[0]
                entries.append((index, target, 0.0 if is_missed else target))
        return entries


def listed_answers(answers: Iterable[str], min_count: int) -> list[str]:
    """Return the answers that occur `min_count` times or more, in order of their first appearance.

    Each is spelled in the commonest of the ways that `fold` takes for the same.
    """
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for answer, count in Counter(answers).items():
        spellings[fold(answer)][answer] = count
    listed = [counts.most_common(1)[0][0] for counts in spellings.values() if counts.total() >= min_count]
    if len(listed) < 2:
        raise InputError(
            f"Of the {len(spellings):,} different answers, {len(listed)} occur at least {min_count} times. "
            "Training needs two. Add questions, or lower data.min_answer_count."
        )
    return listed


def table_answers(samples: Samples, separator: str | None) -> Iterator[str]:
    """Yield the answers of a table that count towards the list: each alternative, or a panel's commonest."""
    given = [_answers(samples, raw, separator) for raw in samples.labels.values]
    for code in samples.labels.codes.tolist():
        answers = given[code]
        yield from answers if len(answers) < PANEL_SIZE else [normalize(_commonest(answers))]


def _answers(samples: Samples, raw: RawLabel, separator: str | None) -> list[str]:
    """Return the answers in a question's label."""
    parts = raw.split(separator) if separator and isinstance(raw, str) else cells_of(raw)
    answers = [answer for answer in map(str.strip, parts) if answer]
    if not answers:
        raise InputError(f"{samples.place(samples.labels.first(raw))} has no answer. Give it one, or remove the row.")
    return answers


def _commonest(answers: list[str]) -> str:
    return max(answers, key=answers.count)
