import json
import pickle
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests.data.making import QUICK, batch_of, class_folders, labels_in, names_in, picture, ready
from tests.support import runs
from tests.support.commands import cli, refused, sabotage
from trainctl.core.draws import Draws, seed_cpu
from trainctl.data import ImageFolder
from trainctl.data.image.options import PhotoAugment, random_box
from trainctl.data.io.folders import find_files
from trainctl.data.preprocessors import bundled_preprocessor
from trainctl.utils.errors import InputError

CLASSES = ["blue", "green", "red"]


def folder(root="photos", seed=0, trained=None, **options):
    return ready(ImageFolder(root=Path(root).absolute(), **options), seed, trained)


def test_bare_class_folders_get_a_stratified_hold_out(capsys):
    class_folders("photos", 20)
    data = folder()
    assert (data.info.classes, data.info.sizes) == (CLASSES, {"train": 54, "val": 6})
    assert labels_in(data, "val") == ["blue", "blue", "green", "green", "red", "red"]
    assert "Holding out 6 of the 60" in capsys.readouterr().err
    assert not set(names_in(data, "val")) & set(names_in(data, "train"))
    assert names_in(folder(seed=1), "val") == names_in(data, "val") != names_in(folder(split_seed=1), "val")
    assert folder(val_fraction=0).info.sizes == {"train": 60}


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_split_folders_share_the_training_numbers(val):
    class_folders("photos/Train", 3)
    class_folders(f"photos/{val}", 2, ["red"])
    class_folders("photos/test", 1, ["green", "red"])
    data = folder()
    assert data.info.sizes == {"train": 9, "val": 2, "test": 2}
    assert (batch_of(data, "val")[1].tolist(), batch_of(data, "test")[1].tolist()) == ([2, 2], [1, 2])


def test_an_unknown_class_is_refused_by_name():
    class_folders("photos/train", 2)
    picture("photos/val/reds/a.png")
    with pytest.raises(InputError, match=r"val/reds/a.png: the training split has no class 'reds'.*mean 'red'"):
        folder()


def test_several_validation_sets():
    class_folders("photos/train", 4)
    night, day = class_folders("photos/val_night", 2), class_folders("day", 1)
    assert folder().info.sizes == {"train": 12, "val_night": 6}
    job = ["data=image_folder", "data.root=photos", f"data.val={{night: {night}, day: {day}}}", *QUICK]
    cli("fit", *job, "output_dir=run")
    assert {"val_night/accuracy", "val_day/accuracy"} <= runs.summary("run")["metrics"].keys()


def test_clutter_is_ignored_and_reported(capsys):
    class_folders("photos", 2)
    for name in (".cache/a.png", "__MACOSX/a.png", "red/._a.png", "red/.ipynb_checkpoints/a.png", "red/@eaDir/a.png"):
        picture(f"photos/{name}")
    for name in ("red/A.JPG", "red/deeper/b.Jpeg", "loose.png"):
        picture(f"photos/{name}")
    for name in ("red/Thumbs.db", "red/.DS_Store", "red/c.mov"):
        Path("photos", name).touch()
    Path("photos/empty").mkdir()
    Path("photos/red/loop").symlink_to("..")
    data = folder(val_fraction=0)
    assert (data.info.classes, data.info.extra["class_counts"]) == (CLASSES, [2, 2, 4])
    warnings = capsys.readouterr().err
    assert all(word in warnings for word in ("left out: empty", "loose.png", "1 .mov"))
    images, others = find_files("photos")
    assert (len(images), others) == (9, 1)


def test_names_are_text():
    class_folders("photos", 2, ["bus", "train", "NA", unicodedata.normalize("NFD", "crème")])
    class_folders("digits", 2, ["10", "007", "2"])
    assert folder().info.classes == ["NA", "bus", "crème", "train"]
    assert folder("digits").info.classes == ["2", "007", "10"]


def test_an_unlabelled_test_folder_is_left_out(capsys):
    class_folders("photos/train")
    picture("photos/test/1.png")
    assert list(folder().datasets) == ["train", "val"]
    assert "trainctl predict" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "does not exist"),
        (["a.png"], "one folder per class"),
        (["cat/a.png"], "only the class 'cat'"),
        (["test/cat/a.png", "dog/a.png"], "no train/"),
        (["images/train/cat/a.png", "other/a.png"], "photos/images has. Did you mean"),
        (["train/a/a.png", "val/a/a.png", "valid/a/a.png"], "both val/ and valid/"),
    ],
)
def test_wrong_layouts_are_explained(files, message):
    for name in files:
        picture(f"photos/{name}")
    with pytest.raises(InputError, match=message):
        folder()


def test_the_fingerprint_survives_a_move_but_not_a_change():
    class_folders("photos", 3)
    before = folder().info.fingerprints
    shutil.move("photos", "moved")
    assert folder("moved").info.fingerprints == before
    shutil.move("moved/red/s0_0.png", "moved/green/x.png")
    assert folder("moved").info.fingerprints != before


def test_scoring_repeats_the_hold_out_only_for_the_runs_own_data():
    class_folders("photos")
    own = folder(image_size=6)
    shutil.copytree("photos", "copy")
    assert names_in(folder("copy", trained=own.info), "val") == names_in(own, "val")

    class_folders("named_alike", seed=1)
    assert folder("named_alike", trained=own.info).info.sizes == {"val": 30}
    class_folders("reds", 2, ["red"])
    inputs, targets = batch_of(folder("reds", trained=own.info), "val")
    assert (inputs.shape, targets.tolist()) == ((2, 3, 6, 6), [2, 2])
    class_folders("split/test", 1)
    assert folder("split", trained=own.info).info.sizes == {"test": 3}
    assert folder("gone", trained=own.info, val="reds").info.sizes == {"val": 2}

    Path("photos", names_in(own, "val")[0]).unlink()
    with pytest.raises(InputError, match="has changed since training"):
        folder(trained=own.info)


def test_a_pretrained_model_brings_its_preprocessing():
    class_folders("photos", 2)
    model = nn.Identity()
    model.preprocessing = {"size": [8, 8], "crop_ratio": 0.8, "interpolation": "bicubic", "mean": [0.5] * 3}
    data, sized = folder(), folder(image_size=(4, 6))
    assert data.info.input_shape == [3, 10, 10]
    data.adapt(model)
    sized.adapt(model)
    assert (data.info.input_shape, sized.info.input_shape) == ([3, 8, 8], [3, 4, 6])
    assert sized.info.preprocessing["mean"] == [0.5] * 3

    rebuilt = bundled_preprocessor(json.loads(json.dumps(data.info.preprocessing)))
    samples = [rebuilt.encode(image=f"photos/{name}") for name in names_in(data, "val")]
    assert rebuilt.collate(samples).dtype is torch.uint8
    assert torch.equal(rebuilt.to_model(rebuilt.collate(samples)), batch_of(data, "val")[0])


def test_values_are_normalised_pixels():
    class_folders("photos", 1)
    inputs = batch_of(folder(image_size=(10, 12)), "train")[0]
    pixels = np.array(Image.open("photos/blue/s0_0.png")) / 255
    expected = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(inputs[0].permute(1, 2, 0), expected, atol=1e-5)
    assert batch_of(folder(channels=1), "train")[0].shape == (3, 1, 10, 10)


def test_only_training_images_are_augmented():
    class_folders("photos")
    plain, flipped, cropped = (folder(augment=each) for each in (None, PhotoAugment(flip=True), True))
    coins = Draws((0,), 0, 27, 27).uniform() < 0.5
    images = batch_of(plain, "train")[0]
    expected = torch.stack([image.flip(2) if coin else image for image, coin in zip(images, coins, strict=True)])
    assert 0 < coins.sum() < 27
    assert torch.equal(batch_of(flipped, "train", Draws((0,), 0, 27, 27))[0], expected)
    assert not torch.equal(batch_of(cropped, "train")[0], images)
    assert torch.equal(batch_of(cropped, "val")[0], batch_of(plain, "val")[0])


def test_random_boxes_stay_inside():
    seed_cpu(0)
    boxes = np.array([random_box((300, 100), 1.0, 0.5) for _ in range(500)])
    widths, heights = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    assert (boxes >= 0).all() and (boxes <= [300, 100, 300, 100]).all()
    assert 0.7 < heights.min() / 100 < 0.75 and boxes[:, 2].max() > 290
    assert 0.75 <= (widths / heights).min() < (widths / heights).max() <= 4 / 3


def test_an_own_transform():
    class_folders("photos", 1)
    expected = batch_of(folder(image_size=(10, 12)), "train")[0].flip(2)
    for transform in (lambda image: image.flip(1), lambda image: image.flip(1) / 255):
        assert torch.equal(batch_of(folder(image_size=(10, 12), augment=transform), "train")[0], expected)
    with pytest.raises(InputError, match="Normalisation comes after"):
        batch_of(folder(augment=lambda image: image - 128.0), "train")


def test_a_dataset_can_be_sent_to_a_worker_as_a_few_buffers():
    class_folders("photos", 30)
    dataset = folder().datasets["train"]
    copy = pickle.loads(pickle.dumps(dataset))
    assert np.array_equal(copy[7][0]["image"], dataset[7][0]["image"])
    assert not any(isinstance(value, list) and len(value) > 3 for value in vars(dataset.samples).values())


def test_a_damaged_file_stops_the_run_unless_skipped():
    class_folders("photos")
    Path("photos/red/s1_1.png").write_bytes(b"oops")
    job = ["fit", "data=image_folder", "data.root=photos", *QUICK]
    message = refused(*job)
    assert "red/s1_1.png" in message and "data.skip_damaged=true" in message
    assert "Skipping 1 damaged" in cli(*job, "data.skip_damaged=true").err
    assert sum(folder(skip_damaged=True).info.sizes.values()) == 29


def test_it_learns_and_resumes_exactly_after_a_move_and_with_workers():
    class_folders("photos")
    job = ["data=image_folder", "data.root=photos", "data.augment=true", *QUICK, "max_duration=4ep"]
    cli("fit", *job, *sabotage("none", 999), "output_dir=whole")
    assert runs.summary("whole")["best"]["value"] == 1
    assert runs.summary("whole")["classes"] == CLASSES
    cli("fit", *job, *sabotage("SIGTERM", 6), "output_dir=cut", status=143)
    shutil.move("photos", "moved")
    cli("resume", "cut", "data.root=moved", "loader.num_workers=1")
    runs.assert_close(runs.tensors("cut"), runs.tensors("whole"))


def test_the_recipe_trains():
    pytest.importorskip("timm")
    class_folders("photos", 4)
    small = ["model.pretrained=false", "model.name=test_resnet", "data.image_size=40"]
    cli("fit", "+recipe=finetune_images", "data.root=photos", *small, *QUICK, "output_dir=run")
    assert (runs.summary("run")["status"], runs.summary("run")["classes"]) == ("finished", CLASSES)
