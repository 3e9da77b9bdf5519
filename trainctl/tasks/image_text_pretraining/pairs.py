"""A batch of pairs, as an objective sees it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainctl.core.draws import address

_BITS = 0xFFFFFFFF


@dataclass
class PairBatch:
    inputs: dict[str, Tensor]
    """The model's arguments for the true pairs."""
    wrong_text: dict[str, Tensor]
    """`input_ids` and `attention_mask` of a text from another pair of the split."""
    has_wrong: Tensor
    """False where the split has no other text to offer."""
    seeds: Tensor

    def uniform(self, name: str, count: int) -> Tensor:
        """`count` values in [0, 1) for each sample, on the device.

        They follow from the sample's seed, `name` and the position, so no batch size, padding or rank changes them.
        """
        stream = _mix(self.seeds ^ (address(name) & _BITS))[:, None]
        bits = _mix(stream ^ _mix(torch.arange(1, count + 1, device=self.seeds.device)))
        return (bits >> 8) / 2**24


def _mix(bits: Tensor) -> Tensor:
    """A hash of 32 bits."""
    for _ in range(2):
        bits = ((bits >> 16) ^ bits) * 0x45D9F3B & _BITS
    return (bits >> 16) ^ bits
