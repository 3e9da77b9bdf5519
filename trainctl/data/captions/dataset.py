"""A split of captioned images, whose items come with captions of other images."""

from typing import Any, NamedTuple

import numpy as np

from trainctl.data.image_text.annotated_samples import AnnotatedSamples
from trainctl.data.io.hashing import hash_texts
from trainctl.data.labelled.dataset import LabelledDataset
from trainctl.utils.errors import InputError

_DRAWS = 4  # rounds of random draws, before all the captions are searched for those of other images


class Candidates(NamedTuple):
    """What is ranked in one split. A caption that one image has several times counts once.

    Attributes:
        texts: The token ids of each different text.
        caption_texts: Each caption's index in `texts`, of shape (captions,).
        caption_images: Each caption's image, numbered from 0 in order of appearance, of shape (captions,).
        image_at: By the position in the split of each image's first sample, that image.
    """

    texts: list[list[int]]
    caption_texts: np.ndarray
    caption_images: np.ndarray
    image_at: dict[int, int]


class CaptionDataset(LabelledDataset):
    """In place of a label, an item has the tokens of false captions, the split's name and its own position.

    Args:
        split: The pairs of an image and a caption.
        name: The split's name.
        false_captions: How many to draw for each item.
    """

    samples: AnnotatedSamples

    def __init__(self, split: LabelledDataset, name: str, false_captions: int) -> None:
        vars(self).update(vars(split))
        self._name = name
        self._false_captions = false_captions
        self._images = self.samples.image_hashes[self.indices]
        self._texts = hash_texts(map(self.samples.text, self.indices.tolist()))
        self._by_image = np.argsort(self._images, kind="stable")
        self._sorted_images = self._images[self._by_image]
        if self._sorted_images[0] == self._sorted_images[-1]:
            raise InputError(
                f"The {name} split has only one image, and ranking needs two. Add images, or change data.val_fraction."
            )

    def __getitem__(self, position: int) -> tuple[dict[str, Any], Any]:
        inputs, _ = super().__getitem__(position)
        false_captions = [self._tokens(other) for other in self._draw_false_captions(position)]
        return inputs, (false_captions, self._name, position)

    def candidates(self, positions: np.ndarray) -> Candidates:
        """Return the images and the captions of the samples at `positions`."""
        texts: dict[tuple[int, ...], int] = {}
        images: dict[int, int] = {}
        image_at: dict[int, int] = {}
        captions: dict[tuple[int, int], tuple[int, int]] = {}
        for position in positions.tolist():
            image_hash = int(self._images[position])
            if image_hash not in images:
                images[image_hash] = image_at[position] = len(images)
            text = texts.setdefault(tuple(self._tokens(position)), len(texts))
            captions[image_hash, int(self._texts[position])] = (text, images[image_hash])
        caption_texts, caption_images = np.array(list(captions.values())).T
        return Candidates([list(tokens) for tokens in texts], caption_texts, caption_images, image_at)

    def _tokens(self, position: int) -> list[int]:
        return self.readers["text"](int(self.indices[position]))

    def _draw_false_captions(self, position: int) -> list[int]:
        """Draw positions with replacement, among the captions that the image at `position` does not have.

        The result is empty if it has them all.
        """
        image = self._images[position]
        own = self._by_image[self._sorted_images.searchsorted(image) : self._sorted_images.searchsorted(image, "right")]
        own_texts = self._texts[own]
        wanted = self._false_captions
        drawn = np.random.randint(len(self), size=_DRAWS * wanted)
        drawn = drawn[~np.isin(self._texts[drawn], own_texts)]
        if len(drawn) >= wanted:
            return drawn[:wanted].tolist()
        others = np.flatnonzero(~np.isin(self._texts, own_texts))
        return np.random.choice(others, wanted).tolist() if len(others) else []
