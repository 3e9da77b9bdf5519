"""The files of VQAv2 (Goyal et al., 2017)."""

import operator
import sys
from collections.abc import Iterable
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainctl.data.image_text.annotations import Columns, cached_columns, listed_records
from trainctl.data.questions.answers import ANSWER_TYPES
from trainctl.data.questions.samples import MAX_ANSWERS, GivenAnswers, padded_codes
from trainctl.utils.errors import InputError, abridge

LAYOUT = (
    "VQAv2's train2014/, v2_OpenEnded_mscoco_train2014_questions.json and v2_mscoco_train2014_annotations.json, "
    "or their like for val2014"
)
PARTS = {"train": "train2014", "val": "val2014"}

_QUESTION_FIELDS = {"question_id": int, "image_id": int, "question": str}
_ANNOTATION_FIELDS = {
    "question_id": int,
    "image_id": int,
    "multiple_choice_answer": str,
    "answer_type": str,
    "answers": list,
}


class Questions(NamedTuple):
    """The columns of a file of questions. An image is a path within the set's folder."""

    ids: list[int]
    images: list[str]
    texts: list[str]


class Part(NamedTuple):
    """Questions with their annotations.

    Attributes:
        rows: Where each is in its file of questions, counted from 1.
        questions: What was asked.
        given: All the answers.
        commonest: Each question's commonest answer.
    """

    rows: list[int]
    questions: Questions
    given: GivenAnswers
    commonest: list[str]

    def only(self, kept: np.ndarray) -> "Part":
        """Return the questions for which `kept` is true."""
        columns: Iterable[Any] = self.questions
        ids, images, texts = (list(compress(column, kept)) for column in columns)
        given = GivenAnswers(self.given.texts, self.given.codes[kept], self.given.types[kept])
        rows, commonest = list(compress(self.rows, kept)), list(compress(self.commonest, kept))
        return Part(rows, Questions(ids, images, texts), given, commonest)

    def followed_by(self, other: "Part") -> "Part":
        """Return the questions of both."""
        questions = Questions(*map(operator.add, self.questions, other.questions))
        shifted = np.where(other.given.codes < 0, -1, other.given.codes + len(self.given.texts))
        both = np.full((len(questions.ids), max(self.given.codes.shape[1], shifted.shape[1])), -1, dtype=np.int32)
        both[: len(self.rows), : self.given.codes.shape[1]] = self.given.codes
        both[len(self.rows) :, : shifted.shape[1]] = shifted
        given = GivenAnswers(self.given.texts + other.given.texts, both, np.append(self.given.types, other.given.types))
        return Part(self.rows + other.rows, questions, given, self.commonest + other.commonest)


def questions_file(root: Path, part: str) -> Path:
    """Return where the questions of a part, such as `train2014`, are."""
    return root / f"v2_OpenEnded_mscoco_{part}_questions.json"


def read_questions(path: Path, part: str) -> Questions:
    """Read a file of questions. `part` names their images' folder."""
    return _questions(cached_columns(path, _question_columns), part)


def read_part(root: Path, part: str) -> Part:
    """Read a part's questions and annotations, and join them by id."""
    question_path = questions_file(root, part)
    annotation_path = root / f"v2_mscoco_{part}_annotations.json"
    questions = cached_columns(question_path, _question_columns)
    annotations = cached_columns(annotation_path, _annotation_columns)
    row_of = {question_id: row for row, question_id in enumerate(annotations["ids"])}
    if unmatched := [question_id for question_id in questions["ids"] if question_id not in row_of]:
        raise InputError(f"{annotation_path} lacks these question ids of {question_path.name}: {abridge(unmatched)}.")
    if unmatched := sorted(row_of.keys() - set(questions["ids"])):
        raise InputError(f"{question_path} lacks these question ids of {annotation_path.name}: {abridge(unmatched)}.")
    order = np.array([row_of[question_id] for question_id in questions["ids"]], dtype=np.int64)
    mismatches = np.flatnonzero(np.array(annotations["images"])[order] != np.array(questions["images"]))
    if len(mismatches):
        question_id = questions["ids"][mismatches[0]]
        raise InputError(f"{annotation_path} gives question {question_id} another image than {question_path.name}.")

    texts = annotations["texts"]
    codes = padded_codes(annotations["answers"], annotations["counts"])
    given = GivenAnswers(texts, codes[order], np.array(annotations["types"])[order])
    commonest = [texts[code] for code in np.array(annotations["commonest"])[order].tolist()]
    return Part(list(range(1, len(order) + 1)), _questions(questions, part), given, commonest)


def _questions(columns: Columns, part: str) -> Questions:
    paths = {image_id: f"{part}/COCO_{part}_{image_id:012}.jpg" for image_id in set(columns["images"])}
    return Questions(columns["ids"], list(map(paths.__getitem__, columns["images"])), columns["texts"])


def _question_columns(path: Path) -> Columns:
    columns: Columns = {"ids": [], "images": [], "texts": []}
    for row, record in listed_records(path, "questions", _QUESTION_FIELDS):
        if not record["question"].strip():
            raise InputError(f"{path}, row {row} of 'questions', has an empty question.")
        columns["ids"].append(record["question_id"])
        columns["images"].append(record["image_id"])
        columns["texts"].append(record["question"])
    _refuse_repeats(path, columns["ids"])
    return columns


def _annotation_columns(path: Path) -> Columns:
    """Answers are indices into `texts`. `answers` has those of all questions in turn, `counts` of them for each."""
    columns: Columns = {name: [] for name in ("ids", "images", "types", "commonest", "answers", "counts")}
    indices: dict[str, int] = {}
    for row, record in listed_records(path, "annotations", _ANNOTATION_FIELDS, _only_the_answer):
        answers = record["answers"]
        if not answers or not all(type(answer) is str for answer in answers):
            raise InputError(f"{path}, row {row} of 'annotations': each of 'answers' needs 'answer' as a text.")
        if record["answer_type"] not in ANSWER_TYPES:
            raise InputError(f"{path}, row {row} of 'annotations': 'answer_type' must be {' or '.join(ANSWER_TYPES)}.")
        if len(answers) > MAX_ANSWERS:
            raise InputError(f"{path}, row {row} of 'annotations', has more than {MAX_ANSWERS} answers.")
        columns["ids"].append(record["question_id"])
        columns["images"].append(record["image_id"])
        columns["types"].append(ANSWER_TYPES.index(record["answer_type"]))
        columns["commonest"].append(indices.setdefault(record["multiple_choice_answer"], len(indices)))
        columns["answers"] += [indices.setdefault(answer, len(indices)) for answer in answers]
        columns["counts"].append(len(answers))
    _refuse_repeats(path, columns["ids"])
    return columns | {"texts": list(indices)}


def _only_the_answer(record: dict[str, Any]) -> Any:
    """Reduce one person's entry to its text. There are 4 million of them, and few different texts."""
    answer = record.get("answer")
    return sys.intern(answer) if type(answer) is str and "question_id" not in record else record


def _refuse_repeats(path: Path, ids: list[int]) -> None:
    seen: set[int] = set()
    for question_id in ids:
        if question_id in seen:
            raise InputError(f"{path} has the question id {question_id} twice.")
        seen.add(question_id)
