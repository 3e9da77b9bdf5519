"""The batch that an objective is given."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainctl.core.draws import address

_BITS = 0xFFFFFFFF


@dataclass
class PairBatch:
    """A batch of image-text pairs.

    Attributes:
        inputs: The model's keyword arguments for the true pairs.
        wrong_text: `input_ids` and `attention_mask` of a text from another pair of the split, each (batch, length).
        has_wrong: False where the split has no other text, of shape (batch,).
        seeds: Each sample's seed, of shape (batch,).
        normalization: The mean and the standard deviation that the images were normalised by, of shape
            (batch, 2, channels).
    """

    inputs: dict[str, Tensor]
    wrong_text: dict[str, Tensor]
    has_wrong: Tensor
    seeds: Tensor
    normalization: Tensor | None = None

    def levels(self) -> Tensor:
        """Return the images before they were normalised: whole numbers from 0 to 255, as floats."""
        assert self.normalization is not None
        mean, std = self.normalization[..., None, None].unbind(1)
        return ((self.inputs["pixel_values"].float() * std + mean) * 255).round().clamp(0, 255)

    def uniform(self, name: str, count: int) -> Tensor:
        """Return random values that no batch size, padding or rank changes.

        They depend only on the sample's seed, `name` and their position.

        Args:
            name: The name of the random stream. Different names give independent values.
            count: The number of values for each sample.

        Returns:
            Values in [0, 1) of shape (batch, count), on the batch's device.
        """
        return self.uniform_at(name, torch.arange(count, device=self.seeds.device))

    def uniform_at(self, name: str, positions: Tensor) -> Tensor:
        """Return the values of `uniform` at these positions, of shape (batch, positions)."""
        stream = _mix(self.seeds ^ (address(name) & _BITS))[:, None]
        bits = _mix(stream ^ _mix(positions + 1))
        return (bits >> 8) / 2**24


def _mix(bits: Tensor) -> Tensor:
    """Hash 32-bit values, which are held in an int64 tensor."""
    for _ in range(2):
        bits = ((bits >> 16) ^ bits) * 0x45D9F3B & _BITS
    return (bits >> 16) ^ bits
