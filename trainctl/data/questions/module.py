"""The data module of questions about images."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import default_collate

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.data import KeyRoles
from trainctl.core.draws import address
from trainctl.core.info import DataInfo
from trainctl.core.schema import PositiveInt
from trainctl.data.image_text.annotated import AnnotatedImages
from trainctl.data.image_text.annotated_samples import published_samples
from trainctl.data.io.tables import Column
from trainctl.data.labelled.labels import Labels
from trainctl.data.labelled.samples import Samples, Source
from trainctl.data.questions import vqa_v2
from trainctl.data.questions.answers import normalize
from trainctl.data.questions.labels import AnswerLabels, listed_answers
from trainctl.data.questions.samples import QuestionSamples, counted_answers, table_questions
from trainctl.utils.errors import InputError

_PUBLISHED_MIN_COUNT = 9
_KEPT_VAL_IMAGES = 1000  # in the published split


@dataclass(kw_only=True, eq=False)
class Questions(AnnotatedImages):
    """Questions about images with their answers, from VQAv2 or from tables.

    It also takes the keys of `AnnotatedImages`.

    Args:
        label_column: The column of a question's answer or list of answers, or several columns with one each.
        label_separator: What separates several answers in one cell. With None a cell is one answer.
        min_answer_count: How often an answer must occur for the model to have it. None is 9 for VQAv2, and else 1.
        train_on_val: Take VQAv2's published split, which also trains on val2014 except for 1,000 of its images.
    """

    text_column: Column = "question"
    label_column: Column | list[Column] = "answer"
    min_answer_count: PositiveInt | None = None
    train_on_val: bool = False
    _parts: dict[str, vqa_v2.Part] = field(default_factory=dict, init=False, repr=False)  # while `setup` needs them
    key_roles = KeyRoles(fixed=("min_answer_count", "train_on_val"))
    preprocessor_type = "image_question"
    published_layout = vqa_v2.LAYOUT

    @staticmethod
    def check_config(**options: Any) -> None:
        """Refuse options that are invalid or inconsistent, without reading any data."""
        AnnotatedImages.check_config(**options)
        if options.get("train_on_val") and options.get("train"):
            raise InputError("'data.train_on_val' is a split of VQAv2, and would do nothing for a table.")

    def published_sources(self, root: Path) -> dict[str, Source]:
        splits = [split for split, part in vqa_v2.PARTS.items() if vqa_v2.questions_file(root, part).exists()]
        return {split: partial(self._read_split, root, split) for split in splits}

    def complete_tables(self, image_root: Path | str | None) -> dict[str, Source]:
        return {split: partial(self._read_table, read) for split, read in super().complete_tables(image_root).items()}

    def labels(self, train: Samples | None, trained: DataInfo | None) -> Labels:
        if stored := trained or self.resumed:
            return AnswerLabels(stored.classes or [])
        assert isinstance(train, QuestionSamples)
        if self.train:
            return AnswerLabels(listed_answers(counted_answers(train.given), self.min_answer_count or 1))
        root = Path(str(self.root))
        answers = (answer for split in self.published_sources(root) for answer in self._part(root, split).commonest)
        return AnswerLabels(listed_answers(map(normalize, answers), self.min_answer_count or _PUBLISHED_MIN_COUNT))

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        super().setup(seed, trained)
        self._parts.clear()

    def adapt(self, model: nn.Module) -> None:
        """Also take over the list of a model that was trained on answers before, as its `answers` give it."""
        super().adapt(model)
        answers = getattr(model, "answers", None)
        if answers is None:
            return
        self._labels = AnswerLabels(answers)
        self.info.classes = answers
        self.info.num_classes = len(answers)
        for split in self.datasets.values():
            split.labels = self._labels
            split.encoded = self._labels.encode(split.samples)[split.indices]

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        inputs, targets = zip(*samples, strict=True)
        return self._preprocessor.collate(inputs), default_collate(list(targets))

    def describe_sample(self, split: str, index: int) -> dict[str, Any]:
        dataset = self.datasets[split]
        columns = super().describe_sample(split, index)
        if identifiers := dataset.samples.identifiers:
            columns["question_id"] = int(identifiers[dataset.indices[index]])
        return columns

    def _read_table(self, read: Source) -> QuestionSamples | None:
        samples = read()
        return None if samples is None else table_questions(samples, self.label_separator)

    def _part(self, root: Path, split: str) -> vqa_v2.Part:
        if split not in self._parts:
            self._parts[split] = vqa_v2.read_part(root, vqa_v2.PARTS[split])
        return self._parts[split]

    def _read_split(self, root: Path, split: str) -> QuestionSamples:
        part = self._part(root, split)
        if self.train_on_val:
            val = self._part(root, "val")
            kept = _kept_for_validation(val.questions.images)
            part = val.only(kept) if split == "val" else part.followed_by(val.only(~kept))
        source = vqa_v2.questions_file(root, vqa_v2.PARTS[split])
        ids, images, texts = part.questions
        listed = published_samples(source, root, part.rows, images, texts, part.commonest, self.skip_damaged)
        samples = QuestionSamples(listed, part.given, is_official=True)
        samples.identifiers = ids
        return samples


def _kept_for_validation(images: list[str]) -> np.ndarray:
    """Return which questions of val2014, given by their images, the published split does not train on."""
    distinct = sorted(set(images), key=address)
    kept = set(distinct[: min(_KEPT_VAL_IMAGES, max(1, len(distinct) // 2))])
    return np.array([image in kept for image in images])
