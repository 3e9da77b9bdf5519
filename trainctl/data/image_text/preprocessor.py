"""From a pair, of which a half may be missing, to a model's input."""

from collections.abc import Sequence

import numpy as np
import torch

from trainctl.data.image.decode import ImageSource, cut, open_image
from trainctl.data.image_text.missing import COMPLETE, NO_IMAGE, NO_TEXT
from trainctl.data.preprocess import Inputs, Preprocessor, Sample
from trainctl.utils.errors import InputError

_MULTIPLE = 32
_LONGEST = 1333 / 800


class PairPreprocessor(Preprocessor):
    """A missing text is the empty one, and a missing image is all ones once normalised.

    With `keep_aspect` the input also has `pixel_mask`, and with `missing` it has each sample's code by that name.
    """

    def sample(self, image: ImageSource | None = None, text: str | None = None) -> Sample:
        text, lacks_image = (text or "").strip(), image is None or image == ""
        if lacks_image and not text:
            raise InputError("There is neither an image nor a text. The model needs at least one of them.")
        pixels = self.blank() if image is None or lacks_image else self.pixels(image)
        code = NO_IMAGE if lacks_image else COMPLETE if text else NO_TEXT
        return {"image": pixels, "text": self.tokens(text), "missing": code}

    def blank(self) -> np.ndarray:
        return np.zeros((*self.settings["size"], self.settings["channels"]), dtype=np.uint8)

    def pixels(self, image: ImageSource) -> np.ndarray:
        settings = self.settings
        if not settings.get("keep_aspect"):
            return super().pixels(image)
        opened = open_image(image, settings["channels"], settings["size"][0], self.pixel_ranges)
        size = fitted(opened.height, opened.width, settings["size"][0])
        return cut(opened, (0, 0, *opened.size), size, settings["interpolation"])

    def pad(self, texts: Sequence[list[int]]) -> dict[str, torch.Tensor]:
        return self._tokenizer.pad(texts)

    def collate(self, samples: Sequence[Sample]) -> Inputs:
        """Images are padded right and below, to the largest of the batch. `finish` makes the mask from their sizes."""
        images = [sample["image"] for sample in samples]
        pixels = np.zeros((len(images), *np.max([image.shape for image in images], 0)), dtype=np.uint8)
        for index, image in enumerate(images):
            pixels[index, : image.shape[0], : image.shape[1]] = image
        inputs = {"pixel_values": torch.from_numpy(pixels).permute(0, 3, 1, 2)}
        inputs |= self.pad([sample["text"] for sample in samples])
        if self.settings.get("keep_aspect"):
            inputs["image_sizes"] = torch.tensor([image.shape[:2] for image in images])
        return inputs | {"missing": torch.tensor([sample.get("missing", COMPLETE) for sample in samples])}

    def finish(self, inputs: Inputs) -> Inputs:
        assert isinstance(inputs, dict)
        pixels = self._normalise(inputs["pixel_values"])
        pixels.masked_fill_((inputs["missing"] == NO_IMAGE).view(-1, 1, 1, 1), 1.0)
        finished = inputs | {"pixel_values": pixels}
        if (sizes := finished.pop("image_sizes", None)) is not None:
            rows = torch.arange(pixels.shape[2], device=pixels.device) < sizes[:, :1]
            columns = torch.arange(pixels.shape[3], device=pixels.device) < sizes[:, 1:]
            finished["pixel_mask"] = rows[:, :, None] & columns[:, None, :]
            finished["missing"] = finished.pop("missing")  # exported inputs are in this order
            pixels.masked_fill_(~finished["pixel_mask"][:, None], 0.0)
        return {name: part for name, part in finished.items() if name != "missing" or self.settings.get("missing")}


def fitted(height: int, width: int, side: int) -> tuple[int, int]:
    """The short side becomes `side`, or less if the long one would pass 5/3 of it. Both go down to a multiple of 32."""
    scale = min(side / min(height, width), int(side * _LONGEST) / max(height, width))
    height, width = (max(1, int(each * scale + 0.5) // _MULTIPLE) * _MULTIPLE for each in (height, width))
    return height, width
