from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.making import class_folders, picture, reviews, table
from tests.support.commands import cli, job, refused

CHECK = ["check", "data=image_folder", "data.root=photos"]


def test_counts_and_a_picture_in_true_colours():
    class_folders("photos", 10, ["blue", "red"])
    out = cli(*CHECK, "data.augment=true", "data.fold=all").out
    assert ["red", "8", "2"] in [line.split() for line in out.splitlines()]
    assert "trainctl-check.png" in out
    red, green, blue = np.array(Image.open("trainctl-check.png"))[10:120, 10:120].mean((0, 1))
    assert green < 40 and min(red, blue) < 40 and max(red, blue) > 220
    assert not Path("runs").exists()


def test_every_damaged_file_is_listed():
    class_folders("photos/train")
    class_folders("photos/test", 2)
    broken = [*Path("photos/train/red").iterdir(), Path("photos/test/blue/s0_0.png")]
    for path in broken:
        path.write_bytes(path.read_bytes()[:70])
    result = cli(*CHECK, status=2)
    assert "Damaged images (11)" in result.err and all(str(path) in result.err for path in broken)
    assert "green" in result.out
    assert cli(*CHECK, "data.skip_damaged=true").out.count("left out:") == 11


def test_the_picture_replaces_only_its_own_kind():
    class_folders("photos", 2)
    mine = picture("trainctl-check.png").read_bytes()
    assert "trainctl-check-2.png" in cli(*CHECK).out
    assert "trainctl-check-2.png" in cli(*CHECK).out
    assert "Choose another --picture" in refused(*CHECK, "--picture", "trainctl-check.png")
    assert Path("trainctl-check.png").read_bytes() == mine
    cli(*CHECK, "--picture", "look/here.png")
    assert Image.open("look/here.png").width > 128


def test_a_pretrained_model_is_not_built(monkeypatch):
    pytest.importorskip("timm")
    from trainctl.config import build

    class_folders("photos", 2)
    monkeypatch.delattr(build, "build_model")
    assert "3x160x160" in cli("check", "+recipe=finetune_images", "data.root=photos").out


def test_other_kinds_of_data():
    table("t.csv", [("text", "label"), *reviews(8)])
    out = cli("check", "data=text_table", "data.train=t.csv", "data.val=t.csv", "data.max_length=7").out
    assert "2 cut at data.max_length=7" in out
    assert "total" in cli("check", *job()).out
    assert not Path("trainctl-check.png").exists()
    assert "Ankle boot" in cli("check").out
    assert Path("trainctl-check.png").exists()
