"""Layouts and kinds of masks all give the same targets, and what cannot be read is named."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import cli, refused
from tests.vision import making
from tests.vision.making import COLOURS, SPLITS, mask_of, paired, save, scene
from trainctl.data import MaskFolder
from trainctl.data.framed.augment import JointAugment
from trainctl.utils.errors import InputError

CLASSES = ["ground", "blue", "red"]
TINTS = np.zeros((256, 3), np.uint8)
TINTS[[0, 1, 2, 255]] = [(0, 0, 0), (0, 0, 200), (200, 10, 0), (224, 224, 192)]


def opened(root, **options):
    data = MaskFolder(root=root, **options)
    data.setup(0)
    return data


def val_masks(data):
    return [target["full_mask"] for _, target in (data.datasets["val"][i] for i in range(len(data.datasets["val"])))]


def assert_true_masks(data, change=lambda mask: mask):
    for found, number in zip(val_masks(data), SPLITS["val"], strict=True):
        np.testing.assert_array_equal(found, change(mask_of(number)))


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(TINTS.tobytes())
    return image


def optimised(mask):
    """As a PNG optimiser leaves it: only the colours in use, so an index differs from file to file."""
    values, indices = np.unique(mask, return_inverse=True)
    image = Image.fromarray(indices.reshape(mask.shape).astype(np.uint8))
    image.putpalette(TINTS[values].tobytes())
    return image


def check(root, *overrides):
    return ["check", "+recipe=segmentation", f"data.root={root}", *overrides]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{n}.png", "masks/{split}/{n}.png"),
        ("{split}/Images/{n}.PNG", "{split}/Labels/{n}_mask.png"),
        ("images/{split}/city/{n}.png", "annotations/{split}/city/{n}.tif"),
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png"),
        ("{split}_images/{n}.png", "{split}_masks/{n}.png"),
        ("{split}/{n}.png", "{split}/{n}_mask.png"),
    ],
)
def test_layouts_with_split_folders(image, mask):
    data = opened(paired(image=image, mask=mask))
    assert (data.info.classes, data.info.sizes) == (CLASSES, {"train": 12, "val": 5, "test": 3})
    assert_true_masks(data)


def test_voc_takes_only_the_listed_images_and_trainval_loses_val():
    root = paired(image="JPEGImages/{n}.png", mask="SegmentationClass/{n}.png", encode=with_palette)
    save(scene(7)[0], root / "JPEGImages/unlisted.png")
    lists = {"val": SPLITS["val"], "trainval": [*SPLITS["train"], *SPLITS["val"]]}
    for name, numbers in lists.items():
        text = "\ufeff" + "".join(f"{number:03}\r\n\r\n" for number in numbers)
        save(text, root / f"ImageSets/Segmentation/{name}.txt")
    data = opened(root)
    assert (data.info.classes, data.info.sizes) == (["0", "1", "2"], {"train": 12, "val": 5})
    assert data.info.preprocessing["colours"] == TINTS[:3].tolist()
    assert_true_masks(data)


def test_without_splits_some_are_held_out_by_groups_and_folds_cover_all():
    root = paired(image="images/{n}.png", mask="masks/{n}.png")
    assert sum(opened(root).info.sizes.values()) == 20
    folds = [opened(root, fold=fold, folds="groups", group_pattern=r"(\d)\d\d") for fold in range(3)]
    held = [[int(Path(row["input"]).stem) for row in data.holdout_rows()] for data in folds]
    assert held == [list(numbers) for numbers in SPLITS.values()]


@pytest.mark.parametrize(
    ("encode", "name", "table"),
    [
        (lambda mask: mask.astype(np.uint16), "classes.txt", "\ufeffground\r\nblue \r\n\r\nred\r\n"),
        (lambda mask: np.dstack([mask] * 3), "_classes.csv", "Pixel Value, Class\n0, ground\n1, blue\n2, red\n"),
        (with_palette, "class_names.txt", "ground\nblue\nred"),
        (
            with_palette,
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nground:0,0,0::\nblue:0,0,200::\nred:200,10,0::",
        ),
        (
            TINTS.__getitem__,
            "class_dict.csv",
            "name;r;g;b\nground;0;0;0\nblue;0;0;200\nred;200;10;0\nVoid;224;224;192\n",
        ),
        (TINTS.__getitem__, "label_colors.txt", "0 0 0\tground\n0 0 200\tblue\n200 10 0 red\n224 224 192\t\tvoid\n"),
        (TINTS.__getitem__, "classes.csv", "B,G,R,Name\n0,0,0,ground\n200.0,0,0,blue\n0,10,200,red\n192,224,224,void"),
        (optimised, "classes.csv", 'ground,#000000\nblue,#0000C8\n"red","(200, 10, 0)"\nignore,#e0e0c0\n'),
    ],
)
def test_kinds_of_masks_and_tables(encode, name, table):
    root = paired(encode=encode)
    save(table, root / name)
    data = opened(root)
    assert data.info.classes == CLASSES
    assert_true_masks(data)


@pytest.mark.parametrize("encode", [lambda on: on.astype(np.uint8) * 255, Image.fromarray])
def test_in_a_binary_mask_255_is_the_foreground(encode):
    data = opened(paired(encode=lambda mask: encode(mask > 0)))
    assert data.info.classes == ["background", "foreground"]
    assert_true_masks(data, lambda mask: mask > 0)


def test_grey_levels_that_are_spread_out_are_numbered_and_none_is_void():
    data = opened(paired(encode=lambda mask: np.array([0, 127, 255], np.uint8)[mask % 255]))
    assert data.info.classes == ["0", "127", "255"]
    assert_true_masks(data, lambda mask: mask % 255)


def test_void_and_classes_can_be_set():
    root = paired()
    data = opened(root, void=["Ground", 255])
    assert data.info.classes == ["blue", "red"]
    assert_true_masks(data, lambda mask: np.where(mask % 255, mask - 1, 255))
    data = opened(root, classes={0: "ground", "1": "thing", 2: "thing", 255: "edge"}, void=None)
    assert data.info.classes == ["ground", "thing", "edge"]
    assert_true_masks(data, lambda mask: np.where(mask == 255, 2, mask > 0))
    with pytest.raises(InputError, match=r"no class 'gruond'. Did you mean 'ground'"):
        opened(root, void="gruond")


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (TINTS.__getitem__, "in colour .* need a colour table"),
        (optimised, "give one index different colours"),
        (lambda mask: (mask % 255 > 0).astype(np.uint8) * np.uint8(255 if 2 in mask else 1), "1 where others have 255"),
        (np.zeros_like, "need two classes"),
    ],
)
def test_masks_that_could_mean_several_things_are_refused(encode, message):
    with pytest.raises(InputError, match=message):
        opened(paired(encode=encode))


@pytest.mark.parametrize(
    ("table", "message"), [("name,r,g,b\nsky,n/a,0,0\nroad,1,1,1", "line 2: a class needs"), ("\n", "names no class")]
)
def test_a_bad_table_is_named(table, message):
    with pytest.raises(InputError, match=f"table.csv,? {message}"):
        opened(paired(), classes=save(table, "table.csv"))


def test_jpeg_masks_are_refused_until_a_threshold_is_set():
    root = paired(mask="masks/{split}/{n}.jpg", encode=lambda mask: (mask % 255 > 0).astype(np.uint8) * 255)
    with pytest.raises(InputError, match=r"\.jpg has stray values, which are no class: \d+, .*data.threshold=128"):
        opened(root)
    assert_true_masks(opened(root, threshold=128), lambda mask: mask % 255 > 0)


def test_exif_turns_the_photo_and_not_its_mask():
    root = paired()
    exif = Image.Exif()
    exif[0x0112] = 6
    save(scene(100)[0].transpose(Image.Transpose.ROTATE_90), root / "images/val/100.png", exif=exif)
    turned = opened(root).datasets["val"][0][0]
    upright = opened(paired("plain")).datasets["val"][0][0]
    assert turned["size"] == upright["size"] == (96, 72)
    np.testing.assert_array_equal(turned["image"], upright["image"])


def test_a_mask_follows_its_image_and_padding_is_void():
    train = opened(paired(), augment=JointAugment(True, True, (0.5, 2.0))).datasets["train"]
    np.random.seed(0)
    samples = [train[index % 12] for index in range(48)]
    pixels = np.stack([inputs["image"] for inputs, _ in samples]).astype(int)
    masks = np.stack([target["mask"] for _, target in samples])
    assert set(np.unique(masks)) == {0, 1, 2, 255}
    assert len({mask.tobytes() for mask in masks}) > 40
    for index, colour in enumerate(COLOURS.values(), start=1):
        distance = np.abs(pixels - colour).sum(3)
        assert (masks[distance < 10] == index).all()
        assert (distance[masks == index] < 130).mean() > 0.98  # an edge is blended with the ground
    assert (pixels[masks == 255] == 114).all(1).mean() > 0.9  # the rest is each mask's last row


def test_check_names_every_fault_and_fit_refuses_them():
    root = paired()
    (root / "masks/train/000.png").unlink()
    save(mask_of(1)[:-2], root / "masks/train/001.png")
    save(np.where(mask_of(101) == 0, 7, mask_of(101)).astype(np.uint8), root / "masks/val/101.png")
    save("no image", root / "masks/test/200.png")
    cut = root / "images/train/003.png"
    cut.write_bytes(cut.read_bytes()[:900])
    result = cli(*check(root), status=2)
    assert "train/000.png has no annotation" in result.out
    for fault in ("001.png is 96x70, but its image is 96x72", "101.png has stray values, which are no class: 7"):
        assert fault in result.err
    assert "test/200.png" in result.err
    assert "train/003.png" in result.err
    assert "cannot be used" in refused("fit", *check(root, *making.TINY_MODEL)[1:])
    assert opened(root, skip_damaged=True).info.sizes == {"train": 9, "val": 4, "test": 2}


def test_check_counts_pixels_and_draws_the_masks():
    out = cli(*check(paired())).out
    counts = [sum(int((mask_of(number) == 2).sum()) for number in numbers) for numbers in SPLITS.values()]
    (row,) = [line.split() for line in out.splitlines() if line.startswith("red")]
    assert row[2::2] == [f"{count:,}" for count in counts]
    picture = np.asarray(Image.open("trainctl-check.png")).astype(int)
    assert (picture[..., 1] - picture[..., 2] > 50).mean() > 0.01  # red is tinted green, which no photo has


def test_a_changed_mask_changes_the_fingerprint_and_a_move_does_not():
    root = paired()
    before = opened(root).info.fingerprints
    moved = Path(shutil.move(root, "moved"))
    assert opened(moved).info.fingerprints == before
    save(mask_of(0)[::-1], moved / "masks/train/000.png")
    assert [split for split, digest in opened(moved).info.fingerprints.items() if digest != before[split]] == ["train"]


def test_a_folder_without_a_layout_says_what_it_needs():
    paired("outer/inner")
    Path("empty").mkdir()
    assert "Did you mean" in refused(*check("outer"))
    assert "images/ with masks/" in refused(*check("empty"))
    assert "No mask in" in refused(*check(paired("odd", mask="masks/{split}/m{n}.png")))


@pytest.mark.slow
def test_camvid_in_both_layouts(shared):
    with tarfile.open(shared / "data/camvid.tar.xz") as archive:
        archive.extractall(filter="data")
    segnet = opened("camvid")
    voc = opened("camvid-voc")
    assert segnet.info.sizes == {"train": 367, "val": 101, "test": 233}
    assert segnet.info.classes == voc.info.classes
    assert len(voc.info.classes) == 11
    for ours, theirs in zip(val_masks(segnet)[::5], val_masks(voc), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_thin_line_in_a_binary_mask_is_the_foreground():
    def crack(mask):
        line = np.zeros_like(mask)
        line[5, 3:6] = 255
        return line

    data = opened(paired(encode=crack), classes=["background", "crack"])
    assert_true_masks(data, lambda mask: crack(mask) // 255)


def test_a_trained_model_finds_its_hold_out_beside_a_val_folder_without_masks():
    root = paired()
    shutil.rmtree(root / "masks/val")
    data = opened(root)
    trained = data.info
    assert trained.holds_out and any("images/val" in line and "no annotation" in line for line in data.report())
    data.setup(0, trained)
    assert data.info.fingerprints["val"] == trained.fingerprints["val"]
