"""The list of answers that a model chooses from, and each question's scores for them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trainctl.core.info import DataInfo
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import Samples
from trainctl.data.questions.answers import PANEL_SIZE, fold, normalize, soft_accuracy
from trainctl.data.questions.samples import QuestionSamples
from trainctl.utils.errors import InputError

_INDICES, _TARGETS, _SCORES, _TYPE = range(4)  # the planes of an encoded question


class AnswerLabels(Labels):
    """The encoder of questions' answers.

    A question becomes an array of shape (4, width), padded with zeros. Its rows are the indices of the listed answers
    that were given, their training targets, their official scores, and the index of the question's answer type.

    Args:
        answers: The listed answers.
    """

    def __init__(self, answers: list[str]) -> None:
        self.classes: list[str] = answers

    def encode(self, samples: Samples) -> np.ndarray:
        assert isinstance(samples, QuestionSamples)
        texts, codes, types = samples.given
        sizes = (codes >= 0).sum(1, keepdims=True)
        is_panel = sizes >= PANEL_SIZE
        indices = np.full(codes.shape, -1, dtype=np.int32)
        for comparable, applies in ((normalize, is_panel), (fold, ~is_panel)):
            if applies.any():
                indices = np.where(applies, self._indices_of(texts, comparable)[codes], indices)
        indices.sort(1)
        votes = np.stack([(indices == column[:, None]).sum(1) for column in indices.T], 1)
        is_listed = (indices >= 0) & (np.diff(indices, prepend=-1) != 0)  # the first of each run of equal ones
        targets = np.where(is_panel, soft_accuracy(votes, sizes), 1) * is_listed

        encoded = np.empty((len(codes), 4, codes.shape[1]), dtype=np.float32)
        encoded[:, _INDICES] = indices * is_listed
        encoded[:, _TARGETS] = encoded[:, _SCORES] = targets
        encoded[:, _TYPE] = types[:, None]
        if samples.is_official:  # where all agree, the official scorer compares the texts as they are
            is_unanimous = ((codes == codes[:, :1]) | (codes < 0)).all(1)
            is_spelled_so = self._indices_of(texts, str)[codes[:, 0]] == indices[:, -1]
            encoded[is_panel[:, 0] & is_unanimous & ~is_spelled_so, _SCORES] = 0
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

    def _indices_of(self, texts: list[str], comparable: Callable[[str], str]) -> np.ndarray:
        """Return each text's index in the list, or -1. A last entry of -1 serves the padding."""
        listed: dict[str, int] = {}
        for index, answer in enumerate(self.classes):
            key = comparable(answer)
            if key not in listed or key == answer:
                listed[key] = index
        return np.array([*(listed.get(comparable(text), -1) for text in texts), -1], dtype=np.int32)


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
