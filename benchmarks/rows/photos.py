"""From a folder of 12-megapixel JPEGs to normalised batches at 224 pixels, with and without `data.cache`."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.harness import Bench, cores
from benchmarks.sides import by_hand, with_trainctl
from benchmarks.sides.workload import Setup
from benchmarks.table import Line, compare

BATCH, SIDE, SCENES = 8, 224, 4
WAYS = {
    "middle": ([], [transforms.Resize(SIDE), transforms.CenterCrop(SIDE)]),
    "random crop": (
        ["data.augment.crop=true", "data.augment.flip=true"],
        [transforms.RandomResizedCrop(SIDE, scale=(0.35, 1)), transforms.RandomHorizontalFlip()],
    ),
}


def photograph(seed: int, size: tuple[int, int]) -> Image.Image:
    """Shapes of all sizes over one another, with texture at all scales and grain: it compresses as a photo does."""
    random, (width, height) = np.random.default_rng(seed), size
    image = Image.new("RGB", size, "grey")
    draw = ImageDraw.Draw(image)
    for radius in np.sort(width / 3 * random.random(3000) ** 12 + 4)[::-1]:
        x, y, colour = random.random() * width, random.random() * height, random.integers(40, 216, 3)
        draw.ellipse((x - radius, y - radius * random.random(), x + radius, y + radius), tuple(colour.tolist()))
    image = image.filter(ImageFilter.BoxBlur(1))
    for coarseness, strength in ((64, 14), (16, 10), (4, 8), (1, 3.5)):
        texture = random.standard_normal((height // coarseness + 1, width // coarseness + 1), np.float32) * strength
        layer = Image.fromarray((texture + 128).clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
        image = ImageChops.add(image, layer.convert("RGB"), offset=-128)
    return image


def write(folder: Path, count: int, size: tuple[int, int]) -> float:
    """Copies of a few scenes. Returns the megabytes of one."""
    for index in range(count):
        path = folder / f"class_{index % SCENES}" / f"{index // SCENES}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < SCENES:
            photograph(index, size).save(path, quality=92)
        else:
            shutil.copy(path.with_name("0.jpg"), path)
    return sum(path.stat().st_size for path in folder.glob("*/*")) / count / 1e6


def measure(bench: Bench) -> Iterator[Line]:
    os.environ["TRAINCTL_CACHE"] = str(bench.scratch / "cache")
    folder, count = bench.scratch / "photos", bench.size(2 * BATCH * cores(), quick=BATCH, cuda=BATCH * cores())
    megabytes = write(folder, count, bench.size((4032, 3024), quick=(640, 480)))
    job = ["data=image_folder", f"data.root={folder}", f"data.image_size={SIDE}", "data.val_fraction=0"]
    finish = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]

    def torchvision(way: str, workers: int) -> float:
        dataset = ImageFolder(folder, transforms.Compose([*WAYS[way][1], *finish]))
        dataset = dataset if workers else Subset(dataset, range(0, count, count // BATCH))  # a rate needs no more
        return by_hand.rate(bench, Setup(True, workers).loader(dataset, BATCH, True, bench.cuda))

    best, sides = bench.workers(lambda workers: 1 / torchvision("middle", workers)).best, {}
    for way, (augment, _) in WAYS.items():
        plain = with_trainctl.Input(bench, [*job, *augment, f"batch_size={BATCH}"])
        cached = with_trainctl.Input(bench, [*job, *augment, f"batch_size={BATCH}", "data.cache=true"])
        cached.rate()  # the first epoch, which fills it
        sides[f"{way} alone"], sides[f"{way} best"] = partial(torchvision, way, 0), partial(torchvision, way, best)
        sides[f"{way} trainctl"], sides[f"{way} cached"] = plain.rate, partial(cached.rate, epochs=10)
    rates = bench.alternate(sides, 5)
    for way in WAYS:
        ours, start = rates[f"{way} trainctl"], f"{way}, {megabytes:.1f} MB files:"
        for peer, workers in (("alone", 0), ("best", best)):
            compared = f"{start} trainctl / `ImageFolder` ({Setup(True, workers)})"
            yield compare(compared, ours, rates[f"{way} {peer}"], "images/s")
        yield compare(f"{start} `data.cache` / without", rates[f"{way} cached"], ours, "images/s")
