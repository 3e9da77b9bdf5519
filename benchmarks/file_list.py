"""CPU time and memory to open a folder and a table of images, at two sizes.

    python benchmarks/file_list.py [--files 20000 200000]

The files are one small image, each with other bytes behind it. The first start hashes them, and the other figures are
of a later one. Each start has a process of its own. `worker` is the memory that a forked process makes its own by
looking up every path and label, which is what a loader worker does in an epoch.
"""

import argparse
import io
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from trainctl.data import ImageFolder, ImageTable
from trainctl.utils.messages import log

PER_CLASS = 600
MB = 1e6


def make(root: Path, files: int) -> None:
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "JPEG")
    with (root / "labels.csv").open("w") as table:
        table.write("image,label\n")
        for index in range(files):
            label, number = f"class_{index // PER_CLASS:04}", index % PER_CLASS
            name = f"images/{label}/IMG_{index:08}.jpg"
            if number == 0:
                (root / name).parent.mkdir(parents=True)
            (root / name).write_bytes(image.getvalue() + index.to_bytes(4))
            table.write(f"{name},{label}\n")


def forked(function, *arguments) -> list[float]:
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, " ".join(map(str, function(*arguments))).encode())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(writer)
    with os.fdopen(reader) as answer:
        return [float(figure) for figure in answer.read().split()]


def start(kind: str, root: Path) -> list[float]:
    data = ImageFolder(root=root / "images") if kind == "image_folder" else ImageTable(train=root / "labels.csv")
    before, began = psutil.Process().memory_info().rss, time.process_time()
    data.setup(0)
    seconds = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [seconds, (peak - before) / MB, *forked(look_up_all, data.datasets["train"])]


def look_up_all(split) -> list[float]:
    before = psutil.Process().memory_full_info().uss
    for position in range(len(split)):
        _ = split.samples.files[int(split.indices[position])], split.encoded[position]
    return [(psutil.Process().memory_full_info().uss - before) / MB]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, nargs=2, default=[20_000, 200_000])
    counts, figures = parser.parse_args().files, {"image_folder": [], "image_table": []}
    log.setLevel("WARNING")
    for files in counts:
        with tempfile.TemporaryDirectory() as scratch:
            make(Path(scratch), files)
            os.environ["TRAINCTL_CACHE"] = str(Path(scratch, "cache"))
            for kind, rows in figures.items():
                first_seconds, *_ = forked(start, kind, Path(scratch))
                rows.append([first_seconds, *forked(start, kind, Path(scratch))])

    print(f"{'data':14}{'files':>9}{'first CPU s':>13}{'CPU s':>9}{'peak MB':>9}{'worker MB':>11}")
    for kind, rows in figures.items():
        for files, (first_seconds, seconds, peak, worker) in zip(counts, rows, strict=True):
            print(f"{kind:14}{files:9,}{first_seconds:13.2f}{seconds:9.2f}{peak:9.1f}{worker:11.1f}")


if __name__ == "__main__":
    main()
