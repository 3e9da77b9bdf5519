"""What a trained model takes as raw input, and how that becomes a batch."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainctl.core.info import DataInfo
from trainctl.core.task import Task
from trainctl.data.image_text.preprocessor import PairPreprocessor
from trainctl.data.io.tables import Column
from trainctl.data.preprocess import Preprocessor
from trainctl.data.text.character_corpus import encode
from trainctl.data.text.tokenizer import PairIds
from trainctl.utils.errors import InputError


class Arrays:
    """Stands in for a `Preprocessor` where the user's own dataset did the preprocessing."""

    fields: tuple[str, ...] = ("array",)

    def __init__(self, shape: list[int], dtype: str) -> None:
        self.shape, self.columns = shape, dict[str, Column]()
        if not isinstance(found := getattr(torch, dtype, None), torch.dtype):
            raise InputError(f"The checkpoint gives its inputs the unknown type '{dtype}'.")
        self.dtype = found

    def sample(self, array: Any) -> torch.Tensor:
        if isinstance(array, np.ndarray):  # a copy, since torch takes no other byte order and no read-only memory
            array = np.array(array, dtype=array.dtype.newbyteorder("="))
        try:
            tensor = torch.as_tensor(array)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"The model takes arrays of numbers, not this {type(array).__name__}.") from None
        if list(tensor.shape) != self.shape:
            raise InputError(f"The model takes samples of shape {self.shape}, not {list(tensor.shape)}.")
        return self.cast(tensor)

    def cast(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and not self.dtype.is_floating_point:
            raise InputError(f"The model takes whole numbers, but these are {tensor.dtype}.")
        if tensor.dtype is torch.uint8 and self.dtype.is_floating_point and len(self.shape) > 1:
            raise InputError("These look like raw pixels (uint8). Scale them as the training dataset did.")
        return tensor.to(self.dtype)

    def collate(self, samples: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack(list(samples))

    def finish(self, inputs: Any) -> Any:
        return inputs


class Characters(Preprocessor):
    """Prompts for a language model whose tokens are characters. The task keeps as much of one as its model takes."""

    def __init__(self, vocabulary: str) -> None:
        tokenizer = {"pad_id": 0, "vocab_size": len(vocabulary) + 1}
        super().__init__({"type": "text", "tokenizer": tokenizer, "max_length": sys.maxsize})
        self._vocabulary = vocabulary

    def tokens(self, text: str) -> list[int]:
        return encode(text, self._vocabulary).tolist()


Intake = Preprocessor | Arrays


def is_task(task: Task, *names: str) -> bool:
    """`isinstance` for `trainctl.tasks`, without importing them all: some take seconds."""
    return any(kind.__name__ in names and kind.__module__.startswith("trainctl.") for kind in type(task).__mro__)


def intake_for(info: DataInfo) -> Intake:
    kind = info.preprocessing.get("type")
    if kind == "image_text" and "missing" in info.preprocessing:
        return PairPreprocessor(info.preprocessing)
    if kind in ("image", "text", "image_text"):
        return Preprocessor(info.preprocessing)
    if kind == "characters":
        return Characters(info.preprocessing["vocabulary"])
    if kind in ("tensor", None) and info.input_shape is not None:
        return Arrays(info.input_shape, info.preprocessing.get("dtype", "float32"))
    raise InputError(
        "The run's data does not record what the model takes as input. Call the model from Python: "
        "trainctl.load(RUN).model. Its weights can be exported with --format safetensors."
    )


def made_up(intake: Intake, count: int, tokens: int = 8) -> Any:
    """A batch of random inputs, always the same. Its texts differ in length, and have at most `tokens`."""
    rng = np.random.default_rng(count)
    if isinstance(intake, Arrays):
        shape = (count, *intake.shape)
        # The range of whole numbers is not known, but every table of embeddings has these two rows.
        drawn = rng.standard_normal(shape) if intake.dtype.is_floating_point else rng.integers(2, size=shape)
        return torch.from_numpy(drawn).to(intake.dtype)
    settings, samples = intake.settings, [dict[str, Any]() for _ in range(count)]
    for place, sample in enumerate(samples):
        if "image" in intake.fields:
            size = (*settings.get("stored_size", settings["size"]), settings["channels"])
            if settings.get("keep_aspect"):
                size = (size[0] + 32 * (count - place), size[1] + 32 * (count + 1), size[2])
            sample["missing"] = place % 3  # for the preprocessors that take it
            darkest, lightest = sorted(rng.integers(256, size=2))
            sample["image"] = rng.integers(darkest, lightest + 1, size, dtype=np.uint8)
        if "text" in intake.fields:
            length = max(1, min(tokens, settings["max_length"]) - place)
            sample["text"] = PairIds(rng.integers(settings["tokenizer"]["vocab_size"], size=length).tolist())
            sample["text"].segments = [2 * position // length for position in range(length)]  # for a model of pairs
    inputs = intake.finish(intake.collate(samples))
    return {name: part.contiguous() for name, part in inputs.items()} if isinstance(inputs, dict) else inputs
