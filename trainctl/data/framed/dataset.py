"""One split of annotated images, as the dataset that the engine reads."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from trainctl.data.framed.augment import JointAugment
from trainctl.data.framed.frame import Placement
from trainctl.data.framed.preprocessor import FramePreprocessor
from trainctl.data.framed.samples import FramedSamples
from trainctl.data.image.decode import UnreadableImage
from trainctl.data.labelled.inputs import SKIP_ADVICE

MakeTarget = Callable[[bytes, Placement, int | None], dict[str, Any]]
"""From a stored annotation, its photo's placement and the sample's position in its split, to the sample's target.

The position is None in training. Otherwise the target also has the annotation at the photo's own size, for scoring.
"""


class FramedDataset(Dataset[tuple[dict[str, Any], dict[str, Any]]]):
    """Some of a source's samples. An item is an image in the frame, and its target.

    Attributes:
        augment: Set for the split that is trained on. Its samples take the frame's size for their photo's.
        preprocessor: Set by the data module, once it has chosen the frame.
    """

    preprocessor: FramePreprocessor
    augment: JointAugment | None = None

    def __init__(self, samples: FramedSamples, indices: np.ndarray, make_target: MakeTarget) -> None:
        self.samples = samples
        self.indices = indices
        self._make_target = make_target

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> tuple[dict[str, Any], dict[str, Any]]:
        index = int(self.indices[position])
        photo = self.samples.size(index)
        frame = self.preprocessor.frame
        annotation = self.samples.annotations[index]
        if self.augment is None:
            placement = Placement.whole(photo, frame)
            inputs = {"image": self._pixels(index, placement), "size": photo}
            return inputs, self._make_target(annotation, placement, position)
        placement = self.augment.placement(photo, frame)
        inputs = {"image": self.augment.recolored(self._pixels(index, placement)), "size": frame}
        return inputs, self._make_target(annotation, placement, None)

    def photo_sizes(self) -> np.ndarray:
        """Return each photo's width and height, of shape (samples, 2)."""
        return np.array([self.samples.size(index) for index in self.indices])

    def _pixels(self, index: int, placement: Placement) -> np.ndarray:
        try:
            image = self.preprocessor.open(self.samples.place(index), max(placement.frame))
        except UnreadableImage as error:
            advice = f"{error.reason}.\n`trainctl check` lists all such files. {SKIP_ADVICE.removesuffix('.')}"
            raise UnreadableImage(error.name, advice) from None
        return placement.pixels(image)
