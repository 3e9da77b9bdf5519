"""From a batch as the student gets it to the same samples in the teacher's preprocessing."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from trainctl.core.batch import Batch, to_device
from trainctl.core.data import DataModule
from trainctl.core.info import DataInfo
from trainctl.core.resources import Resources
from trainctl.data.preprocessors import preprocessor_for, takes_raw_inputs
from trainctl.utils.errors import InputError

Translator = Callable[[Batch, np.ndarray], Batch]
"""Takes the student's inputs and their indices in the training split, and returns the teacher's inputs."""

_LUMA = (0.299, 0.587, 0.114)  # Pillow's weights of red, green and blue in a grey image
_MAX_CACHED_SAMPLES = 200_000


def find_translator(teacher: DataInfo, resources: Resources, device: torch.device) -> Translator:
    """Choose how the teacher gets the student's samples. Raise `InputError` if it cannot."""
    data = resources.data
    student = data.info
    kinds = (student.preprocessing.get("type"), teacher.preprocessing.get("type"))
    if kinds == ("image", "image"):
        return _Images(student, teacher, device)
    neither_says = not takes_raw_inputs(student) and not takes_raw_inputs(teacher)
    if neither_says or _settings(student) == _settings(teacher):
        return lambda inputs, indices: inputs
    if kinds[0] != kinds[1]:
        raise InputError(f"The teacher takes {_describe(teacher)}, but the student takes {_describe(student)}.")
    if data.raw_input("train", 0) is None:
        raise InputError(
            "The teacher preprocesses its inputs in another way than the student, and this kind of data cannot be "
            "converted. Give the student the teacher's keys under 'data', such as its tokenizer and its image size."
        )
    for name, algorithm in resources.algorithms.items():
        if algorithm.drops_samples:
            raise InputError(f"A teacher with a preprocessing of its own cannot follow the samples that {name} keeps.")
    return _RawInputs(data, teacher, device)


def _settings(info: DataInfo) -> dict[str, Any]:
    """Return the preprocessing, without the columns that the inputs were found in."""
    return {key: value for key, value in info.preprocessing.items() if key != "columns"}


def _describe(info: DataInfo) -> str:
    if not takes_raw_inputs(info):
        return "the tensors of a dataset that does its own preprocessing"
    return f"inputs of the kind '{info.preprocessing['type']}'"


class _Images:
    """Undoes the student's normalisation, and applies the teacher's channels, normalisation and size."""

    def __init__(self, student: DataInfo, teacher: DataInfo, device: torch.device) -> None:
        def by_channel(values: Any) -> torch.Tensor:
            return torch.tensor(values).view(-1, 1, 1).to(device)

        self._mean = by_channel(student.preprocessing["mean"])
        self._std = by_channel(student.preprocessing["std"])
        self._luma = by_channel(_LUMA)
        self._channels = teacher.preprocessing["channels"]
        self._preprocessor: Any = preprocessor_for(teacher)

    def __call__(self, inputs: torch.Tensor, indices: np.ndarray) -> torch.Tensor:
        pixels = inputs * self._std + self._mean
        if self._channels == 1 and pixels.shape[1] == 3:
            pixels = (pixels * self._luma).sum(1, keepdim=True)
        return self._preprocessor.to_model(pixels.expand(-1, self._channels, -1, -1))


class _RawInputs:
    """Encodes the samples anew, as with the teacher's tokenizer."""

    def __init__(self, data: DataModule, teacher: DataInfo, device: torch.device) -> None:
        self._data = data
        self._device = device
        self._preprocessor: Any = preprocessor_for(teacher)
        self._encoded = lru_cache(_MAX_CACHED_SAMPLES)(self._encode)

    def __call__(self, inputs: Batch, indices: np.ndarray) -> Batch:
        collated = self._preprocessor.collate([self._encoded(index) for index in indices.tolist()])
        return self._preprocessor.to_model(to_device(collated, self._device))

    def _encode(self, index: int) -> Any:
        raw: Mapping[str, Any] = self._data.raw_input("train", index) or {}
        try:
            return self._preprocessor.encode(**raw)
        except InputError as error:
            sample = self._data.describe_sample("train", index)["input"]
            raise InputError(f"The teacher cannot take the sample '{str(sample)[:80]}': {error}") from None
