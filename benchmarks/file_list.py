"""CPU time and memory to open a folder and a table of images, at two sizes.

    python benchmarks/file_list.py [--files 60000 600000]

The files are hard links to one small image. Each figure comes from a process of its own. `worker` is the memory that
a forked process makes its own by looking up every path and label, which is what a loader worker does in an epoch.
"""

import argparse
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
    with (root / "labels.csv").open("w") as table:
        table.write("image,label\n")
        for index in range(files):
            label, number = f"class_{index // PER_CLASS:04}", index % PER_CLASS
            name = f"images/{label}/IMG_{index:08}.jpg"
            if number == 0:
                first = root / name
                first.parent.mkdir(parents=True)
                Image.new("RGB", (8, 8)).save(first)
            else:
                os.link(first, root / name)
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
    parser.add_argument("--files", type=int, nargs=2, default=[60_000, 600_000])
    counts, figures = parser.parse_args().files, {"image_folder": [], "image_table": []}
    log.setLevel("WARNING")
    for files in counts:
        with tempfile.TemporaryDirectory() as scratch:
            make(Path(scratch), files)
            for kind, rows in figures.items():
                rows.append(forked(start, kind, Path(scratch)))

    print(f"{'data':14}{'files':>9}{'CPU s':>9}{'peak MB':>9}{'worker MB':>11}")
    for kind, (small, large) in figures.items():
        for files, (seconds, peak, worker) in zip(counts, (small, large), strict=True):
            print(f"{kind:14}{files:9,}{seconds:9.2f}{peak:9.1f}{worker:11.1f}")
        print(f"{'  ratio':14}{counts[1] / counts[0]:9.1f}{large[0] / small[0]:9.1f}{large[1] / small[1]:9.1f}")


if __name__ == "__main__":
    main()
