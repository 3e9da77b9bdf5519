"""The data module of sentences about two images."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.data.image_pairs import nlvr2
from trainctl.data.image_pairs.preprocessor import SIDES, shown_columns
from trainctl.data.image_pairs.samples import ImagePairSamples, LeftImageInput, RightImageInput
from trainctl.data.image_text.annotated import AnnotatedImages
from trainctl.data.image_text.annotated_samples import published_samples
from trainctl.data.io.hashing import hash_text
from trainctl.data.io.tables import Column
from trainctl.data.labelled.inputs import FieldReader, LabelledInput
from trainctl.data.labelled.samples import Source
from trainctl.data.text.options import TextInput
from trainctl.utils.errors import InputError


@dataclass(kw_only=True, eq=False)
class ImagePairs(AnnotatedImages):
    """Sentences about two images with their labels, from NLVR2 or from tables.

    Beside the model's inputs, a batch has `sentence_ids`: equal numbers for the samples that share a sentence.
    It also takes the keys of `AnnotatedImages`.

    Args:
        left_image_column: The column of the first image.
        right_image_column: The column of the second.
    """

    left_image_column: Column = "left_image"
    right_image_column: Column = "right_image"
    text_column: Column = "sentence"
    preprocessor_type = "image_pair_text"
    published_layout = nlvr2.LAYOUT

    def input_fields(self) -> list[LabelledInput]:
        left = LeftImageInput(self)
        if left.flips:
            raise InputError("'data.augment.flip' would falsify sentences that speak of left and right.")
        return [left, RightImageInput(self), TextInput(self)]

    def columns(self) -> dict[str, Any]:
        return {SIDES[0]: self.left_image_column, SIDES[1]: self.right_image_column, "text": self.text_column}

    def published_sources(self, root: Path) -> dict[str, Source]:
        files = {split: nlvr2.part_file(root, part) for split, part in nlvr2.PARTS.items()}
        return {split: partial(self._read_part, path, root, split) for split, path in files.items() if path}

    def complete_tables(self, image_root: Path | str | None) -> dict[str, Source]:
        """Read each table once for each side, as one of single images."""
        keys = [option.name for option in fields(AnnotatedImages) if option.init]
        single = AnnotatedImages(**{key: getattr(self, key) for key in keys})
        left, right = (
            replace(single, image_column=column).complete_tables(image_root)
            for column in (self.left_image_column, self.right_image_column)
        )
        return {split: partial(_joined, left[split], right[split]) for split in left}

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        inputs, labels = super().collate(samples)
        return inputs | {"sentence_ids": torch.tensor([sample["sentence_id"] for sample, _ in samples])}, labels

    def describe_sample(self, split: str, index: int) -> dict[str, Any]:
        samples = self.datasets[split].samples
        index = int(self.datasets[split].indices[index])
        columns = shown_columns(samples.left.names[index], samples.right.names[index], samples.text(index))
        if samples.identifiers:
            columns["identifier"] = samples.identifiers[index]
        return columns

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        return (self.describe_sample("val", index) | row for index, row in enumerate(super().holdout_rows()))

    def _use(self, preprocessing: dict[str, Any]) -> None:
        super()._use(preprocessing)
        for split in self.datasets.values():
            split.readers["sentence_id"] = _SentenceIds(split.samples)

    def _read_part(self, path: Path, root: Path, split: str) -> ImagePairSamples | None:
        """Read one of NLVR2's files. Return None for a test split without labels."""
        examples = list(nlvr2.read_examples(path, root))
        if split == "test" and not any(example.label for example in examples):
            return None
        rows = [example.row for example in examples]
        texts = [example.sentence for example in examples]
        labels = [example.label.capitalize() for example in examples]
        left, right = (
            published_samples(path, root, rows, images, texts, labels, self.skip_damaged)
            for images in ([example.left for example in examples], [example.right for example in examples])
        )
        samples = ImagePairSamples(left, right)
        samples.classes = list(nlvr2.CLASSES)
        samples.identifiers = [example.identifier for example in examples]
        samples.sentences.extend(example.sentence_id for example in examples)
        if len({example.directory for example in examples}) > 1:
            samples.groups.extend(example.directory for example in examples)
        return samples


class _SentenceIds(FieldReader):
    """Numbers the sentences: by NLVR2's identifiers, or in a table by their texts."""

    def __init__(self, samples: ImagePairSamples) -> None:
        self._samples = samples
        self._codes = samples.sentences.codes

    def __call__(self, index: int) -> int:
        return int(self._codes[index]) if len(self._codes) else hash_text(self._samples.text(index)) >> 1


def _joined(read_left: Any, read_right: Any) -> ImagePairSamples | None:
    left = read_left()
    return None if left is None else ImagePairSamples(left, read_right())
