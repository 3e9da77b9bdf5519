"""The files of VQAv2 (Goyal et al., 2017)."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainctl.data.image_text.annotations import Columns, cached_columns, listed_records
from trainctl.data.questions.answers import ANSWER_TYPES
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


class Question(NamedTuple):
    """One entry of a file of questions. `row` counts from 1, and `image` is a path within the set's folder."""

    row: int
    id: int
    image: str
    text: str


class Annotation(NamedTuple):
    """What people answered to one question."""

    answers: tuple[str, ...]
    commonest: str
    type: str


def questions_file(root: Path, part: str) -> Path:
    """Return where the questions of a part, such as `train2014`, are."""
    return root / f"v2_OpenEnded_mscoco_{part}_questions.json"


def read_questions(path: Path, part: str) -> Iterator[Question]:
    """Yield the questions of a file. `part` names their images' folder."""
    yield from _questions(cached_columns(path, _question_columns), part)


def read_part(root: Path, part: str) -> list[tuple[Question, Annotation]]:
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

    texts = annotations["texts"]
    joined = []
    for question, image_id in zip(_questions(questions, part), questions["images"], strict=True):
        row = row_of[question.id]
        if annotations["images"][row] != image_id:
            raise InputError(f"{annotation_path} gives question {question.id} another image than {question_path.name}.")
        answer_type, commonest, *answers = map(texts.__getitem__, annotations["answers"][row])
        joined.append((question, Annotation(tuple(answers), commonest, answer_type)))
    return joined


def _questions(columns: Columns, part: str) -> Iterator[Question]:
    entries = zip(columns["ids"], columns["images"], columns["texts"], strict=True)
    for row, (question_id, image_id, text) in enumerate(entries, start=1):
        yield Question(row, question_id, f"{part}/COCO_{part}_{image_id:012}.jpg", text)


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
    """A row of `answers` is its type, its commonest answer and then all its answers, as indices into `texts`."""
    columns: Columns = {"ids": [], "images": [], "answers": []}
    indices: dict[str, int] = {}
    for row, record in listed_records(path, "annotations", _ANNOTATION_FIELDS, _only_the_answer):
        answers = record["answers"]
        if not answers or not all(type(answer) is str for answer in answers):
            raise InputError(f"{path}, row {row} of 'annotations': each of 'answers' needs 'answer' as a text.")
        if record["answer_type"] not in ANSWER_TYPES:
            raise InputError(f"{path}, row {row} of 'annotations': 'answer_type' must be {' or '.join(ANSWER_TYPES)}.")
        texts = [record["answer_type"], record["multiple_choice_answer"], *sorted(answers)]
        columns["ids"].append(record["question_id"])
        columns["images"].append(record["image_id"])
        columns["answers"].append([indices.setdefault(text, len(indices)) for text in texts])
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
