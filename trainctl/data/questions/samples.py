"""Questions with all the answers that were given to each, as arrays."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from trainctl.data.image_text.annotated_samples import AnnotatedSamples
from trainctl.data.io.hashing import combine, hash_texts
from trainctl.data.labelled.label_text import cells_of
from trainctl.data.labelled.samples import Samples
from trainctl.data.questions.answers import ANSWER_TYPES, PANEL_SIZE, answer_type, normalize
from trainctl.utils.errors import InputError

MAX_ANSWERS = 100
"""To one question."""


class GivenAnswers(NamedTuple):
    """The answers to some questions.

    Attributes:
        texts: The different answers.
        codes: Each question's answers as indices into `texts`, padded with -1, of shape (questions, width).
        types: Each question's index in `ANSWER_TYPES`, of shape (questions,).
    """

    texts: list[str]
    codes: np.ndarray
    types: np.ndarray


class QuestionSamples(AnnotatedSamples):
    """Questions about images.

    Args:
        samples: The images and the questions.
        given: Their answers.
        is_official: Whether they are VQAv2's, whose scorer has a rule of its own for unanimous answers.
    """

    def __init__(self, samples: Samples, given: GivenAnswers, is_official: bool) -> None:
        super().__init__(samples)
        self.given = given
        self.is_official = is_official

    @cached_property
    def hashes(self) -> np.ndarray:
        """A hash of each sample's input and of its answers, in any order."""
        answer_hashes = np.append(hash_texts(self.given.texts), np.uint64(0))
        return combine(self.input_hashes, answer_hashes[self.given.codes].sum(1))


def padded_codes(flat: list[int], counts: list[int]) -> np.ndarray:
    """Return rows of `counts` numbers each, taken from `flat` in turn and padded with -1."""
    is_filled = np.arange(max(counts, default=1)) < np.array(counts)[:, None]
    codes = np.full(is_filled.shape, -1, dtype=np.int32)
    codes[is_filled] = flat
    return codes


def table_questions(samples: Samples, separator: str | None) -> QuestionSamples:
    """Take a table's labels as its answers. `separator` splits a cell that has several."""
    texts: dict[str, int] = {}
    flat: list[int] = []
    counts = []
    types = []
    for raw in samples.labels.values:
        parts = raw.split(separator) if separator and isinstance(raw, str) else cells_of(raw)
        answers = [answer for answer in map(str.strip, parts) if answer]
        if not 0 < len(answers) <= MAX_ANSWERS:
            fault = f"more than {MAX_ANSWERS} answers" if answers else "no answer. Give it one, or remove the row"
            raise InputError(f"{samples.place(samples.labels.first(raw))} has {fault}.")
        flat += (texts.setdefault(answer, len(texts)) for answer in answers)
        counts.append(len(answers))
        types.append(ANSWER_TYPES.index(answer_type(max(answers, key=answers.count))))
    labels = samples.labels.codes
    given = GivenAnswers(list(texts), padded_codes(flat, counts)[labels], np.array(types)[labels])
    return QuestionSamples(samples, given, is_official=False)


def counted_answers(given: GivenAnswers) -> list[str]:
    """Return the answers of a table that count towards the list: each alternative, or a panel's commonest."""
    counted: list[str] = []
    for codes in given.codes.tolist():
        answers = [given.texts[code] for code in codes if code >= 0]
        counted += answers if len(answers) < PANEL_SIZE else [normalize(max(answers, key=answers.count))]
    return counted
