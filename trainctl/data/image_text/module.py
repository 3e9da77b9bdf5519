"""What the data modules for pairs share: the missing halves, images of their own shapes, and pairs with no label."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from trainctl.core.data import KeyRoles
from trainctl.core.info import DataInfo
from trainctl.core.preprocessor import Preprocessor
from trainctl.data.image.input import ImageInput
from trainctl.data.image.options import ImageOptions
from trainctl.data.image_text.missing import COMPLETE, NO_IMAGE, NO_TEXT, Missing, counts_line
from trainctl.data.image_text.preprocessor import PairPreprocessor
from trainctl.data.labelled.dataset import LabelledDataset
from trainctl.data.labelled.inputs import LabelledInput
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Samples
from trainctl.data.text.options import TextInput, TextOptions
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class PairDataset(LabelledDataset):
    """An image that is really missing has the empty name."""

    preprocessor: PairPreprocessor
    codes: np.ndarray
    simulate = False

    def __init__(self, split: LabelledDataset) -> None:
        vars(self).update(vars(split))
        texts, names = self.samples.texts, self.samples.names
        assert texts is not None
        given = (NO_IMAGE if not names[i] else COMPLETE if texts[i].strip() else NO_TEXT for i in self.indices.tolist())
        self.given = np.fromiter(given, dtype=np.int8)

    def __getitem__(self, position: int) -> tuple[dict[str, Any], Any]:
        code = int(self.codes[position])
        if self.simulate and code == COMPLETE:
            code = np.random.randint(3)
        if self.given[position] == NO_IMAGE:
            sample, target = (
                self.preprocessor.encode(text=self.text(position)),
                self.labels.target(self.encoded[position]),
            )
        else:  # an image that is left out is still read, for its size
            sample, target = super().__getitem__(position)
        if code == NO_TEXT:
            sample["text"] = self.preprocessor.texts.tokens("")
        return sample | {"missing": code}, target

    def reading_ahead(self, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
        return super().reading_ahead([index for index in indices if self.given[index] != NO_IMAGE], threads)

    def text(self, position: int) -> str:
        assert self.samples.texts is not None
        return self.samples.texts[int(self.indices[position])]


@dataclass(kw_only=True, eq=False)
class ImageTextData(ImageOptions, TextOptions, LabelledData):
    """Pairs of an image and a text, of which either may be missing."""

    keep_aspect: bool = False
    missing: Missing | None = field(default_factory=Missing)
    _preprocessor: PairPreprocessor = field(init=False, repr=False)
    key_roles = KeyRoles(fixed=("keep_aspect",), training_only=("missing.train", "missing.simulate"))

    @staticmethod
    def check_config(**options: Any) -> None:
        LabelledData.check_config(**options)
        size = options.get("image_size")
        if options.get("keep_aspect") and size is not None and (not isinstance(size, int | float) or size % 32):
            raise InputError("With data.keep_aspect, 'data.image_size' is the short side: one multiple of 32.")

    def input_fields(self) -> list[LabelledInput]:
        return [_OptionalImageInput(self), TextInput(self)]

    def build_preprocessor(self, preprocessing: dict[str, Any]) -> Preprocessor:
        if preprocessing.get("type") != "image_text":
            return super().build_preprocessor(preprocessing)
        return PairPreprocessor({"missing": False} | preprocessing)

    def records(self, split: LabelledDataset) -> np.ndarray:
        """A number for each sample. Those with the same one lack the same half."""
        return split.indices

    def split_type(self) -> type[PairDataset]:
        return PairDataset

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        super().setup(seed, trained)
        missing = self.missing or Missing()
        for name, plain in self.datasets.items():
            self.datasets[name] = split = self.split_type()(plain)
            split.codes = missing.draw(name, seed, split.given, self.records(split))
            split.simulate = missing.simulate and name == "train" and trained is None
            if split.codes.any() and (trained is None or name != "train"):
                log.info(counts_line(name, split.codes, split.given))

    def _use(self, preprocessing: dict[str, Any]) -> None:
        super()._use(preprocessing)
        for split in self.datasets.values():
            split.preprocessor = self._preprocessor

    def describe_images(self, train: Samples) -> dict[str, Any]:
        return super().describe_images(train) | {"keep_aspect": self.keep_aspect, "missing": False}

    def adapt(self, model: nn.Module) -> None:
        super().adapt(model)
        taken = parameters(model.forward)
        open_ended = any(each.kind is each.VAR_KEYWORD for each in taken.values())
        if self.info.preprocessing.get("keep_aspect") and "pixel_mask" not in taken and not open_ended:
            raise InputError(
                f"Images that keep their shapes are padded, but {type(model).__name__} takes no pixel_mask. "
                "Set data.keep_aspect=false, or model=vilt."
            )
        if not self._trained and not self.resumed:
            self._use(self.info.preprocessing | {"missing": "missing" in taken})


class _OptionalImageInput(ImageInput):
    """An image that a sample may lack. Its name is then empty."""

    def find_damaged(self, samples: Samples, indices: np.ndarray) -> Iterator[tuple[int, str]]:
        return super().find_damaged(samples, indices[samples.names.sizes[indices] > 0])
