"""Runs on shards, through the commands."""

import csv
import json
from pathlib import Path

import pytest
import torch

from tests.shards.support import JOB, SHARDS, picture, write_shard, write_shards
from tests.support import runs
from tests.support.commands import cli, refused, sabotage
from tests.support.processes import spawn
from trainctl.cli.jobs import checked_config

SMALL = (9, 1, 20, 0, 7, 11)


@pytest.mark.slow
def test_a_run_on_shards_is_evaluated_predicts_and_exports():
    write_shards(SMALL)
    write_shards((6,), "other/{}.tar", first=500)
    job = [*JOB, f"data.train={SHARDS}", "data.classes=[cat,dog,eel]", "data.val_fraction=0.25", "data.test=other"]
    assert "48 samples in 5 shards" in cli("check", *job).out
    cli("fit", *job, "output_dir=run")
    scores = json.loads(cli("eval", "run", "--json").out)
    assert scores["val/accuracy"] == pytest.approx(runs.summary("run")["metrics"]["val/accuracy"])

    Path("shards").rename("moved")
    assert json.loads(cli("eval", "run", "--json", "data.train=moved/train-{000..005}.tar").out) == scores
    for number in range(500, 506):
        folder = Path("photos", ["cat", "dog", "eel"][number % 3])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(picture(number))
    of_shards = json.loads(cli("eval", "run", "--json", "data.val=other/{0..0}.tar").out)
    of_folders = json.loads(cli("eval", "run", "--json", "data=image_folder", "data.root=photos").out)
    assert of_shards["val/loss"] == pytest.approx(of_folders["val/loss"])

    cli("predict", "run", "--split", "test", "--output", "split.csv")
    cli("predict", "run", "photos/eel/500.png", "--output", "file.csv")
    split, file = (list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("split.csv", "file.csv"))
    assert [row["input"] for row in split] == [f"0.tar/{number:05}.png" for number in range(500, 506)]
    assert split[0]["prediction"] == file[0]["prediction"]
    cli("export", "run", "--output", "model.pt2")
    assert torch.export.load("model.pt2").module()(torch.zeros(2, 3, 8, 8)).shape == (2, 3)


def test_a_resume_notices_changed_shards_and_follows_moved_ones(web):
    write_shards(SMALL)
    cli("fit", *JOB, "data.train=shards", *sabotage("SIGTERM", 2), "output_dir=run", status=143)
    write_shards(SMALL, label=lambda number: number % 3 if number != 12 else 1)
    assert "The data has changed" in refused("resume", "run")
    write_shards((8, 2, 20, 0, 7, 11))
    assert "The data has changed" in refused("resume", "run")  # the same samples, which would come in another order
    write_shards(SMALL)
    assert "Resuming from" in cli("resume", "run", f"data.train={web.url}/{SHARDS}").err


def test_check_names_an_image_that_cannot_be_decoded():
    write_shards((4, 4))
    write_shard("shards/train-002.tar", [{"__key__": "bad", "jpg": b"no image", "cls": 0}])
    assert f"bad.jpg in {Path.cwd()}/shards/train-002.tar: it is damaged" in refused("check", *JOB, "data.train=shards")


def test_a_recipe_for_class_folders_keeps_its_image_options():
    folders = checked_config(["recipe=finetune_images", "data.root=."])["data"]
    shards = checked_config(["recipe=finetune_images", "data=webdataset", f"data.train={SHARDS}"])["data"]
    assert shards["train"] == f"{Path.cwd()}/{SHARDS}"
    assert all(shards[key] == value for key, value in folders.items() if key not in ("_target_", "root"))


@pytest.mark.slow
def test_two_ranks_that_share_a_small_cache_are_killed_and_resume_exactly(web, monkeypatch):
    write_shards(SMALL)
    monkeypatch.setenv("TRAINCTL_SHARD_CACHE_GB", "33e-6")
    job = ["fit", *JOB, "devices=2", "checkpoint.interval=1ba", "data.augment.crop=true"]
    spawn(*job, f"data.train={SHARDS}", "output_dir=whole")
    remote = [f"data.train={web.url}/{SHARDS}", "loader.num_workers=1", *sabotage("SIGKILL", 5)]
    assert spawn(*job, *remote, "output_dir=run", status=None).status != 0
    assert "Resuming from" in spawn("resume", "run").err
    runs.assert_same_ending("run", "whole")
