"""`data.fold=all`."""

import statistics
from pathlib import Path

import pytest
from PIL import Image

from tests.support import runs
from tests.support.commands import cli, refused
from tests.sweeps.sweep_support import printed_command, results

JOB = [
    *("data=image_folder", "data.root=faces", "data.image_size=16", "model._target_=toys.convnet", "+model.outputs=2"),
    *("max_duration=1ep", "logger=[csv]", "monitor.metric=val/loss", "accelerator=cpu", "loader.num_workers=0"),
]


def make_faces():
    for shade, label in enumerate(("happy", "sad")):
        Path("faces", label).mkdir(parents=True)
        for number in range(6):
            subject = ("ann", "bob", "cy")[number % 3]
            Image.new("RGB", (16, 16), (200 * shade, 40 * number, 0)).save(f"faces/{label}/{subject}_{number}.png")


@pytest.mark.slow
def test_leave_one_subject_out_needs_no_flag_and_ends_in_each_score_and_their_mean():
    make_faces()
    groups = ["data.folds=groups", "data.group_pattern='([a-z]+)_'"]
    done = cli("fit", *JOB, *groups, "data.fold=all", "output_dir=sweep")
    assert sorted((row["data.fold"], row["held_out"]) for row in results()) == [("0", "ann"), ("1", "bob"), ("2", "cy")]
    scores = [runs.summary(f"sweep/trial-00{fold}")["best"]["value"] for fold in range(3)]
    assert len(set(scores)) == 3 and all(f"{score:.4f}" in done.out for score in scores)
    assert f"val/loss {statistics.mean(scores):.4f} ± {statistics.stdev(scores):.4f}\n" in done.out
    assert "of which 3 had finished" in cli(*printed_command(done.out, "repeat"), "output_dir=sweep").err


@pytest.mark.slow
def test_a_recipe_can_ask_for_all_folds_of_each_swept_value():
    make_faces()
    Path("recipes").mkdir()
    Path("recipes/folds.yaml").write_text("defaults: [{override /data: image_folder}]\ndata: {fold: all, folds: 2}")
    cli("fit", "-m", "+recipe=folds", *JOB, "optimizer.lr=0.1,0.01", "output_dir=sweep")
    points = sorted((row["optimizer.lr"], row["data.fold"]) for row in results())
    assert points == [("0.01", "0"), ("0.01", "1"), ("0.1", "0"), ("0.1", "1")]
    assert "only luck" in refused("tune", "+recipe=folds", *JOB, "optimizer.lr=0.1,0.01")
    assert "data.fold" in refused("fit", "data.fold=all")
