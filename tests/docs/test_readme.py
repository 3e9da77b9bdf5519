"""The README's commands, run in its order on a few pictures and for two steps."""

import re
import urllib.request
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.shards.support import write_shards
from tests.support import manual, runs
from tests.support.commands import cli
from tests.support.processes import Process
from tests.support.tables import rows, spans
from trainctl.config.compose import compose
from trainctl.config.groups import TARGET

RECIPES_TO_RUN = ("finetune_images", "cifar10_resnet50")  # the others are validated, and trained by their own tests
SHORT = ["max_duration=2ba", "batch_size=4", "eval_interval=null", "debug.limit_val_batches=1", "accelerator=cpu"]


def pictures(folder, count):
    folder.mkdir(parents=True)
    rng = np.random.default_rng(list(str(folder.parts[-2:]).encode()))
    for index in range(count):
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(folder / f"{index}.png")


def shortened(arguments):
    """The same job, with nothing to download and on at most two ranks."""
    typed = [word for word in arguments if "=" in word]
    config = compose([word if "[" in word else word.partition(",")[0] for word in typed]).config
    data, swept = config["data"][TARGET].rpartition(".")[2], {word.partition("=")[0] for word in typed if "," in word}
    assert data in ("FashionSample", "ImageFolder", "CIFAR10", "WebDataset"), f"this test has no stand-in for {data}"
    short = SHORT + ["data.root=cifar"] * (data == "CIFAR10") + ["devices=2"] * (config["devices"] != 1)
    short += ["model.pretrained=false", "data.image_size=32"] * bool(config["model"].get("pretrained"))
    short += ["model.name=resnet18"] * (config["model"].get("name") == "resnet50")
    return [*arguments, *(word for word in short if word.partition("=")[0] not in swept)]


def serve(arguments):
    server = Process(*arguments, "--port", "0")
    server.until(lambda: re.search(r"http://127\.0\.0\.1:\d+", server._out.read_text()))
    address = re.search(r"http://127\.0\.0\.1:\d+", server._out.read_text())[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, timeout=120) as page:
        assert b"<html" in page.read()
    server.end()


@pytest.mark.slow
def test_the_readmes_commands_run(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("cat", "dog"):
        for folder in ("photos", "cifar/train", "cifar/test"):
            pictures(project / folder / name, 8)
    pictures(project / "new_photos", 3)
    write_shards([12, 12])

    ran = set()
    for _, cell in rows(manual.prose("README.md"), "Job"):
        (line,) = spans(cell)
        if (recipe := re.search(r"\+recipe=(\w+)", line)) and recipe[1] not in RECIPES_TO_RUN:
            continue
        for name, *arguments in manual.in_line(line):
            assert not re.search(r"://|share|host", " ".join(arguments)), f"this would leave the machine: {line}"
            if name == "serve":
                serve([name, *arguments])
            else:
                cli(name, *(shortened(arguments) if name in ("fit", "check", "find-lr") else arguments))
            outputs = [word for flag, word in pairwise(arguments) if flag in ("-o", "--output")]
            assert all(Path(output).stat().st_size for output in outputs), line
            ran.add(name)

    assert {"fit", "resume", "predict", "export", "serve"} <= ran
    made = [path.parent for path in project.rglob("metrics.csv") if "checkpoints" not in path.parts]
    assert made and all(runs.summary(run)["status"] == "finished" for run in made)
