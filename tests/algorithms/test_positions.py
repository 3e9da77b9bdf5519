"""An algorithm that moves pixels refuses a batch in which something would be left behind."""

import pytest
import torch
from torch import nn

import trainctl
from tests.algorithms.harness import started
from trainctl.algorithms import ColOut, ProgressiveResizing, RandAugment

IMAGES = torch.rand(2, 3, 16, 16)
MOVING = [ProgressiveResizing, ColOut, RandAugment]


class Anything(trainctl.Task):
    def forward(self, batch):
        return torch.zeros(2)

    def loss(self, outputs, batch):
        return trainctl.Loss(outputs.sum(), 2)


@pytest.mark.parametrize("kind", MOVING)
@pytest.mark.parametrize(
    ("targets", "place"),
    [
        ([{"boxes": torch.ones(3, 4)}, {"boxes": torch.ones(1, 4)}], r"batch\[1\]\[0\]\['boxes'\]"),
        (torch.ones(5, 5), r"batch\[1\], of shape \[5, 5\]"),
        (torch.ones(2, 2), r"batch\[1\], of shape \[2, 2\]"),
        ({"mask": torch.ones(2, 4, 4, dtype=torch.int64)}, r"batch\[1\]\['mask'\]"),
    ],
    ids=["boxes by image", "a flat table", "a point", "a coarser mask"],
)
def test_what_may_be_a_position_is_refused_unless_it_is_said_to_be_none(kind, targets, place):
    with pytest.raises(trainctl.InputError, match=f"cannot move {place}.*fixed_targets=true"):
        started(kind(), (IMAGES, targets), task=Anything(nn.Identity()))
    assert started(kind(fixed_targets=True), (IMAGES, targets), task=Anything(nn.Identity())).example[1] is targets


@pytest.mark.parametrize("kind", MOVING)
def test_a_number_for_each_sample_and_a_text_are_no_positions(kind):
    inputs = {"pixel_values": IMAGES, "input_ids": torch.ones(2, 4, dtype=torch.int64)}
    assert started(kind(), (inputs, torch.ones(2, 1)), task=Anything(nn.Identity())).example[0] is inputs
