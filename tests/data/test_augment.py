import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.commands import cli
from trainctl.core.draws import Draws
from trainctl.data.image.batch_transforms import Augment, Normalize, crop_and_flip, gather_crops
from trainctl.utils.errors import InputError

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
    normalise, floats = Normalize([0.5] * 3, [0.25] * 3), IMAGES / 255
    torch.testing.assert_close(normalise(IMAGES), (floats - 0.5) / 0.25)
    torch.testing.assert_close(normalise(floats), normalise(IMAGES))
    assert torch.equal(floats, IMAGES / 255)


def test_reflected_shifts_are_numpys():
    padded, expected = np.pad(IMAGES.numpy(), [(0, 0), (0, 0), (3, 3), (3, 3)], "reflect"), []
    for image, (down, across, _) in zip(padded, Draws((0,), 0, 40, 40).uniform(3), strict=True):
        expected.append(image[:, int(down * 7) :, int(across * 7) :][:, :8, :10])
    got = crop_and_flip(IMAGES, Augment(True, False, 3, "reflect"), Draws((0,), 0, 40, 40))
    np.testing.assert_array_equal(got, expected)
    with pytest.raises(InputError, match="too much to reflect"):
        crop_and_flip(IMAGES, Augment(True, False, 8, "reflect"), Draws((0,), 0, 40, 40))


def test_a_samples_own_value_is_even_and_follows_only_the_seed_and_its_index():
    def values(seed, step, indices):
        return Draws((seed, "batch", step), 0, len(indices), len(indices), step, indices).per_sample("flip")

    first = values(0, 0, np.arange(20_000))
    assert np.histogram(first, 10, (0, 1))[0].min() > 1850
    assert (
        max(abs(np.corrcoef(first[1:], other)[0, 1]) for other in (first[:-1], values(1, 0, np.arange(1, 20_000))))
        < 0.03
    )
    assert values(0, 7, np.array([900, 3])).tolist() == first[[900, 3]].tolist()


NUMBERED = """
import numpy as np, trainctl
from trainctl.data.datasets.small_images import SmallImages
seen = []
class Data(SmallImages):
    mean, std = (0, 0, 0), (1 / 255,) * 3
    def read(self):
        images = np.zeros((40, 4, 4, 3), np.uint8)
        images[:, :, 0] = np.arange(1, 41)[:, None, None]
        return (images, np.arange(40) % 2), (images, np.arange(40) % 2), ["a", "b"]
class Watch(trainctl.Algorithm):
    def transform_batch(self, state, batch, draws):
        seen.extend((state.clock.epoch, round(row.max().item()), bool(row[-1])) for row in batch[0][:, 0, 0])
        return batch
"""


def test_alternating_flip_turns_every_image_over_in_each_epoch_of_a_shuffled_run(project):
    (project / "numbered.py").write_text(NUMBERED)
    data = ["data._target_=numbered.Data", "data.augment={crop:false,flip:alternate}", "model._target_=toys.convnet"]
    cli(
        "fit", *data, "+algorithm.watch._target_=numbered.Watch", "batch_size=16", "max_duration=3ep", "accelerator=cpu"
    )
    mirrored = np.array([flipped for _, _, flipped in sorted(sys.modules["numbered"].seen)]).reshape(3, 40)
    assert 10 < mirrored[0].sum() < 30
    assert (mirrored[1] != mirrored[0]).all() and (mirrored[2] == mirrored[0]).all()


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("pad", [0, 1, 7])
def test_the_way_of_a_gpu_equals_a_loop_over_the_samples(mode, pad):
    torch.manual_seed(0)
    shifts, mirrored = torch.randint(2 * pad + 1, (40, 2)), torch.rand(40) < 0.5
    padded = F.pad(IMAGES, [pad] * 4, "constant" if mode == "zeros" else mode)
    cuts = [image[:, top : top + 8, left : left + 10] for image, (top, left) in zip(padded, shifts, strict=True)]
    expected = [cut.flip(2) if flip else cut for cut, flip in zip(cuts, mirrored, strict=True)]
    assert torch.equal(gather_crops(IMAGES, pad, mode, shifts, mirrored), torch.stack(expected))
