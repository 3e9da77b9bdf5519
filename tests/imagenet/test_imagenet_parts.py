"""The loss, the mixing and the augmentations of the ImageNet recipes, against torchvision's and timm's."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from tests.algorithms.cases import PICTURES, POINTS, use
from tests.algorithms.harness import draws, started
from tests.data.making import QUICK, picture, ready
from tests.imagenet.support import RECORDED, Recorder, folder
from tests.support import runs
from tests.support.commands import cli, refused
from trainctl import InputError
from trainctl.algorithms import KaimingInit, MixUpOrCutMix
from trainctl.core.draws import seed_cpu
from trainctl.core.info import DataInfo
from trainctl.data import ImageFolder
from trainctl.data.image.options import PhotoAugment
from trainctl.tasks import BinaryCrossEntropy, Classification

BINARY = "task.loss._target_=trainctl.tasks.BinaryCrossEntropy"


@pytest.mark.parametrize("options", [{}, {"sum_classes": True}, {"target_threshold": 0.2}])
def test_binary_cross_entropy_is_timms_and_leaves_out_ignored_labels(options):
    theirs = pytest.importorskip("timm.loss").BinaryCrossEntropy(smoothing=0.0, **options)
    torch.manual_seed(0)
    logits, labels = torch.randn(6, 4), torch.tensor([0, 3, 1, 1, 2, -100])
    task = Classification(torch.nn.Identity(), BinaryCrossEntropy(**options))
    task.setup(DataInfo(), logits)
    total, count = task.loss(logits, (None, labels))
    torch.testing.assert_close(total / count, theirs(logits[:5], labels[:5]))
    soft = torch.randn(6, 4).softmax(1)
    total, count = task.loss(logits, (None, soft))
    torch.testing.assert_close(total / count, theirs(logits, soft))
    with pytest.raises(InputError, match="the label 4"):
        task.loss(logits, (None, labels.clamp(min=4)))


def test_each_step_gets_torchvisions_mixup_or_its_cutmix():
    torch.manual_seed(0)
    batch = images, labels = torch.rand(4, 3, 12, 16), torch.arange(4)
    algorithm = MixUpOrCutMix(mixup_alpha=4, cutmix_probability=0.25)
    state = started(algorithm, batch)
    boxes = 0
    for seed in range(200):
        mixed, targets = algorithm.transform_batch(state, batch, draws(4, seed))
        own = targets[0, 0].item()
        if ((mixed == images) | (mixed == images.roll(1, 0))).all():
            boxes += 1
            rows, columns = (mixed != images)[0, 0].nonzero().T.tolist()
            box = (min(columns), min(rows), max(columns) + 1, max(rows) + 1) if rows else (0, 0, 0, 0)
            theirs, drawn = v2.CutMix(num_classes=4), {"box": box, "lam_adjusted": 1 - len(rows) / (12 * 16)}
        else:
            theirs, drawn = v2.MixUp(num_classes=4), {"lam": own}
        theirs.make_params = lambda inputs, drawn=drawn: drawn
        torch.testing.assert_close((mixed, targets), tuple(theirs(images, labels)))
    assert 35 < boxes < 65


def torchvision_effects(channels):
    fill = (124, 116, 104) if channels == 3 else 114
    return [
        transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BICUBIC),
        transforms.ColorJitter(0.4, 0.3, 0.2, 0.1),
        transforms.PILToTensor(),
        transforms.RandomErasing(0.5, value=fill),
    ]


def timm_effects(channels):
    mean = (0.485, 0.456, 0.406) if channels == 3 else (0.449,)
    options = {"auto_augment": "rand-m6-mstd0.5-inc1", "interpolation": "bicubic", "mean": mean, "std": mean}
    _, effects, _ = pytest.importorskip("timm.data").create_transform(24, True, separate=True, **options)
    return [effects, transforms.PILToTensor()]


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"policy": "trivial_augment", "color_jitter": (0.4, 0.3, 0.2, 0.1), "erase": 0.5}, torchvision_effects),
        ({"policy": "rand-m6-mstd0.5-inc1"}, timm_effects),
    ],
)
def test_a_training_image_has_the_librarys_pixels(options, reference, channels):
    crop = transforms.RandomResizedCrop(24, interpolation=transforms.InterpolationMode.BICUBIC)
    theirs = transforms.Compose([crop, *reference(channels)])
    folder()
    photo = Image.open(picture("photos/train/blue/a.png", (90, 30, 200), size=(60, 45)))
    augment = PhotoAugment(crop="inception", min_area=0.08, **options)
    sizes = {"image_size": 32, "train_image_size": 24, "interpolation": "bicubic", "channels": channels}
    data = ready(ImageFolder(root=Path("photos"), augment=augment, **sizes))
    for seed in range(60):
        seed_cpu(seed)
        expected = theirs(photo.convert("RGB" if channels == 3 else "L"))
        seed_cpu(seed)
        np.testing.assert_array_equal(data.datasets["train"][0][0]["image"], expected.permute(1, 2, 0))


def test_effects_need_no_crop_and_spoil_neither_the_cache_nor_validation():
    folder()
    plain = ready(ImageFolder(root=Path("photos")))
    erased = ready(ImageFolder(root=Path("photos"), augment=PhotoAugment(erase=1.0), cache=True))
    for seed in range(3):
        seed_cpu(seed)
        pixels = erased.datasets["train"][0][0]["image"]
        changed = (pixels != plain.datasets["train"][0][0]["image"]).any(2)
        assert changed.any() and changed.sum() == changed.any(0).sum() * changed.any(1).sum()
        assert (pixels[changed] == (124, 116, 104)).all()
    np.testing.assert_array_equal(erased.datasets["val"][0][0]["image"], plain.datasets["val"][0][0]["image"])


def test_images_in_memory_get_the_effects_too():
    command = ["fit", *QUICK, *RECORDED, "max_duration=1ba", "debug.limit_val_batches=1"]
    cli(*command)
    plain, _ = Recorder.last.batches[0]
    cli(*command, "data.augment.erase=1")
    erased, _ = Recorder.last.batches[0]
    changed = erased != plain
    assert changed.flatten(1).any(1).all() and erased[changed].abs().max() < 0.01


def test_given_preprocessing_outranks_a_pretrained_models():
    folder()
    model = torch.nn.Identity()
    model.preprocessing = {"size": [20, 20], "crop_ratio": 0.9, "interpolation": "bicubic"}
    data = ready(ImageFolder(root=Path("photos"), crop_ratio=0.5, train_image_size=8))
    data.adapt(model)
    assert data.info.preprocessing.items() >= {"crop_ratio": 0.5, "interpolation": "bicubic"}.items()
    assert [data.datasets[split][0][0]["image"].shape[0] for split in ("train", "val")] == [8, 20]
    with pytest.raises(InputError, match="discard the pretrained weights"):
        KaimingInit().initialise(model, None)


def test_the_binary_loss_is_the_same_in_microbatches():
    command = ["fit", *POINTS, BINARY, *use("head_bias_init"), *use("label_smoothing"), *RECORDED, "max_duration=1ep"]
    cli(*command, "output_dir=whole")
    assert F.sigmoid(Recorder.last.model[-1].bias).tolist() == pytest.approx([1 / 4] * 3)
    cli(*command, "microbatch_size=5", "output_dir=parts")
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"), 1e-6)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["data.augment.policy=rand-M9"], "must be trivial_augment, or timm's"),
        (["data=image_folder", "data.root=.", "data.augment.crop=incepton"], "Did you mean 'inception'"),
        (["data.augment.erase=often"], "'data.augment.erase' must be a number"),
        (["data.augment.color_jitter=[0.4,0.4,0.4,0.6]"], "the hue"),
        ([BINARY, "task.loss.target_threshold=1"], "below 1"),
        ([*POINTS, *use("mixup_or_cutmix")], "needs images"),
        ([*PICTURES, *use("mixup_or_cutmix"), "batch_size=1"], "at least two samples"),
        ([*POINTS, *use("kaiming_init", uniform_batchnorm=True)], "no BatchNorm"),
        (["scheduler.interval=1ep"], "first rate, which is 0"),
    ],
)
def test_what_cannot_work_is_refused(overrides, words):
    assert words in refused("fit", *overrides)
