"""Small folders and tables for the data tests, whose classes can be told apart at a glance."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"blue": (0, 0, 220), "green": (0, 220, 0), "red": (220, 0, 0)}
QUICK = ["batch_size=8", "max_duration=2ep", "accelerator=cpu", "loader.num_workers=0", "display=none", "logger=[csv]"]
WORDS = {"bad": ["awful", "dull", "poor"], "good": ["great", "fine", "lovely"]}


def picture(path, colour=(0, 0, 0), seed=0, size=(12, 10)):
    noise = np.random.default_rng([seed, *colour]).integers(0, 35, (size[1], size[0], 3))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + colour).astype(np.uint8)).save(path)
    return Path(path)


def class_folders(root, each=10, classes=tuple(COLOURS), seed=0):
    """File `i` of each class is of the subject `s{i % 5}`."""
    for name in classes:
        for index in range(each):
            picture(Path(root, name, f"s{index % 5}_{index}.png"), COLOURS.get(name, (90, 90, 90)), 1000 * seed + index)
    return Path(root).absolute()


def table(path, rows, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)
    return Path(path).absolute()


def reviews(count=60):
    rows = []
    for index in range(count):
        label = ("bad", "good")[index % 2]
        rows.append((f"{'so ' * (index % 4)}{WORDS[label][index % 3]} film, number {index}", label))
    return rows


def ready(module, seed=0, trained=None):
    module.prepare()
    module.setup(seed, trained)
    return module


def batch_of(data, split, draws=None):
    """The whole split, as the model would get it."""
    dataset = data.datasets[split]
    return data.transform(data.collate([dataset[index] for index in range(len(dataset))]), draws)


def names_in(data, split):
    dataset = data.datasets[split]
    return [dataset.samples.names[index] for index in dataset.indices]


def labels_in(data, split):
    return [data.info.classes[index] for index in batch_of(data, split)[1]]
