"""Small data as users have it, and readers for what the commands print."""

import csv
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.commands import cli

COLOURS = {"blue": (30, 40, 200), "green": (30, 190, 50), "red": (210, 40, 30)}
WORDS = {"bad": ["dull", "awful", "slow"], "good": ["warm", "funny", "great"]}
QUICK = ("batch_size=8", "max_duration=8ep", "eval_interval=4ep", "optimizer.lr=0.02", "accelerator=cpu")
QUIET = ("loader.num_workers=0", "logger=[csv]", "display=none")


def photo(path, colour, seed=0, size=(28, 20)):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((np.array(COLOURS[colour]) + noise).clip(0, 255).astype(np.uint8)).save(path)
    return str(path)


def photos(root, each, colours=COLOURS, seed=0):
    """Class folders. Returns the colour of each path."""
    return {
        photo(Path(root, colour, f"{index}.png"), colour, seed + index): colour
        for colour in colours
        for index in range(each)
    }


def reviews(count, seed=0):
    rng, labels = np.random.default_rng(seed), [list(WORDS)[index % 2] for index in range(count)]
    return [("the film is " + " ".join(rng.choice(WORDS[label], rng.integers(1, 4))), label) for label in labels]


def table(path, rows, **options):
    with Path(path).open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        csv.writer(file, **options).writerows(rows)
    return str(path)


def fit(*arguments):
    cli("fit", *QUICK, *QUIET, "output_dir=run", *arguments)


def parsed(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def predicted(*arguments):
    return parsed(cli("predict", *arguments).out)


def labels(*arguments):
    return [row["prediction"] for row in predicted(*arguments)]


def scores(*arguments):
    return json.loads(cli("eval", *arguments, "--json").out)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
