"""Shards that the `webdataset` library writes, and ways to read them."""

import io
import os
import re
from contextlib import closing
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from trainctl.core.settings import Loading, Settings
from trainctl.data import WebDataset
from trainctl.distributed.strategy import Strategy
from trainctl.loading.loaders import DataLoaders

UNEVEN = (23, 1, 40, 0, 17, 39)
SHARDS = "shards/train-{000..005}.tar"
WINDOW_GB = 16e-6  # about a seventh of the images in `UNEVEN`
JOB = [
    *("data=webdataset", "data.image_size=8", "batch_size=16", "max_duration=2ep", "log_interval=1ba"),
    *("accelerator=cpu", "loader.num_workers=0", f"data.shuffle_gb={WINDOW_GB}"),
]


def picture(number, kind="PNG"):
    """Noise, whose first pixel holds the number."""
    pixels = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
    pixels[0, 0, :2] = divmod(number, 256)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def write_shard(path, samples):
    webdataset = pytest.importorskip("webdataset")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for sample in samples:
            writer.write(sample)


def write_shards(sizes=UNEVEN, name="shards/train-{:03}.tar", first=0, label=lambda number: number % 3, key="png"):
    for shard, size in enumerate(sizes):
        kind = "PNG" if key == "png" else "JPEG"
        samples = ({"__key__": f"{n:05}", key: picture(n, kind), "cls": label(n)} for n in range(first, first + size))
        write_shard(name.format(shard), samples)
        first += size


def load(train=SHARDS, **options):
    defaults = {"val_fraction": 0, "shuffle_gb": WINDOW_GB, "image_size": 16, "pixel_range": (0, 255)}
    data = WebDataset(train=train, **defaults | options)
    data.setup(0)
    return data


def epochs(data, count=1, offset=0, rank=0, ranks=1, **loader):
    """For each epoch, the number and the class of each image that one rank gets, from `offset` of the first."""
    strategy = Strategy(torch.device("cpu"))
    strategy.rank, strategy.size = rank, ranks
    settings = Settings(batch_size=12, loader=Loading(**{"num_workers": 0} | loader))
    seen = [[] for _ in range(count)]
    with closing(DataLoaders(data, settings, strategy)) as loaders:
        clock = loaders.clock(False)
        while clock.offset < offset:
            clock.advance(12)
        for local in loaders.training(clock):
            images, targets = local.batch
            numbers = images[:, 0, 0, 0].long() * 256 + images[:, 1, 0, 0]
            seen[clock.epoch] += zip(numbers.tolist(), [data.info.classes[each] for each in targets], strict=True)
            clock.advance(local.total)
            if clock.epoch == count:
                break
    return seen


def cached_pieces():
    return list(Path(os.environ["TRAINCTL_CACHE"], "shards/pieces").glob("*"))


class Handler(SimpleHTTPRequestHandler):
    """Python's file server, with ranges unless `server.ranges` is off, and no dates unless `server.dates` is on.

    It notes each body's size in `server.sent`. Each of `server.failures` spoils one request: a status, "cut" or "flip".
    """

    def do_HEAD(self):
        if self.server.failures:
            self.send_error(self.server.failures.pop())
        else:
            super().do_HEAD()

    def do_GET(self):
        failure = self.server.failures.pop() if self.server.failures else None
        path = Path(self.translate_path(self.path))
        if isinstance(failure, int):
            return self.send_error(failure)
        if not path.is_file():
            return super().do_GET()
        body = path.read_bytes()
        span = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = body[int(span[1]) : int(span[2]) + 1] if span else body
        self.server.sent.append(len(body))
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write({"cut": body[:-9], "flip": body[::-1]}.get(failure, body))

    def send_header(self, name, value):
        if self.server.dates or name != "Last-Modified":
            super().send_header(name, value)

    def log_message(self, *arguments):
        pass
