"""The recipe `segmentation`, on drawn JPEGs of 240x180 pixels with masks of 11 classes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.harness import Bench
from benchmarks.sides import on_annotated
from benchmarks.table import Line
from trainctl.models import smp_model

CLASSES = 11
VOID = 255


class Pairs(Dataset):
    def __init__(self, root: Path) -> None:
        self._images = sorted(root.glob("images/*"))
        self._masks = sorted(root.glob("masks/*"))
        steps = on_annotated.augmentation((192, 256), (0.9, 1.35), 0.2, {tv_tensors.Mask: VOID, "others": 114})
        self._transform = v2.Compose([*steps, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        mask = tv_tensors.Mask(Image.open(self._masks[index]))
        image, mask = self._transform(Image.open(self._images[index]).convert("RGB"), mask)
        return image.as_subclass(torch.Tensor), mask.as_subclass(torch.Tensor)[0]


def measure(bench: Bench) -> Iterator[Line]:
    root = bench.scratch / "masks"
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for number in range(bench.size(192, quick=4)):
        photo, mask, _ = on_annotated.scene(number, (240, 180), 12, CLASSES - 1)
        photo.save(root / f"images/{number:03}.jpg", quality=90)
        mask.save(root / f"masks/{number:03}.png")
    weights = torch.linspace(1, 5, CLASSES, device=bench.device)  # the recipe weighs its classes too

    def loss(model: nn.Module, batch: list[torch.Tensor], device: str) -> torch.Tensor:
        images = batch[0].to(device, non_blocking=True, memory_format=torch.channels_last)
        return F.cross_entropy(model(images), batch[1].to(device, non_blocking=True).long(), weights, ignore_index=VOID)

    model = partial(smp_model, CLASSES, pretrained=False)
    overrides = ["+recipe=segmentation", f"data.root={root}"]
    job = on_annotated.Annotated(overrides, model, Pairs(root), None, loss, bench.size(8, quick=2))
    yield from on_annotated.measure(bench, job)
