"""The preprocessor of a run whose own dataset did the preprocessing."""

from typing import Any

import numpy as np
import torch

from trainctl.core.batch_spec import dtype_named, random_tensor
from trainctl.core.preprocessor import InputField, Preprocessor
from trainctl.utils.errors import InputError


class TensorPreprocessor(Preprocessor):
    """Takes ready arrays, and checks their shape and type.

    Args:
        shape: Of one sample.
        dtype: The name of the type that the model takes, such as `float32`.
    """

    def __init__(self, shape: list[int], dtype: str) -> None:
        self.fields = (InputField("array", "array", (".npy",), shape=shape),)
        self.shape = shape
        self.dtype = dtype_named(dtype)

    def encode(self, array: Any) -> torch.Tensor:
        if isinstance(array, np.ndarray):  # a copy, since torch takes no other byte order and no read-only memory
            array = np.array(array, dtype=array.dtype.newbyteorder("="))
        try:
            tensor = torch.as_tensor(array)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"The model takes arrays of numbers, not this {type(array).__name__}.") from None
        if list(tensor.shape) != self.shape:
            raise InputError(f"The model takes samples of shape {self.shape}, not {list(tensor.shape)}.")
        return self.accept(tensor)

    def accept(self, batch: torch.Tensor) -> torch.Tensor:
        if batch.is_floating_point() and not self.dtype.is_floating_point:
            raise InputError(f"The model takes whole numbers, but these are {batch.dtype}.")
        if batch.dtype is torch.uint8 and self.dtype.is_floating_point and len(self.shape) > 1:
            raise InputError("These look like raw pixels (uint8). Scale them as the training dataset did.")
        return batch.to(self.dtype)

    def example(self, count: int, length: int = 8) -> torch.Tensor:
        return random_tensor((count, *self.shape), self.dtype, np.random.default_rng(count))
