"""From two images with a sentence to a model's input."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from trainctl.core.preprocessor import InputField, Preprocessor
from trainctl.data.image.decode import ImageSource
from trainctl.data.image_pairs import nlvr2
from trainctl.data.image_text.preprocessor import CompletePairPreprocessor, Tensors
from trainctl.data.io.table_paths import ImagePaths
from trainctl.data.io.tables import MissingColumn, read_table
from trainctl.utils.errors import InputError

SIDES = ("left_image", "right_image")

_IMAGE_KEYS = ("pixel_values", "pixel_mask", "image_sizes", "missing")
_Rows = Iterator[tuple[str, Any, dict[str, Any]]]


class ImagePairPreprocessor(Preprocessor):
    """The model gets the inputs of an image with a text, except that those of the image have a further axis.

    So `pixel_values` is of shape (batch, 2, channels, height, width), and `pixel_mask` of (batch, 2, height, width).

    Args:
        settings: The `preprocessing` of the data's description, with the keys of images and of texts.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._single = CompletePairPreprocessor(settings)
        self.images = self._single.images
        self.texts = self._single.texts
        image, text = self._single.fields
        self.fields: tuple[InputField, ...] = (
            *(replace(image, name=side, column=settings["columns"][side]) for side in SIDES),
            text,
        )

    def encode(
        self, left_image: ImageSource | None = None, right_image: ImageSource | None = None, text: str | None = None
    ) -> dict[str, Any]:
        if not left_image or not right_image:
            raise InputError("The model needs a left and a right image. For `predict`, list them in a table.")
        left = self._single.encode(left_image, text)
        return {"left_image": left["image"], "right_image": self.images.pixels(right_image), "text": left["text"]}

    def collate(self, samples: Sequence[dict[str, Any]]) -> Tensors:
        singles = [{"image": sample[side], "text": sample["text"]} for sample in samples for side in SIDES]
        return _paired(self._single.collate(singles))

    def to_model(self, inputs: Tensors) -> Tensors:
        images = {name: inputs[name].flatten(0, 1) for name in _IMAGE_KEYS if name in inputs}
        others = {name: value for name, value in inputs.items() if name not in images}
        return _paired(self._single.to_model(images)) | others

    def example(self, count: int, length: int = 8) -> Tensors:
        return {name: tensor.contiguous() for name, tensor in _paired(self._single.example(2 * count, length)).items()}

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        return {
            name: {axis + (name in _IMAGE_KEYS): size for axis, size in axes.items()}
            for name, axes in self._single.dynamic_axes().items()
        }

    def decode(self, inputs: Tensors) -> dict[str, Any]:
        """The two images are shown side by side."""
        left, right = (
            self._single.decode(inputs | {name: inputs[name][:, side] for name in _IMAGE_KEYS if name in inputs})
            for side in range(2)
        )
        width = left["image"].width
        both = Image.new("RGB", (width + right["image"].width, max(left["image"].height, right["image"].height)))
        both.paste(left["image"])
        both.paste(right["image"], (width, 0))
        return left | {"image": both}

    def read_table(self, path: Path, options: Mapping[str, Any]) -> _Rows:
        """Read a table with a column for each field, or else one of NLVR2's files."""
        count = 0
        try:
            for count, row in enumerate(self._table_rows(path, options), start=1):  # noqa: B007
                yield row
        except MissingColumn:
            if count or path.suffix.lower() != ".json":
                raise
            yield from _published_rows(path, Path(options.get("root") or nlvr2.root_of(path)))

    def _table_rows(self, path: Path, options: Mapping[str, Any]) -> _Rows:
        columns = {field.name: options.get(f"{field.name}_column", field.column) for field in self.fields}
        paths = ImagePaths(path, options.get("root"))
        for row in read_table(path, columns, (), *map(options.get, ("header", "encoding", "delimiter"))):
            raw: dict[str, Any] = {"text": str(row.cells["text"])}
            names = []
            for side in SIDES:
                cell = row.cells[side]
                name = row.place if isinstance(cell, bytes) else str(cell).strip()
                raw[side] = cell if isinstance(cell, bytes) else name and paths.find(name)
                names.append(name)
            yield row.place, shown_columns(names[0], names[1], raw["text"]), raw


def shown_columns(left: str, right: str, text: str) -> dict[str, Any]:
    """Return the columns that tell a sample from the others in the rows of `predict`."""
    return {"input": left, "right_image": right, "text": text}


def _published_rows(path: Path, root: Path) -> _Rows:
    for example in nlvr2.read_examples(path, root):
        shown = shown_columns(example.left, example.right, example.sentence) | {"identifier": example.identifier}
        raw = {"left_image": root / example.left, "right_image": root / example.right, "text": example.sentence}
        yield f"{path}, row {example.row}", shown, raw


def _paired(singles: Tensors) -> Tensors:
    """Make one sample of each two: it has both their images, and the first one's text."""
    return {name: value.unflatten(0, (-1, 2)) if name in _IMAGE_KEYS else value[::2] for name, value in singles.items()}
