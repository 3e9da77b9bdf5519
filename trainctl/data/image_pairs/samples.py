"""Samples with two images, and the input fields that read them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from trainctl.core.info import DataInfo
from trainctl.data.image_pairs.preprocessor import SIDES
from trainctl.data.image_text.annotated_samples import AnnotatedSamples, SharedImageInput
from trainctl.data.io.hashing import combine
from trainctl.data.labelled.inputs import FieldReader
from trainctl.data.labelled.samples import Coded, Samples


class ImagePairSamples(AnnotatedSamples):
    """Samples with two images. Their labels, texts and names are those of `left`.

    Args:
        left: The samples with their left images.
        right: The same samples with their right images.
    """

    def __init__(self, left: AnnotatedSamples, right: AnnotatedSamples) -> None:
        super().__init__(left)
        self.left = left
        self.right = right
        self.sentences: Coded[str] = Coded()
        """Each sample's sentence, where a published set has identifiers for them."""

    @property
    def fields(self) -> tuple[str, ...]:
        return (*SIDES, "text")

    @cached_property
    def image_hashes(self) -> np.ndarray:
        """A hash that samples share if a chain of common images links them, so that they are held out together.

        If one chain links most of the samples, there could be no hold-out. Only the two images of a sample then count.
        """
        sides = np.sort([self.left.image_hashes, self.right.image_hashes], axis=0)
        images, codes = np.unique(sides, return_inverse=True)
        first, second = codes.reshape(sides.shape)
        linked = images[_components(first, second, len(images))[first]]
        if np.unique(linked, return_counts=True)[1].max() <= len(self) / 2:
            return linked
        return combine(*sides)

    def _file_hashes(self) -> np.ndarray:
        return combine(self.left.image_hashes, self.right.image_hashes)


class LeftImageInput(SharedImageInput):
    """The first image of a pair. It describes the preprocessing of both."""

    name = SIDES[0]

    def side(self, samples: Samples) -> AnnotatedSamples:
        """Return the samples with this field's images."""
        assert isinstance(samples, ImagePairSamples)
        return samples.left if self.name == SIDES[0] else samples.right

    def input_shape(self, preprocessing: dict[str, Any]) -> list[int]:
        return [2, *super().input_shape(preprocessing)]

    def reader(self, samples: Samples, preprocessor: Any, augments: bool) -> FieldReader:
        return super().reader(self.side(samples), preprocessor, augments)

    def find_damaged(self, samples: Samples, indices: np.ndarray) -> Iterator[tuple[int, str]]:
        return super().find_damaged(self.side(samples), indices)


class RightImageInput(LeftImageInput):
    """The second image of a pair."""

    name = SIDES[1]

    def describe(self, info: DataInfo, samples: Samples, indices: np.ndarray, resumed: DataInfo | None) -> None:
        """Leave that to the first."""


def _components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """Return for each of `count` nodes the lowest one that the edges from `first` to `second` link it with."""
    lowest = np.arange(count)
    while not np.array_equal(lowest[first], lowest[second]):
        roots = lowest[first], lowest[second]
        np.minimum.at(lowest, np.maximum(*roots), np.minimum(*roots))
        while not np.array_equal(lowest, lowest[lowest]):
            lowest = lowest[lowest]
    return lowest
