"""COCO, YOLO and VOC files all give the same boxes, and what cannot be read is named."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import cli, refused
from tests.vision.making import COLOURS, NAMES, SPLITS, coco, save, scene, voc, voc_xml, yolo
from trainctl.data import BoxFolder
from trainctl.data.framed.augment import JointAugment
from trainctl.utils.errors import InputError


def opened(root, **options):
    data = BoxFolder(root=root, **options)
    data.setup(0)
    return data


def truths(data, split="val"):
    """Each image's rows of x1, y1, x2, y2, class and role."""
    dataset = data.datasets[split]
    dataset.augment = None
    return [dataset[index][1]["truth"] for index in range(len(dataset))]


def assert_true_boxes(data, classes=NAMES):
    assert data.info.classes == classes
    for split in data.datasets:
        for rows, number in zip(truths(data, split), SPLITS[split], strict=True):
            expected = [[*box, NAMES.index(name), 0] for name, box in scene(number)[1]]
            np.testing.assert_allclose(rows, np.reshape(expected, (-1, 6)), atol=1e-9)


def changed(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    "make",
    [
        coco,
        lambda: coco(file="{split}/_annotations.coco.json", folder="{split}"),
        lambda: coco(file="{split}.json", folder="images"),
        yolo,
        lambda: yolo(folder="{split}/{kind}") / "data.yaml",
        voc,
        lambda: voc(image="{split}/{n}.png", xml="{split}/{n}.XML", lists=False),
    ],
)
def test_every_layout_gives_the_same_boxes(make):
    data = opened(make())
    assert data.info.sizes == {"train": 12, "val": 5, "test": 3}
    assert_true_boxes(data)


def test_roboflows_yaml_with_a_script_that_is_never_run():
    root = yolo(folder="{split}/{kind}", splits={"train": SPLITS["train"], "valid": SPLITS["val"]})
    yolo(".", folder="{split}/{kind}", splits={"train": [1]})  # another export, where the paths point
    paths = "path: /content/gone\r\ntrain: ../train/images\r\nval: ../valid/images\r\ntest: ../test/images\r\n"
    save(f"\ufeff{paths}nc: 2\r\nnames: [no, on]\r\ndownload: |\r\n  open('ran', 'w')\r\n", root / "data.yaml")
    assert_true_boxes(opened(root), ["no", "on"])
    save("train: gone\nnc: 2\ndownload: touch ran\n", root / "data.yaml")
    with pytest.raises(InputError, match=r"cannot find its train images, 'gone'. trainctl does not run its download"):
        opened(root)
    assert not list(Path().rglob("ran"))


def test_yolo_lists_polygons_repeated_rows_and_absent_files():
    root = yolo()
    save("".join(f"./images/val/{number}.png\n" for number in (100, 101)), root / "val.txt")
    save("train: [images/train, images/test]\nval: val.txt\nnames: [blue, red]\n", root / "data.yaml")
    save("\ufeff1 0.25 0.5 0.75 0.25 0.5 1\r\n\r\n0.0\t.5 .5 .5 .5\r\n0 .5 .5 .5 .5", root / "labels/val/100.txt")
    (root / "labels/val/101.txt").unlink()
    data = opened(root)
    assert data.info.sizes == {"train": 15, "val": 2}
    assert [rows.tolist() for rows in truths(data)] == [[[24, 18, 72, 72, 1, 0], [24, 18, 72, 54, 0, 0]], []]
    for file in root.glob("labels/*/*.txt"):
        file.unlink()
    with pytest.raises(InputError, match="no annotation for any of its 15 images"):
        opened(root)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2 .5 .5 .1 .1", "there is no class 2"),
        ("0 48 36 10 10", "fractions of the image's size"),
        ("0 0,5 0,5 0,1 0,1", "'0,5' is not a number"),
        ("0 .5 nan .1 .1", "'nan' is not a number"),
        ("0 .5 .5", "a row is a class and"),
    ],
)
def test_a_bad_yolo_row_is_named(row, message):
    root = yolo()
    save(f"\n{row}\n", root / "labels/train/001.txt")
    with pytest.raises(InputError, match=f"001.txt, line 2: .*{message}"):
        opened(root)
    assert opened(root, skip_damaged=True).info.sizes["train"] == 11


def test_coco_crowds_are_scored_but_not_trained_on_and_roboflows_parent_is_no_class():
    root = coco()

    def change(document):
        document["categories"] = [
            {"id": 0, "name": "cells"},
            *(c | {"supercategory": "cells"} for c in document["categories"]),
        ]
        document["annotations"].append(
            {"id": 0, "image_id": 1, "category_id": 17, "bbox": [50, 0, 40, 70], "iscrowd": 1}
        )

    changed(root / "annotations/instances_train2017.json", change)
    save("{}", root / "annotations/captions_train2017.json")
    data = opened(root)
    assert data.info.classes == NAMES
    assert data.datasets["train"][0][1]["labels"].tolist() == [0]
    assert truths(data, "train")[0][-1].tolist() == [50, 0, 90, 70, 1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.pop("categories"), "the key 'categories' is missing"),
        (lambda document: document.update(images=[1]), "lists of objects"),
        (lambda document: document["annotations"][0].update(bbox=[]), r"annotation 1: 'bbox' must be"),
        (lambda document: document["annotations"][0].update(category_id=5), "annotation 1: there is no category 5"),
        (lambda document: document["images"][0].update(width=72, height=96), "100.png is 96x72, but .* says 72x96"),
        (lambda document: document["images"][0].update(file_name="gone.png"), "gone.png: No such file"),
        (lambda document: document["images"][0].update(id=708), "several images the same id"),
        (lambda document: document["categories"][0].update(name="bleu"), "no class 'bleu'. Did you mean 'blue'"),
    ],
)
def test_a_bad_coco_file_is_named(change, message):
    root = coco()
    changed(root / "annotations/instances_val2017.json", change)
    with pytest.raises(InputError, match=message):
        opened(root)


@pytest.mark.parametrize(
    ("make", "file"),
    [(coco, "annotations/instances_val2017.json"), (voc, "ImageSets/Main/val.txt"), (yolo, "data.yaml")],
)
def test_an_empty_file_is_not_taken_for_an_absent_split(make, file):
    root = make()
    save("", root / file)
    with pytest.raises(InputError, match=file):
        opened(root)


def test_voc_parts_difficult_objects_entities_and_spellings():
    root = voc()
    part = "<difficult>1</difficult><part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    save(voc_xml((0, 0), [("red", [-1, 4.5, 20, 30])], part), root / "Annotations/100.xml")
    assert truths(opened(root))[0].tolist() == [[0, 4.5, 20, 30, 1, 2]]
    save(voc_xml((96, 72), [("Red", [1, 1, 9, 9])]), root / "Annotations/000.xml")
    with pytest.raises(InputError, match="both the labels 'Red' and 'red'"):
        opened(root)
    assert opened(root, label_spellings="merge").info.classes == NAMES
    save('<!DOCTYPE a [<!ENTITY e "red">]>' + voc_xml((96, 72), [("&e;", [1, 1, 9, 9])]), root / "Annotations/000.xml")
    with pytest.raises(InputError, match=r"000\.xml is not valid XML: EntitiesForbidden"):
        opened(root)


def test_boxes_follow_flips_zoom_and_crops():
    train = opened(yolo(), augment=JointAugment(True, True, (0.5, 2.0))).datasets["train"]
    np.random.seed(0)
    count = 0
    for index in range(60):
        inputs, target = train[index % 12]
        for box, label in zip(target["boxes"], target["labels"], strict=True):
            rows, columns = np.nonzero(np.abs(inputs["image"].astype(int) - COLOURS[NAMES[label]]).sum(2) < 140)
            np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)
            count += 1
    assert count > 50


def test_the_frame_grows_for_small_objects():
    for side, expected in ((200, [256, 320]), (40, [384, 512]), (8, [480, 640])):
        save(Image.new("RGB", (1280, 960)), f"{side}/a.jpg")
        save(voc_xml((1280, 960), [("dot", [10, 10, 10 + side, 10 + side])]), f"{side}/a.xml")
        assert opened(str(side), val_fraction=0).info.preprocessing["size"] == expected


def test_check_counts_and_names_what_is_odd():
    root = voc()
    (root / "Annotations/001.xml").unlink()
    save(voc_xml((96, 72), [("red", [80, 10, 120, 30]), ("red", [200, 0, 220, 9])]), root / "Annotations/000.xml")
    out = cli("check", "+recipe=detection", f"data.root={root}").out
    assert "001.png has no annotation" in out
    assert "004.png has no objects" in out
    assert "000.png: the red at [80, 10, 120, 30] reaches outside the image, which is 96x72, so training cuts" in out
    assert "[200, 0, 220, 9] reaches outside the image, which is 96x72, so training leaves it out" in out
    (row,) = [line.split() for line in out.splitlines() if line.startswith("blue")]
    assert int(row[2]) == sum(name == "blue" for number in range(2, 12) for name, _ in scene(number)[1])
    assert "trainctl-check.png" in out
    assert "data.yaml" in refused("check", "+recipe=detection", f"data.root={root}/ImageSets")


@pytest.mark.slow
def test_the_three_copies_of_bccd_give_the_same_boxes(shared):
    with tarfile.open(shared / "data/bccd.tar.xz") as archive:
        archive.extractall(filter="data")
    first, *others = (opened(name) for name in ("bccd", "bccd-coco", "bccd-yolo"))
    boxes = {split: np.concatenate(truths(first, split)) for split in SPLITS}
    assert sum(map(len, boxes.values())) == 4888
    for other in others:
        assert other.info.classes == first.info.classes
        for split in SPLITS:
            np.testing.assert_allclose(np.concatenate(truths(other, split)), boxes[split], atol=0.01)


def test_keypoints_after_a_yolo_box_are_passed_over():
    root = yolo()
    for file in root.glob("labels/*/*.txt"):
        file.write_text("".join(f"{line} 0.9 0.9 2 0.1 0.1 1\n" for line in file.read_text().splitlines()))
    with (root / "data.yaml").open("a") as file:
        file.write("\nkpt_shape: [2, 3]\n")
    assert_true_boxes(opened(root))


def test_another_tools_yaml_does_not_hide_the_layout():
    root = coco()
    save("dependencies:\n  - trainctl\n", root / "environment.yml")
    assert_true_boxes(opened(root))
