"""Small data sets of coloured rectangles on grey noise, written in each layout."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

LIBRARIES = ("segmentation_models_pytorch", "timm", "faster_coco_eval", "defusedxml")
TINY_MODEL = ["model.pretrained=false", "model.backbone=test_efficientnet_gn"]  # it has no BatchNorm
COLOURS = {"blue": (20, 40, 230), "red": (230, 30, 20)}
NAMES = list(COLOURS)
SPLITS = {"train": range(12), "val": range(100, 105), "test": range(200, 203)}
FEW = {"train": range(4), "val": range(100, 102)}


def scene(number):
    """A photo, and its objects as (name, [x1, y1, x2, y2]). Every fifth has none, and every third stands upright."""
    rng = np.random.default_rng(number)
    width, height = (64, 88) if number % 3 == 2 else (96, 72)
    pixels = rng.integers(100, 140, (height, width, 1)).repeat(3, 2).astype(np.uint8)
    objects = []
    for half in range(0 if number % 5 == 4 else 1 + number % 2):
        left = half * width // 2 + int(rng.integers(1, 8))
        top = int(rng.integers(1, 30))
        box = [left, top, left + int(rng.integers(16, 24)), top + int(rng.integers(20, 36))]
        name = NAMES[(number // 2 + half) % 2]
        pixels[box[1] : box[3], box[0] : box[2]] = COLOURS[name]
        objects.append((name, box))
    return Image.fromarray(pixels), objects


def mask_of(number):
    """0 for the ground, and from 1 for the colours. The last row is 255."""
    photo, objects = scene(number)
    mask = np.zeros((photo.height, photo.width), np.uint8)
    for name, (left, top, right, bottom) in objects:
        mask[top:bottom, left:right] = 1 + NAMES.index(name)
    mask[-1] = 255
    return mask


def save(content, path, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, "utf-8")
    else:
        (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
    return path


def paired(root="paired", image="images/{split}/{n}.png", mask="masks/{split}/{n}.png", encode=None, splits=SPLITS):
    """`encode` turns a mask into what is stored. Without it, the classes are named in a file."""
    root = Path(root)
    for split, numbers in splits.items():
        for number in numbers:
            save(scene(number)[0], root / image.format(split=split, n=f"{number:03}"))
            save((encode or np.asarray)(mask_of(number)), root / mask.format(split=split, n=f"{number:03}"))
    if encode is None:
        save("ground\nblue\nred\n", root / "classes.txt")
    return root


def yolo(root="yolo", folder="{kind}/{split}", splits=SPLITS):
    root = Path(root)
    for split, numbers in splits.items():
        for number in numbers:
            photo, objects = scene(number)
            width, height = photo.size
            rows = [
                (
                    NAMES.index(name),
                    (x1 + x2) / 2 / width,
                    (y1 + y2) / 2 / height,
                    (x2 - x1) / width,
                    (y2 - y1) / height,
                )
                for name, (x1, y1, x2, y2) in objects
            ]
            save(photo, root / folder.format(kind="images", split=split) / f"{number:03}.png")
            text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
            save(text, root / folder.format(kind="labels", split=split) / f"{number:03}.txt")
    places = "".join(f"{split}: {folder.format(kind='images', split=split)}\n" for split in splits)
    save(f"{places}names:\n  0: blue\n  1: red\n", root / "data.yaml")
    return root


def coco(root="coco", file="annotations/instances_{split}2017.json", folder="{split}2017", splits=SPLITS):
    """The categories' ids have gaps, and are others outside training."""
    root = Path(root)
    for split, numbers in splits.items():
        ids = {"blue": 3, "red": 17} if split == "train" else {"blue": 9, "red": 4}
        document = {"images": [], "annotations": [], "categories": [{"id": i, "name": name} for name, i in ids.items()]}
        for number in numbers:
            photo, objects = scene(number)
            save(photo, root / folder.format(split=split) / f"{number:03}.png")
            image = {
                "id": 7 * number + 1,
                "file_name": f"{number:03}.png",
                "width": photo.width,
                "height": photo.height,
            }
            document["images"].append(image)
            for name, (x1, y1, x2, y2) in objects:
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
                ids_of_box = {"id": len(document["annotations"]) + 1, "image_id": image["id"], "category_id": ids[name]}
                document["annotations"].append(box | ids_of_box)
        save(json.dumps(document), root / file.format(split=split))
    return root


def voc_xml(size, objects, extra=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    elements = ""
    for name, (x1, y1, x2, y2) in objects:
        corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, (x1 + 1, y1 + 1, x2, y2), strict=True))
        elements += f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>\n"
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>stale.jpg</filename>{stated}\n{elements}</annotation>\n"


def voc(root="voc", image="JPEGImages/{n}.png", xml="Annotations/{n}.xml", lists=True):
    root = Path(root)
    for split, numbers in SPLITS.items():
        for number in numbers:
            photo, objects = scene(number)
            save(photo, root / image.format(split=split, n=f"{number:03}"))
            save(voc_xml(photo.size, objects), root / xml.format(split=split, n=f"{number:03}"))
        if lists:
            save("".join(f"{number:03}\n" for number in numbers), root / f"ImageSets/Main/{split}.txt")
    return root
