"""The recipe `detection`, on drawn JPEGs of 640x480 pixels with 13 boxes each."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.harness import Bench
from benchmarks.sides import on_annotated
from benchmarks.table import Line
from trainctl.models import timm_detector

CLASSES = 3
WIDTH = 640
HEIGHT = 480


class Boxes(Dataset):
    def __init__(self, images: list[Path], discs: list[list]) -> None:
        self._images = images
        self._discs = [torch.tensor(rows) for rows in discs]
        steps = on_annotated.augmentation((256, 320), (0.92, 1.08), 0.1, 114)
        self._transform = v2.Compose([*steps, v2.SanitizeBoundingBoxes(), v2.ToPureTensor()])

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        discs = self._discs[index]
        boxes = tv_tensors.BoundingBoxes(discs[:, 1:].float(), format="XYXY", canvas_size=(HEIGHT, WIDTH))
        return self._transform(Image.open(self._images[index]).convert("RGB"), {"boxes": boxes, "labels": discs[:, 0]})


def loss(model: nn.Module, batch: list[Any], device: str) -> torch.Tensor:
    images = [image.to(device, non_blocking=True) for image, _ in batch]
    targets = [{name: value.to(device, non_blocking=True) for name, value in target.items()} for _, target in batch]
    return sum(model(images, targets).values())


def measure(bench: Bench) -> Iterator[Line]:
    root = bench.scratch / "boxes"
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    (root / "data.yaml").write_text(f"train: images\nnc: {CLASSES}\n")
    images = [root / f"images/{number:03}.jpg" for number in range(bench.size(96, quick=4))]
    discs = []
    for number, path in enumerate(images):
        photo, _, rows = on_annotated.scene(number, (WIDTH, HEIGHT), 13, CLASSES)
        photo.save(path, quality=90)
        discs.append(rows)
        (root / f"labels/{path.stem}.txt").write_text("".join(_yolo_row(*row) for row in rows))
    model = partial(timm_detector, CLASSES + 1, pretrained=False, options={"min_size": 256, "max_size": 320})
    overrides = ["+recipe=detection", f"data.root={root}", "data.image_size=320"]
    job = on_annotated.Annotated(overrides, model, Boxes(images, discs), list, loss, bench.size(4, quick=2))
    yield from on_annotated.measure(bench, job)


def _yolo_row(label: int, left: int, top: int, right: int, bottom: int) -> str:
    centre = f"{(left + right) / 2 / WIDTH} {(top + bottom) / 2 / HEIGHT}"
    return f"{label - 1} {centre} {(right - left) / WIDTH} {(bottom - top) / HEIGHT}\n"
