"""From tar shards of JPEGs to normalised batches against `webdataset`, and memory at ten times the shards."""

import io
import json
import os
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.harness import Bench, Skipped
from benchmarks.rows.photos import photograph
from benchmarks.sides import by_hand, with_trainctl
from benchmarks.table import Line, compare

BATCH, SIDE, CLASSES, SHARDS, MIN_AREA = 32, 224, 8, 8, 0.08
PHOTO_SIZE = (500, 375)  # the usual one in ImageNet


def write(folder: Path, shards: int, samples: int) -> float:
    """Shards of `samples` each, written by the library. Returns the kilobytes of an image."""
    import webdataset

    scenes = []
    for seed in range(CLASSES):
        file = io.BytesIO()
        photograph(seed, PHOTO_SIZE).save(file, "JPEG", quality=92)
        scenes.append(file.getvalue())
    folder.mkdir()
    for shard in range(shards):
        with webdataset.TarWriter(str(folder / f"train-{shard:03}.tar")) as writer:
            for index in range(shard * samples, (shard + 1) * samples):
                image = scenes[index % CLASSES] + index.to_bytes(4, "little")  # a decoder ignores what follows its end
                writer.write({"__key__": f"{index:07}", "jpg": image, "cls": index % CLASSES})
    return sum(map(len, scenes)) / CLASSES / 1e3


def library_rate(bench: Bench, pattern: str, workers: int) -> float:
    """The library's usual pipeline for ImageNet: shuffle the shards and a buffer, decode, crop, flip and normalise."""
    import webdataset

    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIDE, scale=(MIN_AREA, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    samples = webdataset.WebDataset(pattern, shardshuffle=100, empty_check=False).shuffle(1000).decode("pil")
    batches = samples.to_tuple("jpg", "cls").map_tuple(transform, None).batched(BATCH)
    return by_hand.rate(bench, DataLoader(batches, batch_size=None, num_workers=workers, pin_memory=bench.cuda))


def measure(bench: Bench) -> Iterator[Line]:
    if find_spec("webdataset") is None:
        raise Skipped("It needs webdataset, from the bench extra")
    os.environ["TRAINCTL_CACHE"] = str(bench.scratch / "cache")
    folder, samples = bench.scratch / "shards", bench.size(96, quick=4)
    kilobytes = write(folder, 10 * SHARDS, samples)

    def pattern(shards: int) -> str:
        return f"{folder}/train-{{000..{shards - 1:03}}}.tar"

    def job(shards: int) -> list[str]:
        data = ["data=webdataset", f"data.train={pattern(shards)}", "data.val_fraction=0", "data.shuffle_gb=0.02"]
        return [*data, f"batch_size={BATCH}"]

    def peak(shards: int) -> float:
        """Of a first start, which indexes the shards, and a whole epoch, which is read in the training process."""
        more = ["data.image_size=16", "max_duration=1ep", "loader.num_workers=0", f"accelerator={bench.device}"]
        probe = "+callback.probe._target_=benchmarks.scripts.probes.PrintPeaks"
        with bench.folder() as project:
            os.environ["TRAINCTL_CACHE"] = str(project / "cache")
            printed = bench.command(["-m", "trainctl", "fit", *job(shards), *more, probe], project)[1]
        os.environ["TRAINCTL_CACHE"] = str(bench.scratch / "cache")
        return next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))["resident"] / 1e6

    few, many = peak(SHARDS), peak(10 * SHARDS)

    workers = bench.workers(lambda count: 1 / library_rate(bench, pattern(SHARDS), count)).best
    augment = ["data.augment.crop=true", "data.augment.flip=true", f"data.augment.min_area={MIN_AREA}"]
    ours = with_trainctl.Input(
        bench, [*job(SHARDS), *augment, f"data.image_size={SIDE}", f"loader.num_workers={workers}"]
    )
    rates = bench.alternate({"ours": ours.rate, "theirs": partial(library_rate, bench, pattern(SHARDS), workers)}, 5)
    compared = f"random crop, {kilobytes:.0f} kB JPEGs on disk: trainctl / `webdataset`, each with {workers} workers"
    yield compare(compared, rates["ours"], rates["theirs"], "images/s")
    compared = f"{10 * SHARDS} shards / {SHARDS}, of {samples} images each, peak resident memory"
    yield compare(compared, [many], [few], "MB")
