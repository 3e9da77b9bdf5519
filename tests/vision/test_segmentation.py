"""The loss and the scores against plain formulas, and what `predict` and `export` write."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import trainctl
from tests.support import manual, runs
from tests.support.commands import cli, refused
from tests.vision.making import SPLITS, TINY_MODEL, mask_of, paired, save, scene
from trainctl.data import MaskFolder
from trainctl.tasks import Segmentation
from trainctl.tasks.segmentation import full_size


def task_on(model, **options):
    data = MaskFolder(root=paired())
    data.setup(0)
    task = Segmentation(model, **options)
    task.setup(data.info, None)
    samples = [data.datasets["val"][index] for index in range(3)]
    return task, data.transform(data.collate(samples), None)


def test_the_loss_is_torchs_cross_entropy_plus_dice_and_void_never_counts():
    task, batch = task_on(nn.Conv2d(3, 3, 3, padding=1), class_weights={"red": 5})
    outputs = task(batch)
    masks = batch[1]["mask"].long()
    weights = torch.tensor([1.0, 1, 5])
    plain = task.loss(outputs, batch)
    torch.testing.assert_close(
        plain.sum / plain.count, F.cross_entropy(outputs["logits"], masks, weights, ignore_index=255)
    )

    task.dice = 2
    expected = 0
    for logits, mask in zip(outputs["logits"], masks, strict=True):
        true = mask[mask != 255]
        soft = logits.softmax(0)[:, mask != 255]
        scores = [2 * soft[c][true == c].sum() / (soft[c].sum() + (true == c).sum()) for c in true.unique()]
        expected += 2 * (1 - torch.stack(scores).mean()) * weights[true].sum()
    torch.testing.assert_close(task.loss(outputs, batch).sum - plain.sum, expected, rtol=1e-4, atol=0)

    batch[1]["mask"].fill_(255)
    assert [part.item() for part in task.loss(outputs, batch)] == [0, 0]


@pytest.mark.slow
def test_the_scores_are_those_of_the_written_masks(mask_run):
    cli("predict", mask_run, mask_run.parent / "paired/images/val", "--output", "masks")
    found = [Image.open(f"masks/{number}.png") for number in SPLITS["val"]]
    assert [(mask.mode, mask.size) for mask in found] == [("P", scene(number)[0].size) for number in SPLITS["val"]]
    predicted = np.concatenate([np.ravel(mask) for mask in found])
    true = np.concatenate([mask_of(number).ravel() for number in SPLITS["val"]])
    predicted, true = predicted[true != 255], true[true != 255]
    both = np.array([((predicted == c) & (true == c)).sum() for c in range(3)])
    either = np.array([((predicted == c) | (true == c)).sum() for c in range(3)])
    scores = json.loads(cli("eval", mask_run, "--json", "--output", "classes.csv").out)
    assert scores["val/miou"] == pytest.approx((both / either).mean()) == runs.summary(mask_run)["best"]["value"]
    assert scores["val/miou"] > 0.7
    assert scores["val/iou_red"] == pytest.approx(both[2] / either[2])
    assert scores["val/dice_blue"] == pytest.approx(2 * both[1] / (both[1] + either[1]))
    assert f"val,red,{(true == 2).sum()},{both[2] / either[2]:.7g}," in Path("classes.csv").read_text()


def test_other_data_is_scored_by_the_names_of_its_classes(mask_run):
    root = paired(encode=lambda mask: np.where(mask == 255, 9, 2 - mask).astype(np.uint8))
    save("0 red\n1 blue\n2 ground\n9 void\n", root / "classes.txt")
    ours = json.loads(cli("eval", mask_run, "--json").out)
    for other in (f"data.root={root}", f"data.val={root}/images/val"):
        assert json.loads(cli("eval", mask_run, "--json", other).out) == ours


@pytest.mark.slow
def test_predict_keeps_subfolders_draws_overlays_and_replaces_only_its_own_pictures(mask_run):
    for name in ("a/x.jpg", "b/x.png"):
        save(scene(1)[0], f"photos/{name}")
    for _ in range(2):
        cli("predict", mask_run, "photos", "--output", "photos/masks/", "--overlays", "seen")
    written = sorted(str(path) for folder in ("photos/masks", "seen") for path in Path(folder).rglob("*.*"))
    assert written == ["photos/masks/a/x.png", "photos/masks/b/x.png", "seen/a/x.jpg", "seen/b/x.jpg"]
    assert np.abs(np.asarray(Image.open("seen/b/x.jpg"), int) - np.asarray(scene(1)[0])).mean() > 20
    before = Path("photos/b/x.png").read_bytes()
    assert "not from `trainctl predict`" in refused("predict", mask_run, "photos/b/x.png", "--output", "photos/b")
    assert "holds the inputs" in refused("predict", mask_run, "photos/b", "--output", "photos/b")
    assert Path("photos/b/x.png").read_bytes() == before
    assert "Both" in refused("predict", mask_run, "photos/a", "photos/b", "--output", "flat/")
    assert "is for boxes" in refused("predict", mask_run, "photos/a", "--format", "coco")


def test_rows_without_a_folder_are_short_and_python_gets_the_mask(mask_run):
    row = json.loads(cli("predict", mask_run, save(scene(1)[0], "x.png"), "--format", "jsonl").out)
    mask = np.asarray(trainctl.load(mask_run).predict(scene(1)[0])[0]["mask"])
    assert list(row) == ["input", "prediction", "share"]
    assert (row["prediction"][0], row["share"][0]) == ("ground", pytest.approx((mask == 0).mean()))
    cli("predict", mask_run, "--split", "test", "--output", "masks/", "--overlays", "seen")
    assert sorted(path.name for path in Path().glob("*/2*")) == [
        f"{n}.{s}" for n in SPLITS["test"] for s in ("jpg", "png")
    ]


def test_a_very_large_image_goes_in_tiles(mask_run):
    strip = np.tile(np.asarray(scene(1)[0]), (1, 43, 1))
    true = np.tile(mask_of(1), (1, 43))
    save(strip, "strip.png")
    assert "cut into tiles" in cli("predict", mask_run, "strip.png", "--output", "tiled/").err
    cli("predict", mask_run, "strip.png", "--output", "whole/", "task.tiles=false")
    tiled, whole = (np.asarray(Image.open(f"{folder}/strip.png")) for folder in ("tiled", "whole"))
    objects = true % 255 > 0
    assert (tiled == true)[objects].mean() > 0.85 > 0.6 > (whole == true)[objects].mean()


@pytest.mark.parametrize("size", [(5, 300), (64, 48), (65, 49), (333, 201)])
def test_tiles_cover_every_pixel_in_its_place(size):
    pixels = np.random.default_rng(0).integers(256, size=size[::-1], dtype=np.uint8)
    found = full_size.classes_by_tiles(Image.fromarray(pixels), (64, 48), lambda tiles: list(map(np.asarray, tiles)))
    np.testing.assert_array_equal(found, pixels)


def test_logits_too_large_for_memory_are_resized_a_few_classes_at_a_time(monkeypatch):
    logits = torch.randn(7, 32, 64, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(full_size, "_MOST_VALUES", 2 * 100 * 100)
    expected = F.interpolate(logits[None, :, :, :32], (100, 100), mode="bilinear")[0].argmax(0)
    assert torch.equal(full_size.classes_at_full_size(logits, (100, 100)).long(), expected)


def test_the_loggers_get_overlays_at_each_evaluation(mask_run):
    pictures = sorted(path.name for path in (mask_run / "samples/predictions").glob("*.png"))
    assert pictures == ["step-000015.png", "step-000030.png"]
    assert "predicted: ground" in (mask_run / "samples/predictions/step-000030.txt").read_text()


def test_a_model_or_data_of_another_kind_is_refused():
    job = ["fit", "+recipe=segmentation", f"data.root={paired()}", "param_groups=null", "max_duration=1ba"]
    assert "needs logits of shape" in refused(*job, "model=small_cnn")
    assert "has 5 outputs" in refused(*job, *TINY_MODEL, "model.num_classes=5")
    assert "needs images with masks" in refused("fit", "task=segmentation")
    assert "Use task=segmentation" in refused("fit", "data=mask_folder", "data.root=paired")


@pytest.mark.slow
def test_the_manuals_snippet_gives_predicts_mask(mask_run):
    pytest.importorskip("onnxscript", reason="needs the deploy extra")
    exif = Image.Exif()
    exif[0x0112] = 8
    save(scene(1)[0].resize((501, 377)), "photo.jpg", exif=exif)
    cli("export", mask_run, "--output", "run/export/model.onnx")
    cli("predict", mask_run, "photo.jpg", "--output", "masks/")
    names = {}
    exec(manual.blocks("docs/guides/segmentation.md", "python")[0], names)
    assert names["about"]["classes"] == ["ground", "blue", "red"]
    assert len(np.unique(names["mask"])) > 1
    assert (names["mask"] != np.asarray(Image.open("masks/photo.png"))).sum() <= 2  # ties, to rounding
