"""CIFAR-10 for both sides, as files in the layout of its binary archive, so that neither has images to decode."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

from benchmarks.harness import Bench

FILES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


def write(bench: Bench, train: int = 50_000, test: int = 10_000) -> Path:
    """That many images of `--cifar10`, or else random pixels, which take the same work."""
    random, folder = np.random.default_rng(0), bench.scratch / f"cifar-{train}-{test}"
    if bench.cifar10:
        *splits, classes = _real(bench.cifar10)
    else:
        splits = [(random.integers(0, 256, (n, 32, 32, 3), np.uint8), np.arange(n) % 10) for n in (train, test)]
        classes = list("0123456789")
    folder.mkdir(exist_ok=True)
    (folder / "batches.meta.txt").write_text("\n".join(classes))
    for (images, labels), count, names in zip(splits, (train, test), FILES.values(), strict=True):
        kept = np.sort(random.permutation(len(labels))[:count])
        planes = images[kept].transpose(0, 3, 1, 2).reshape(len(kept), -1)
        records = np.column_stack([labels[kept].astype(np.uint8), planes])
        for name, part in zip(names, np.array_split(records, len(names)), strict=True):
            part.tofile(folder / name)
    return folder


@cache
def _real(root: Path) -> tuple:
    from trainctl.data import CIFAR10

    return CIFAR10(root).read()  # only `prepare` downloads


class PillowCifar(Dataset):
    """What `torchvision.datasets.CIFAR10` does with the usual transforms. That class takes only the official files."""

    def __init__(self, folder: Path, split: str) -> None:
        records = np.concatenate([np.fromfile(folder / name, np.uint8) for name in FILES[split]]).reshape(-1, 3073)
        self.labels = records[:, 0].tolist()
        self.images = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()] * (split == "train")
        self.transform = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]
