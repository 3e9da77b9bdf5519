"""The losses against torchvision's, the scores against pycocotools', and what `predict` and `export` write."""

import copy
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import trainctl
from tests.support import manual, runs
from tests.support.commands import cli, refused
from tests.vision.making import SPLITS, TINY_MODEL, save, scene, voc, yolo
from trainctl.data import BoxFolder
from trainctl.models import timm_detector, torchvision_detector
from trainctl.tasks import Detection
from trainctl.tasks.detection.metrics import BoxScores

FEW_PROPOSALS = {"rpn_post_nms_top_n_train": 40, "rpn_post_nms_top_n_test": 20, "box_batch_size_per_image": 16}
DETECTORS = {
    "fcos": lambda: timm_detector(3, "fcos", "test_efficientnet_gn", False, 32),
    "retinanet": lambda: timm_detector(3, "retinanet", "test_efficientnet_gn", False, 32, {"score_thresh": 0.005}),
    "faster_rcnn": lambda: timm_detector(3, "faster_rcnn", "test_efficientnet_gn", False, 32, FEW_PROPOSALS),
    "ssd": lambda: torchvision_detector("ssdlite320_mobilenet_v3_large", 3, False),
}


def task_on(name, indices=(0, 1, 4)):
    data = BoxFolder(root=yolo())
    data.setup(0)
    torch.manual_seed(0)
    task = Detection(DETECTORS[name](), threshold=0)
    task.setup(data.info, None)
    return task, data.transform(data.collate([data.datasets["train"][index] for index in indices]), None)


def by_pycocotools(truth, results):
    """mAP, mAP at 0.5 and 0.75, and AP by category id."""
    pytest.importorskip("pycocotools", reason="needs pycocotools, from the dev extra")
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    known = COCO(str(truth))
    evaluation = COCOeval(known, known.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    by_class = evaluation.eval["precision"][..., 0, 2].mean((0, 1))
    return list(evaluation.stats[:3]), {
        i: ap for i, ap in zip(evaluation.params.catIds, by_class, strict=True) if ap >= 0
    }


@pytest.mark.parametrize("name", DETECTORS)
def test_the_loss_of_a_whole_step_is_torchvisions_own(name, monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda count, device: torch.arange(count))  # so that both sample alike
    task, batch = task_on(name)
    plain = copy.deepcopy(task.model)
    plain.transform.min_size, plain.transform.max_size = (min(batch[0]["pixel_values"].shape[2:]),), 9999
    rows = zip(batch[1]["boxes"], batch[1]["labels"], batch[1]["count"], strict=True)
    targets = [{"boxes": boxes[:count], "labels": labels[:count] + 1} for boxes, labels, count in rows]
    loss = task.loss(task(batch), batch)
    torch.testing.assert_close(loss.sum / loss.count, sum(plain(list(batch[0]["pixel_values"]), targets).values()))


@pytest.mark.parametrize("name", DETECTORS)
def test_the_graph_for_export_finds_what_torchvision_does(name):
    task, batch = task_on(name)
    images = batch[0]["pixel_values"]
    with torch.no_grad():
        for module in task.modules():  # at its start an SSD scores every anchor alike, to rounding
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
        task(batch)
        ours = task.eval().export_spec().module(images)
        theirs = task.model(list(images))
    for index, found in enumerate(theirs):
        kept = ours["labels"][index] >= 0
        objects = found["labels"] > 0
        assert kept.sum() == objects.sum() > 0
        rows = torch.cat([ours["boxes"][index], ours["labels"][index, :, None] + 1, ours["scores"][index, :, None]], 1)
        expected = torch.cat([found["boxes"], found["labels"][:, None], found["scores"][:, None]], 1)
        assert torch.cdist(expected[objects], rows[kept], p=1).amin(1).quantile(0.95) < 1e-3


def test_the_check_of_an_export_excuses_another_order_but_not_other_boxes():
    pair = task_on("fcos")[0].eval().export_spec().pair_outputs
    labels = torch.tensor([[0] * 5 + [-1] * 95])
    expected = [torch.arange(400.0).view(1, 100, 4) * (labels >= 0)[..., None], labels, (labels >= 0) / 2]
    assert all(map(torch.equal, *pair(expected, [part.flip(1) for part in expected])))
    assert not all(map(torch.equal, *pair(expected, [expected[0] * 1.1, *expected[1:]])))


@pytest.mark.parametrize("name", ["fcos", "faster_rcnn"])
def test_mixed_precision_does_not_round_coordinates(name):
    task, batch = task_on(name, [1])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        outputs = task.eval()(batch)
    assert {loss.dtype for loss in outputs["losses"].values()} == {torch.float32}
    corners = outputs["boxes"][outputs["boxes"] % 8 > 0]  # not those at the image's edge
    assert (corners != corners.bfloat16()).float().mean() > 0.5


@pytest.mark.slow
def test_the_scores_are_pycocotools_on_the_written_results(box_run):
    cli("predict", box_run, "--split", "val", "--format", "coco", "--output", "results.json")
    means, by_class = by_pycocotools(box_run.parent / "coco/annotations/instances_val2017.json", "results.json")
    scores = json.loads(cli("eval", box_run, "--json").out)
    assert [scores[f"val/{name}"] for name in ("map", "map50", "map75")] == pytest.approx(means, abs=1e-9)
    assert {9: scores["val/ap_blue"], 4: scores["val/ap_red"]} == pytest.approx(by_class, abs=1e-9)
    assert scores["val/map"] == runs.summary(box_run)["best"]["value"]
    assert scores["val/map50"] > 0.5
    assert json.loads(cli("eval", box_run, "--json", f"data.root={voc()}").out) == scores


def test_the_scores_on_real_coco_with_crowds_and_tied_confidences(shared):
    with tarfile.open(shared / "data/annotation-samples.tar.xz") as archive:
        archive.extractall(filter="data")
    file = Path("tiny-coco/annotations/instances_train2017.json")
    images = sorted(json.loads(file.read_text())["images"], key=lambda image: image["id"])
    for image in images:
        save(
            Image.new("1", (image["width"], image["height"])), f"tiny-coco/train2017/{image['file_name']}", format="PNG"
        )
    data = BoxFolder(root="tiny-coco", val_fraction=0, image_size=64)
    data.setup(0)
    train = data.datasets["train"]
    train.augment = None
    ids = data.info.extra["category_ids"]
    scores = BoxScores(data.info.classes)
    rng = np.random.default_rng(0)
    results = []
    for position in rng.permutation(len(images)).tolist():
        true = train[position][1]["truth"]
        found = true.repeat(3, 0)
        found[:, :4] += rng.normal(0, 0.07, (len(found), 4)) * np.tile(found[:, 2:4] - found[:, :2], 2)
        found[:, 5] = rng.integers(1, 9, len(found)) / 8
        scores.update(torch.tensor(found), torch.tensor(true), position)
        for x1, y1, x2, y2, label, score in found.tolist():
            result = {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            results.append(result | {"image_id": images[position]["id"], "category_id": ids[int(label)]})
    means, by_class = by_pycocotools(file, results)
    assert (len(ids), ids[-1]) == (80, 90)
    assert list(scores.compute().values()) == pytest.approx([*means, *by_class.values()], abs=1e-9)


def test_one_detection_of_a_difficult_object_counts_neither_way():
    def mean_ap(*found):
        scores = BoxScores(["a"])
        scores.update(torch.tensor(found).reshape(-1, 6), torch.tensor([[0.0, 0, 9, 9, 0, 0], [20, 0, 29, 9, 0, 2]]), 0)
        return scores.compute()["map"]

    plain, difficult = [0, 0, 9, 9, 0, 0.5], [20, 0, 29, 9, 0, 0.9]
    found = [mean_ap(), mean_ap(plain), mean_ap(difficult, plain), mean_ap(difficult, difficult, plain)]
    assert found == pytest.approx([0, 1, 1, 0.5])


def test_boxes_are_in_the_photos_own_pixels(box_run):
    photo, ((name, box),) = scene(0)
    save(photo.resize((960, 720), Image.Resampling.NEAREST), "photos/=big.png")
    predict = ["predict", box_run, "photos", "--format", "jsonl"]
    row = json.loads(cli(*predict, "task.threshold=0.2", "--overlays", "seen").out)
    best = row["prediction"][0]
    assert (list(row), list(best), best["label"]) == (["input", "prediction"], ["label", "confidence", "box"], name)
    assert best["box"] == pytest.approx([10 * corner for corner in box], abs=60)
    assert min(found["confidence"] for found in row["prediction"]) > 0.2
    assert json.loads(cli(*predict, "task.threshold=1").out)["prediction"] == []
    assert json.loads(cli("predict", box_run, "photos", "--format", "coco", "task.threshold=1").out) == []
    seen = np.asarray(Image.open("seen/=big.jpg"), int)
    left, top, _, bottom = map(round, best["box"])
    assert np.abs(seen[(top + bottom) // 2, left + 1] - (191, 19, 19)).max() < 40  # the first class's colour
    assert "use --overlays" in refused("predict", box_run, "photos", "--output", "seen")
    model = trainctl.load(box_run)
    model.task.threshold = 0.2
    assert model.predict("photos")[0]["prediction"][0]["box"] == pytest.approx(best["box"], abs=0.01)


def test_a_model_or_data_of_another_kind_is_refused():
    job = ["fit", "+recipe=detection", f"data.root={yolo()}", "max_duration=1ba"]
    assert "needs one of torchvision's detectors" in refused(*job, "model=small_cnn")
    assert "the data needs 3, with the background" in refused(*job, *TINY_MODEL, "model.num_classes=2")
    assert "needs images with boxes" in refused("fit", "task=detection", "model=timm_detector", *TINY_MODEL)
    assert "Use task=detection" in refused("fit", "data=box_folder", f"data.root={yolo('boxes')}")


@pytest.mark.slow
def test_a_mask_rcnn_trains_its_boxes():
    few = ",".join(f"{name}:{value}" for name, value in FEW_PROPOSALS.items())
    model = ["model=torchvision_detector", "model.name=maskrcnn_resnet50_fpn", "model.pretrained=false"]
    root = yolo(splits={"train": range(2), "val": SPLITS["val"][:1]})
    job = [f"data.root={root}", *model, f"+model.options={{{few}}}", "max_duration=1ba", "checkpoint.weights_only=true"]
    cli("fit", "+recipe=detection", *job, "output_dir=run")
    assert {"train/loss_objectness", "val/loss", "val/map"} <= runs.summary("run")["metrics"].keys()


@pytest.mark.slow
def test_the_manuals_snippet_gives_predicts_row(box_run):
    pytest.importorskip("onnxscript", reason="needs the deploy extra")
    save(scene(5)[0].resize((301, 415)), "photo.jpg")
    cli("export", box_run, "--output", "run/export/model.onnx")
    expected = json.loads(cli("predict", box_run, "photo.jpg", "--format", "jsonl", "task.threshold=0.2").out)
    names = {}
    exec(manual.blocks("docs/guides/detection.md", "python")[0].replace('about["threshold"]', "0.2"), names)
    assert names["about"]["threshold"] == 0.5
    assert expected["prediction"]
    for ours, theirs in zip(names["prediction"], expected["prediction"], strict=True):
        assert ours["label"] == theirs["label"]
        assert [*ours["box"], ours["confidence"]] == pytest.approx([*theirs["box"], theirs["confidence"]], abs=0.01)
