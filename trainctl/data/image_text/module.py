"""What the data modules for pairs share: the missing halves, images of their own shapes, and pairs with no label."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.data.image.options import ImageOptions, PhotoAugment
from trainctl.data.image.reader import damaged
from trainctl.data.image_text.missing import COMPLETE, NO_IMAGE, NO_TEXT, Missing, counts_line
from trainctl.data.image_text.preprocessor import PairPreprocessor
from trainctl.data.labelled.dataset import LabelledDataset
from trainctl.data.labelled.module import LabelledData
from trainctl.data.labelled.samples import Samples
from trainctl.data.preprocess import Sample
from trainctl.data.text.options import TextOptions
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log


class PairSplit(LabelledDataset):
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

    def __getitem__(self, position: int) -> tuple[Sample, Any]:
        code = int(self.codes[position])
        if self.simulate and code == COMPLETE:
            code = np.random.randint(3)
        if self.given[position] == NO_IMAGE:
            sample, target = (
                self.preprocessor.sample(text=self.text(position)),
                self.labels.target(self.encoded[position]),
            )
        else:  # an image that is left out is still read, for its size
            sample, target = super().__getitem__(position)
        if code == NO_TEXT:
            sample["text"] = self.preprocessor.tokens("")
        return sample | {"missing": code}, target

    def reading_ahead(self, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
        return super().reading_ahead([index for index in indices if self.given[index] != NO_IMAGE], threads)

    def text(self, position: int) -> str:
        assert self.samples.texts is not None
        return self.samples.texts[int(self.indices[position])]


@dataclass(kw_only=True, eq=False)
class Pairs(ImageOptions, TextOptions, LabelledData):
    keep_aspect: bool = False
    missing: Missing | None = field(default_factory=Missing)
    _preprocessor: PairPreprocessor = field(init=False, repr=False)
    preprocessor_type = PairPreprocessor

    @staticmethod
    def check_config(**options: Any) -> None:
        LabelledData.check_config(**options)
        size = options.get("image_size")
        if options.get("keep_aspect") and size is not None and (not isinstance(size, int | float) or size % 32):
            raise InputError("With data.keep_aspect, 'data.image_size' is the short side: one multiple of 32.")

    def records(self, split: LabelledDataset) -> np.ndarray:
        """A number for each sample. Those with the same one lack the same half."""
        return split.indices

    def split_type(self) -> type[PairSplit]:
        return PairSplit

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        super().setup(seed, trained)
        missing = self.missing or Missing()
        for name, plain in self.datasets.items():
            self.datasets[name] = split = self.split_type()(plain)
            split.codes = missing.draw(name, seed, split.given, self.records(split))
            split.simulate = missing.simulate and name == "train" and trained is None
            if split.codes.any() and (trained is None or name != "train"):
                log.info(counts_line(name, split.codes, split.given))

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

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        inputs, targets = batch
        flips = isinstance(self._augment, PhotoAugment) and self._augment.flip
        if draws is None or not flips or "image_sizes" not in inputs:
            return super().transform(batch, draws)
        return super().transform((inputs | {"pixel_values": _flip_some(inputs, draws)}, targets), None)

    def damaged_images(self) -> list[str]:
        splits = [] if self.skip_damaged else [each.only(_has_image(each)) for each in self.datasets.values()]
        return sorted(line for split in splits for _, line in damaged(split.samples, split.indices))

    def _drop_corrupt(self, name: str, split: LabelledDataset) -> LabelledDataset:
        if not self.skip_damaged or not (has_image := _has_image(split)).any():
            return split
        return split.only(
            ~has_image | np.isin(split.indices, super()._drop_corrupt(name, split.only(has_image)).indices)
        )


def _has_image(split: LabelledDataset) -> np.ndarray:
    return np.fromiter((bool(split.samples.names[index]) for index in split.indices.tolist()), dtype=bool)


def _flip_some(inputs: dict[str, torch.Tensor], draws: Draws) -> torch.Tensor:
    """Within each image's own width, so that its padding stays on the right."""
    images, widths = inputs["pixel_values"], inputs["image_sizes"][:, 1:]
    coins = (draws.uniform(1) < 0.5).to(images.device, non_blocking=images.is_cuda)
    columns = torch.arange(images.shape[3], device=images.device)
    columns = torch.where(coins & (columns < widths), widths - 1 - columns, columns)
    return images.gather(3, columns[:, None, None].expand_as(images))
