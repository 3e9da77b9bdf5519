import pytest
import torch
import torch.nn.functional as F

from trainctl.core.draws import Draws
from trainctl.data.augment import Augment, Normalise, crop_and_flip

IMAGES = torch.randint(1, 256, (40, 3, 8, 10), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("crop", "flip"), [(True, True), (True, False), (False, True), (False, False)])
def test_a_batch_equals_a_loop_over_its_samples(crop, flip):
    pad, expected = 2 * crop, []
    for image, (down, across, coin) in zip(IMAGES, Draws((0,), 0, 40, 40).uniform(3), strict=True):
        top, left = int(down * (2 * pad + 1)), int(across * (2 * pad + 1))
        cut = F.pad(image, [pad] * 4)[:, top : top + 8, left : left + 10]
        expected.append(cut.flip(2) if flip and coin < 0.5 else cut)
    assert torch.equal(crop_and_flip(IMAGES, Augment(crop, flip, 2), Draws((0,), 0, 40, 40)), torch.stack(expected))


def test_a_ranks_share_is_augmented_as_in_the_whole_batch():
    whole = crop_and_flip(IMAGES, Augment(True, True), Draws((0,), 0, 40, 40))
    assert torch.equal(crop_and_flip(IMAGES[15:], Augment(True, True), Draws((0,), 15, 40, 40)), whole[15:])


def test_bytes_and_floats_are_normalised_alike():
    normalise, floats = Normalise([0.5] * 3, [0.25] * 3), IMAGES / 255
    torch.testing.assert_close(normalise(IMAGES), (floats - 0.5) / 0.25)
    torch.testing.assert_close(normalise(floats), normalise(IMAGES))
    assert torch.equal(floats, IMAGES / 255)
