"""Progressive resizing, ColOut, CutOut and RandAugment against Composer's values, their definitions and Pillow."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import nn

from tests.algorithms.harness import draws, started, transformed
from tests.support import runs
from trainctl import InputError
from trainctl.algorithms import ColOut, CutOut, ProgressiveResizing, RandAugment
from trainctl.algorithms.augmentation.randaugment import ENHANCEMENTS, SAFE
from trainctl.core.draws import Draws


def coordinates(count=2, height=32, width=32):
    """Each pixel holds its own row and column."""
    grid = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")).float()
    return grid.expand(count, -1, -1, -1).clone(), torch.zeros(count, dtype=torch.long)


@pytest.mark.parametrize(
    ("settings", "side", "composers"),
    [
        ({}, 32, [16] * 11 + [20, 20, 24, 28, 28, 32, 32, 32, 32]),
        ({}, 224, [112] * 11 + [132, 148, 168, 188, 204, 224, 224, 224, 224]),
        (
            {"initial_scale": 0.4, "delay_fraction": 0.0, "size_increment": 8},
            64,
            [24, 32, 32, 32, 32, 40, 40, 40, 48, 48, 48, 48, 56, 56, 56, 64, 64, 64, 64, 64],
        ),
    ],
)
def test_resized_sides_equal_composers(settings, side, composers):
    batch, resizing = coordinates(1, side, side), ProgressiveResizing(**settings)
    state, shapes = started(resizing, batch), []
    for state.clock.step in range(0, 100, 5):
        shapes.append(tuple(resizing.transform_batch(state, batch, draws(1))[0].shape[2:]))
    assert shapes == [(each, each) for each in composers]


def test_resizing_takes_the_nearest_pixel_and_cropping_one_window():
    batch = coordinates(2, 20, 32)
    runs.assert_close(transformed(ProgressiveResizing(), batch)[0], batch[0][..., ::2, ::2])
    window = transformed(ProgressiveResizing(mode="crop"), batch)[0]
    top, left = window[0, :, 0, 0].int()
    runs.assert_close(window, batch[0][..., top : top + 10, left : left + 16])


def test_resizing_with_no_time_to_grow_jumps():
    resizing = ProgressiveResizing(delay_fraction=0.7, finetune_fraction=0.3)
    assert [resizing.scale(progress) for progress in (0.69, 0.7)] == [0.5, 1.0]


@pytest.mark.parametrize(
    "algorithm", [ProgressiveResizing(), ProgressiveResizing(mode="crop"), ColOut(), ColOut(batch=False)]
)
def test_a_segmentation_mask_stays_aligned(algorithm):
    images = torch.rand(3, 4, 16, 20)
    smaller, masks = transformed(algorithm, (images, images.argmax(1)), model=nn.Identity())
    assert smaller.shape != images.shape
    runs.assert_close(masks, smaller.argmax(1))


def test_the_images_of_a_dict_are_found():
    images, labels = coordinates()
    ids = torch.ones(2, 32, dtype=torch.long)
    inputs, _ = transformed(ColOut(), ({"input_ids": ids, "pixel_values": images}, labels))
    assert inputs["input_ids"] is ids
    assert inputs["pixel_values"].shape == (2, 2, 27, 27)


@pytest.mark.parametrize("batch", [True, False])
def test_colout_keeps_whole_rows_and_columns_in_their_order(batch):
    images, _ = transformed(ColOut(p_col=0.5, batch=batch), coordinates())
    assert images.shape == (2, 2, 27, 16)
    rows, columns = images[:, 0], images[:, 1]
    assert (rows.diff(dim=1) > 0).all() and (rows.diff(dim=2) == 0).all()
    assert (columns.diff(dim=2) > 0).all() and (columns.diff(dim=1) == 0).all()
    assert torch.equal(images[0], images[1]) == batch


def test_cutout_zeroes_one_clipped_square_in_all_images():
    batch, cutout = (torch.ones(2, 3, 16, 24), torch.tensor([1, 2])), CutOut()
    state, sides = started(cutout, batch), set()
    for seed in range(100):
        images, labels = cutout.transform_batch(state, batch, draws(2, seed))
        hole = images[0, 0] == 0
        assert torch.equal(images, (~hole.any(1).outer(hole.any(0))).float().expand_as(images))
        assert labels is batch[1]
        sides |= {int(hole.any(0).sum()), int(hole.any(1).sum())}
    assert sides == {4, 5, 6, 7, 8}
    assert batch[0].all()
    assert (transformed(CutOut(num_holes=9), batch)[0][0, 0] == 0).sum() > 64


def photo(channels=3, seed=0):
    """Smooth, of low contrast and not square."""
    coarse = np.random.default_rng(seed).integers(40, 200, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((40, 30), Image.BICUBIC).convert("RGB" if channels == 3 else "L")


def pixels(image):
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).float()


def with_pillow(image, name, amount, down, kind, severity=9):
    level, sign = (0.1 + amount * (severity - 0.1)) / 10, -1 if down else 1

    def affine(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, Image.BILINEAR)

    if name in ENHANCEMENTS:
        up = (1 + amount * (severity - 1)) * (0.75 if name == "brightness" else 1)
        factor = 0.1 + 1.8 * level if kind == "original" else 1 - amount * 0.09 * severity if down else up
        return getattr(ImageEnhance, name.title())(image).enhance(factor)
    return {
        "autocontrast": lambda: ImageOps.autocontrast(image),
        "equalize": lambda: ImageOps.equalize(image),
        "posterize": lambda: ImageOps.posterize(image, 4 - int(4 * level)),
        "solarize": lambda: ImageOps.solarize(image, 256 - int(256 * level)),
        "rotate": lambda: image.rotate(sign * int(30 * level), Image.BILINEAR),
        "shear_x": lambda: affine(1, sign * 0.3 * level, 0, 0, 1, 0),
        "shear_y": lambda: affine(1, 0, 0, sign * 0.3 * level, 1, 0),
        "translate_x": lambda: affine(1, 0, sign * int(level * image.width / 3), 0, 1, 0),
        "translate_y": lambda: affine(1, 0, 0, 0, 1, sign * int(level * image.height / 3)),
    }[name]()


@pytest.mark.parametrize(("kind", "channels"), [("all", 3), ("original", 3), ("safe", 3), ("all", 1)])
def test_each_image_of_a_batch_gets_what_pillow_would_make_of_it(kind, channels):
    names = SAFE if kind == "safe" else SAFE + ENHANCEMENTS
    plans = [(name, amount, down) for amount in (0.31, 0.87) for down in (True, False) for name in names]
    images = [photo(channels, seed) for seed in range(len(plans))]
    drawn = [[(names.index(name) + 0.5) / len(names), amount, 0.1 if down else 0.9] for name, amount, down in plans]
    ours = RandAugment(augmentation_set=kind).augment(torch.stack([*map(pixels, images)]), torch.tensor(drawn))
    for result, image, plan in zip(ours, images, plans, strict=True):
        expected = pixels(with_pillow(image, *plan, kind))
        wrong = (result - expected).abs() > 1
        # Where a slanted edge meets the black, Pillow cuts hard and we blend. Elsewhere a tie may round apart.
        assert wrong.float().mean() <= (0.1 if plan[0].startswith(("rotate", "shear")) else 0.002), plan


def test_randaugment_undoes_and_redoes_the_normalisation():
    plain = torch.stack([pixels(photo(seed=seed)) for seed in range(20)]) / 255
    mean, std, labels = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.1]), torch.zeros(20, dtype=torch.long)

    def normalise(images):
        return (images - mean.view(3, 1, 1)) / std.view(3, 1, 1)

    expected, _ = transformed(RandAugment(), (plain, labels))
    known = {"mean": mean.tolist(), "std": std.tolist()}
    for got, _ in (
        transformed(RandAugment(), (normalise(plain), labels), preprocessing=known),
        transformed(RandAugment(**known), (normalise(plain), labels)),
    ):
        runs.assert_close(got, normalise(expected), 1e-5)
    assert (expected - plain).abs().mean() > 0.05


@pytest.mark.parametrize("algorithm", [RandAugment(), ColOut(batch=False), CutOut()])
def test_a_ranks_share_is_augmented_as_in_the_whole_batch(algorithm):
    images, labels = torch.stack([pixels(photo(seed=seed)) for seed in range(12)]) / 255, torch.zeros(12).long()
    state = started(algorithm, (images, labels))
    whole, _ = algorithm.transform_batch(state, (images, labels), Draws(("step",), 0, 12, 12))
    share, _ = algorithm.transform_batch(state, (images[5:], labels[5:]), Draws(("step",), 5, 12, 12))
    runs.assert_close(share, whole[5:])


def test_randaugment_refuses_masks_and_other_channel_counts():
    images = torch.rand(2, 3, 8, 8)
    with pytest.raises(InputError, match="a label for each pixel"):
        started(RandAugment(), (images, images.argmax(1)))
    with pytest.raises(InputError, match="have 2 channels"):
        started(RandAugment(), coordinates())
