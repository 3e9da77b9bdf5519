"""From an image with a question to a model's input."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainctl.data.image_text.preprocessor import CompletePairPreprocessor
from trainctl.data.questions.vqa_v2 import read_questions

_QUESTIONS_FILE = re.compile(r"mscoco_([a-z]+)(?:-dev)?(\d{4})_questions\.json$")  # test-dev has the images of test


class QuestionPreprocessor(CompletePairPreprocessor):
    """It also reads VQAv2's files of questions for `predict`."""

    def read_table(self, path: Path, options: Mapping[str, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]] | None:
        named = _QUESTIONS_FILE.search(path.name)
        if named is None:
            return None
        root = Path(options.get("root") or path.parent)
        questions = zip(*read_questions(path, "".join(named.groups())), strict=True)
        return (
            (
                f"{path}, row {row}",
                {"input": image, "text": text, "question_id": question_id},
                {"image": str(root / image), "text": text},
            )
            for row, (question_id, image, text) in enumerate(questions, start=1)
        )
