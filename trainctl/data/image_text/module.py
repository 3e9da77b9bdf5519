"""The base of the data modules for image-text pairs: missing modalities, and images that keep their aspect ratios."""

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
    """A split of pairs, whose items say under `missing` which modality they lack.

    Attributes:
        source_codes: What each sample lacks in the files. An image that is missing there has the empty name.
        codes: What each sample lacks once `Missing` is applied.
        simulate: Whether a complete sample may lose a modality at each read.
    """

    preprocessor: PairPreprocessor
    codes: np.ndarray
    simulate = False

    def __init__(self, split: LabelledDataset) -> None:
        vars(self).update(vars(split))
        self.source_codes = np.fromiter(_source_codes(self.samples, self.indices), dtype=np.int8)

    def __getitem__(self, position: int) -> tuple[dict[str, Any], Any]:
        code = int(self.codes[position])
        if self.simulate and code == COMPLETE:
            code = np.random.randint(3)
        if self.source_codes[position] == NO_IMAGE:
            sample = self.preprocessor.encode(text=self.text(position))
            target = self.labels.target(self.encoded[position])
        else:  # an image that is left out is still read, for its size
            sample, target = super().__getitem__(position)
        if code == NO_TEXT:
            sample["text"] = self.preprocessor.texts.tokens("")
        return sample | {"missing": code}, target

    def reading_ahead(self, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
        with_image = [index for index in indices if self.source_codes[index] != NO_IMAGE]
        return super().reading_ahead(with_image, threads)

    def text(self, position: int) -> str:
        """Return a sample's text as the files have it."""
        assert self.samples.texts is not None
        return self.samples.texts[int(self.indices[position])]


@dataclass(kw_only=True, eq=False)
class ImageTextData(ImageOptions, TextOptions, LabelledData):
    """A data module of pairs of an image and a text, of which either may be missing.

    It also takes the keys of `ImageOptions`, `TextOptions` and `LabelledData`.

    Args:
        keep_aspect: Keep each image's aspect ratio, and pad the batch. `image_size` is then the short side.
        missing: Which samples lose their text or their image. None removes nothing.
    """

    keep_aspect: bool = False
    missing: Missing | None = field(default_factory=Missing)
    _preprocessor: PairPreprocessor = field(init=False, repr=False)
    key_roles = KeyRoles(fixed=("keep_aspect",), training_only=("missing.train", "missing.simulate"))

    @staticmethod
    def check_config(**options: Any) -> None:
        """Refuse options that are invalid or inconsistent, without reading any data."""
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
        """Return a number for each sample, of shape (samples,). Those with the same one lack the same modality."""
        return split.indices

    def split_type(self) -> type[PairDataset]:
        """Return the dataset class that each split is converted to."""
        return PairDataset

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        super().setup(seed, trained)
        missing = self.missing or Missing()
        for name, labelled in self.datasets.items():
            split = self.split_type()(labelled)
            split.codes = missing.draw(name, seed, split.source_codes, self.records(split))
            split.simulate = missing.simulate and name == "train" and trained is None
            self.datasets[name] = split
            if split.codes.any() and (trained is None or name != "train"):
                log.info(counts_line(name, split.codes, split.source_codes))

    def _use(self, preprocessing: dict[str, Any]) -> None:
        super()._use(preprocessing)
        for split in self.datasets.values():
            split.preprocessor = self._preprocessor

    def describe_images(self, train: Samples) -> dict[str, Any]:
        return super().describe_images(train) | {"keep_aspect": self.keep_aspect, "missing": False}

    def adapt(self, model: nn.Module) -> None:
        super().adapt(model)
        if self.info.preprocessing.get("keep_aspect"):
            require_pixel_mask(model)
        if not self._trained and not self.resumed:
            self._use(self.info.preprocessing | {"missing": "missing" in parameters(model.forward)})


def require_pixel_mask(model: nn.Module) -> None:
    """Refuse a model that cannot be told where the images' padding is."""
    accepted = parameters(model.forward)
    takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    if "pixel_mask" not in accepted and not takes_kwargs:
        raise InputError(
            f"Images that keep their shapes are padded, but {type(model).__name__} takes no pixel_mask. "
            "Set data.keep_aspect=false, or model=vilt."
        )


def _source_codes(samples: Samples, indices: np.ndarray) -> Iterator[int]:
    """Yield what each of these samples lacks in the files."""
    names = samples.names
    texts = samples.texts
    assert texts is not None
    for index in indices.tolist():
        if not names[index]:
            yield NO_IMAGE
        elif texts[index].strip():
            yield COMPLETE
        else:
            yield NO_TEXT


class _OptionalImageInput(ImageInput):
    """An image that a sample may lack. Its name is then empty."""

    def find_damaged(self, samples: Samples, indices: np.ndarray) -> Iterator[tuple[int, str]]:
        return super().find_damaged(samples, indices[samples.names.sizes[indices] > 0])
