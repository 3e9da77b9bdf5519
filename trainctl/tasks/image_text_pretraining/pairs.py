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
    """

    inputs: dict[str, Tensor]
    wrong_text: dict[str, Tensor]
    has_wrong: Tensor
    seeds: Tensor

    def uniform(self, name: str, count: int) -> Tensor:
        """Return random values that no batch size, padding or rank changes.

        They depend only on the sample's seed, `name` and their position.

        Args:
            name: The name of the random stream. Different names give independent values.
            count: The number of values for each sample.

        Returns:
            Values in [0, 1) of shape (batch, count), on the batch's device.
        """
        stream = _mix(self.seeds ^ (address(name) & _BITS))[:, None]
        bits = _mix(stream ^ _mix(torch.arange(1, count + 1, device=self.seeds.device)))
        return (bits >> 8) / 2**24


def _mix(bits: Tensor) -> Tensor:
    """Hash 32-bit values, which are held in an int64 tensor."""
    for _ in range(2):
        bits = ((bits >> 16) ^ bits) * 0x45D9F3B & _BITS
    return (bits >> 16) ^ bits
