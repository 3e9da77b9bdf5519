"""The interface between a raw input, such as a file or a text, and the model."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch.utils.data import default_collate

from trainctl.core.batch import Batch
from trainctl.utils.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

Sample = Any
CUSTOM = "custom"
"""The `type` under which a checkpoint stores a user's preprocessor."""


@dataclass(frozen=True)
class CellField:
    """One cell of a row, as the page asks for it.

    Attributes:
        name: Its key in the row.
        label: What the page calls it.
        choices: The values to offer in a list, to which a visitor may add another. None asks for a text.
        example: A typical value, to show in the empty box.
    """

    name: str
    label: str
    choices: tuple[str, ...] | None = None
    example: str = ""


@dataclass(frozen=True)
class InputField:
    """One raw part of a sample. It tells `predict` what to read, and the page what to ask for.

    Attributes:
        name: The keyword by which `Preprocessor.encode` gets it.
        kind: `file` arrives as a path, and `text` as a str. `image` is a path, a file's bytes or a PIL image, and
            `array` a NumPy array. `row` is a dict of values by column, for a preprocessor that reads tables.
        suffixes: The endings of the files that hold one, such as `(".flac",)`. Folders are searched for these.
        column: Its column in a table, if that is not `name`. A pair of texts has two.
        optional: Whether a sample may lack it.
        pair: Whether the text is two texts with a tab between them.
        shape: Of one array. A file with one more dimension is a stack of samples.
        cells: Those of a row.
    """

    name: str
    kind: Literal["file", "image", "text", "array", "row"] = "file"
    suffixes: tuple[str, ...] = ()
    column: Any = None
    optional: bool = False
    pair: bool = False
    shape: list[int] | None = None
    cells: tuple[CellField, ...] = ()


class Preprocessor:
    """Turns raw inputs into a model's input: `to_model(collate([encode(...), ...]))`.

    Training, `predict` and `serve` all go through the same three methods. A checkpoint stores the class's name and its
    constructor's arguments, so those must be numbers, texts, booleans, or lists and dicts of them.
    """

    fields: tuple[InputField, ...] = ()
    """What `encode` takes: one field, or a file and a text."""
    input_name: str = "input"
    """The name of the model's input in an exported file, if it is a single tensor."""
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        preprocessor = super().__new__(cls)
        preprocessor._arguments = (arguments, named)
        return preprocessor

    def encode(self, *values: Any, **raw: Any) -> Sample:
        """Read one raw input. It must draw no random numbers: augmentation belongs in an algorithm.

        Args:
            **raw: A value for each of `fields`, by its name.

        Returns:
            Anything that `collate` takes, such as a tensor.

        Raises:
            InputError: If the input cannot be used. `predict` and the page show the message.
        """
        raise NotImplementedError

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Join samples on the CPU. The default stacks tensors, so override it to pad samples of uneven length.

        Args:
            samples: Results of `encode`.

        Returns:
            A tensor of shape (batch, ...), or a dict of them, which the model gets as keyword arguments.
        """
        return default_collate(list(samples))

    def to_model(self, inputs: Batch) -> Batch:
        """Finish a collated batch on the model's device, as by normalising it. The default changes nothing."""
        return inputs

    def page_fields(self) -> tuple[InputField, ...]:
        """Return the inputs that the page of `trainctl serve` shows. The default is `fields`."""
        return tuple(self.fields)

    def accept(self, batch: torch.Tensor) -> torch.Tensor:
        """Check a tensor that a caller in Python has preprocessed, and return it as the model takes it."""
        return batch

    def example(self, count: int, length: int = 8) -> Batch | None:
        """Make the model's input for `count` random samples, always the same, to trace and check an export with.

        Args:
            count: The batch size.
            length: How long the longest sample is to be, where lengths vary.

        Returns:
            None, by default. The shapes and types that were noted in training are then used.
        """
        return None

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        """Name the axes of `example`'s tensors that may have any size, by input and axis. The batch axis is implied."""
        return {}

    def decode(self, inputs: Batch) -> dict[str, Any]:
        """Turn the model's input for one sample back into what a person can look at.

        Args:
            inputs: A batch of one, as `to_model` gives it.

        Returns:
            A PIL image under `image` and a str under `text`, as far as the sample has them. If the image is a scaled
            copy of a photo that predictions refer to, `size` is the photo's width and height.
        """
        return {}

    def draw_target(self, inputs: Batch, targets: Any, classes: Sequence[str]) -> "Image | None":
        """Draw one sample's target on its image, where that is the way to show it, as for a mask.

        Args:
            inputs: A batch of one, as `to_model` gives it.
            targets: The second part of that batch.
            classes: The data's class names.
        """
        return None

    def file_candidates(self, cell: str, table: Path) -> list[str]:
        """List other paths, relative to `table`, at which the file that one of its cells names may be."""
        return []

    def column_keys(self) -> list[str]:
        """List the keys under `data` with which `predict` is told a table's columns."""
        return [f"{field.name}_column" for field in self.fields]

    def read_table(self, path: Path, options: Mapping[str, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]] | None:
        """Read a table whose rows are more than a cell for each field, for `predict`.

        Args:
            path: The table.
            options: Those of `column_keys`, `encoding` and `delimiter`, as far as the user gave them.

        Returns:
            For each row its location, what to show as its `input` or a dict of columns that starts with that one,
            and the arguments of `encode`. None, the default, leaves the table to trainctl.
        """
        return None

    def describe(self) -> dict[str, Any]:
        """Return what a checkpoint needs to rebuild this preprocessor, for `DataInfo.preprocessing`."""
        kind = type(self)
        arguments, named = self._arguments
        bound = inspect.signature(kind.__init__).bind(self, *arguments, **named)
        bound.apply_defaults()  # so that a later change of a default does not reach a trained model
        stored: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            variadic = bound.signature.parameters[name].kind
            if variadic is inspect.Parameter.VAR_KEYWORD:
                stored |= value
            elif variadic is not inspect.Parameter.VAR_POSITIONAL:
                stored[name] = value
        try:
            stored = json.loads(json.dumps(stored))
        except TypeError as error:
            raise InputError(f"A checkpoint cannot store the arguments of {kind.__name__}: {error}.") from None
        return {"type": CUSTOM, "_target_": f"{kind.__module__}.{kind.__qualname__}", "arguments": stored}
