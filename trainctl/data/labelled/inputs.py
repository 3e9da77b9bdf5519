"""What `LabelledData` needs to know about one part of its samples, such as the image or the text."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.data.labelled.samples import Samples

SKIP_ADVICE = "Fix or remove them, or set data.skip_damaged=true to leave them out."


class FieldReader:
    """Reads one field of a split's samples."""

    def __call__(self, index: int) -> Any:
        """Return the field of the sample at `index` of the split's `Samples`, ready to be collated."""
        raise NotImplementedError

    def reading_ahead(self, indices: Sequence[int], threads: int) -> AbstractContextManager[None]:
        """Return a context within which exactly these samples are read, in order, and threads may prepare them."""
        return nullcontext()


class LabelledInput:
    """One input field of a labelled data module. Only `name` and `reader` are required."""

    name: str
    """The key of this field in a sample, and its name among `Samples.fields`."""
    noun: str = "file"
    """What to call one in a message."""
    skips_damaged: bool = False
    """Whether samples that `find_damaged` lists are left out."""

    def describe(self, info: DataInfo, samples: Samples, indices: np.ndarray, resumed: DataInfo | None) -> None:
        """Add this field's preprocessing to `info`, from the training samples at `indices`."""

    def adapt(self, model: nn.Module, preprocessing: dict[str, Any], is_new: bool) -> dict[str, Any]:
        """Return the changes to `preprocessing` that the model asks for. `is_new` is false for a resumed run."""
        return {}

    def require_match(self, samples: Samples, preprocessing: dict[str, Any]) -> None:
        """Raise `InputError` if a split's samples are not what the model takes."""

    def input_shape(self, preprocessing: dict[str, Any]) -> list[int] | None:
        """Return the shape of one sample as the model gets it, if that is fixed."""
        return None

    def reader(self, samples: Samples, preprocessor: Any, augments: bool) -> FieldReader:
        """Make the reader of one split. `augments` is true only for the split that is trained on."""
        raise NotImplementedError

    def augment(self, inputs: Batch, draws: Draws) -> Batch:
        """Augment a collated training batch, on the device."""
        return inputs

    def find_damaged(self, samples: Samples, indices: np.ndarray) -> Iterator[tuple[int, str]]:
        """Read the samples at `indices`, and yield the index and a line of text for each that fails."""
        return iter(())

    def report(self, samples: Samples, indices: np.ndarray, preprocessing: dict[str, Any]) -> str | None:
        """Return a line about one split for `trainctl check`."""
        return None
