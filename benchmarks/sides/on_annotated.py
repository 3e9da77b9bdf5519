"""Steps of the recipes for masks and boxes, against the same model in a tuned loop with torchvision's transforms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from benchmarks.harness import Bench, Stopwatch
from benchmarks.sides import with_trainctl
from benchmarks.sides.workload import half_precision
from benchmarks.table import Line, compare
from trainctl.runtime.allocator import keeping_memory


@dataclass(frozen=True)
class Annotated:
    """One job, as overrides for trainctl and as parts for the loop."""

    overrides: Sequence[str]
    model: Callable[[], nn.Module]
    dataset: Dataset
    collate: Callable[[list[Any]], Any] | None
    loss: Callable[[nn.Module, Any, str], torch.Tensor]
    """Of the model, a batch on the CPU, and the device."""
    batch: int


def scene(number: int, size: tuple[int, int], objects: int, classes: int) -> tuple[Image.Image, Image.Image, list]:
    """Draw discs on grain. Returns the photo, its mask, and a class from 1 and four corners for each disc."""
    rng = np.random.default_rng(number)
    photo = Image.fromarray(rng.integers(140, 170, (size[1], size[0], 3), dtype=np.uint8))
    mask = Image.new("L", size)
    discs = []
    for index in range(objects):
        label = 1 + index % classes
        side = int(rng.integers(size[0] // 12, size[0] // 4))
        left, top = (int(rng.integers(length - side)) for length in size)
        corners = (left, top, left + side, top + side)
        ImageDraw.Draw(photo).ellipse(corners, (label * 97 % 256, label * 57 % 256, label * 23 % 256))
        ImageDraw.Draw(mask).ellipse(corners, label)
        discs.append((label, *corners))
    return photo, mask, discs


def augmentation(frame: tuple[int, int], zoom: tuple[float, float], color: float, fill: Any) -> list[v2.Transform]:
    """The recipes' zoom, crop, flip and colours, for a frame of (height, width)."""
    return [
        v2.ScaleJitter(frame, zoom),
        v2.RandomCrop(frame, pad_if_needed=True, fill=fill),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(color, color, color),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
    ]


def measure(bench: Bench, job: Annotated) -> Iterator[Line]:
    warmup = bench.size(3, quick=1, cuda=20)
    steps = bench.size(20, quick=1, cuda=100)
    workers = bench.workers(lambda number: _by_hand(bench, job, number, warmup, steps // 2)).best

    def ours() -> float:
        watch = Stopwatch(bench, warmup, steps)
        fixed = ["model.pretrained=false", "data.val_fraction=0", "eval_interval=null", f"batch_size={job.batch}"]
        with_trainctl.fit(
            bench, [*job.overrides, *fixed, f"max_duration={warmup + steps}ba"], with_trainctl.Ticks(watch)
        )
        return watch.seconds

    found = bench.alternate({"ours": ours, "theirs": partial(_by_hand, bench, job, workers, warmup, steps)}, 7)
    rates = {side: [job.batch * steps / seconds for seconds in times] for side, times in found.items()}
    compared = f"trainctl / tuned hand-written ({workers} worker{'s' * (workers != 1)})"
    yield compare(compared, rates["ours"], rates["theirs"], "images/s")


def _by_hand(bench: Bench, job: Annotated, workers: int, warmup: int, steps: int) -> float:
    """Channels-last, a fused optimizer, lasting workers and trainctl's malloc settings. It never reads the loss."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = bench.cuda
    model = job.model().to(bench.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": bench.cuda}
    loader = DataLoader(job.dataset, job.batch, shuffle=True, collate_fn=job.collate, drop_last=True, **options)
    batches = (batch for _ in count() for batch in loader)
    half = half_precision(bench)
    scaler = torch.amp.GradScaler(enabled=half is torch.float16)
    watch = Stopwatch(bench, warmup, steps)
    with nullcontext() if bench.cuda else keeping_memory():
        for _ in range(warmup + steps):
            optimizer.zero_grad()
            with torch.autocast("cuda", half) if half else nullcontext():
                loss = job.loss(model, next(batches), bench.device)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            watch.tick()
    return watch.seconds
