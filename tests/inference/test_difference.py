"""`compare` on two runs, and on runs of unrelated data."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.inference.samples import fit, reviews, table
from tests.support.commands import cli
from trainctl.reports.difference import _bootstrap

OWN = """
import torch

class Points(torch.utils.data.Dataset):
    def __init__(self, size=30):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index / 10, 1.0]), index % 2
"""


def trained(name, *overrides, train="train.csv"):
    fit("data=text_table", f"data.train={train}", "model=small_text", *overrides, f"output_dir={name}")


def compared(*runs):
    return json.loads(cli("compare", *runs, "--json").out)


def correct(run):
    cli("eval", run, "--samples", "rows.jsonl")
    return {row["input"]: row["label"] == row["prediction"] for row in map(json.loads, Path("rows.jsonl").open())}


@pytest.fixture(autouse=True)
def tables():
    table("train.csv", [("text", "label"), *reviews(40)])
    val = [(f"{text} {number}", label) for number, (text, label) in enumerate(reviews(60, seed=1))]
    table("val.csv", [("text", "label"), *val])
    table("reordered.csv", [("text", "label"), *val[::-1]])


def test_the_bootstrap_is_that_of_resampling_pairs():
    rng = np.random.default_rng(1)
    counts = rng.integers(1, 9, 80)
    first = counts * rng.normal(2, 1, 80)
    second = first + counts * rng.normal(0.02, 0.1, 80)
    drawn = rng.integers(80, size=(20_000, 80))
    expected = np.percentile((first - second)[drawn].sum(1) / counts[drawn].sum(1), [2.5, 97.5])
    scores = ({"samples": 80, "totals": totals, "counts": counts} for totals in (first, second))
    assert _bootstrap(*scores) == pytest.approx(tuple(expected), abs=0.002)


@pytest.mark.slow
def test_a_trained_run_beats_an_untrained_one_by_more_than_chance():
    trained("good", "data.val=val.csv")
    trained("poor", "data.val=reordered.csv", "optimizer.lr=0", "max_duration=1ba")
    difference = compared("poor", "good")["difference"]
    good, poor = correct("good"), correct("poor")
    gains = np.array([good[text] - poor[text] for text in good])
    radius = 1.96 * gains.std() / math.sqrt(60)
    assert difference["runs"] == ["good", "poor"] and difference["exceeds_chance"]
    assert difference["value"] == pytest.approx(gains.mean()) and difference["method"] == "paired bootstrap"
    assert difference["interval"] == pytest.approx([gains.mean() - radius, gains.mean() + radius], abs=0.025)


@pytest.mark.slow
def test_equal_models_differ_by_nothing_in_f1_however_their_files_are_ordered():
    weak = ["max_duration=1ba", "optimizer.lr=0", "task.metrics=[f1]", "monitor.metric=val/f1"]
    trained("a", "data.val=val.csv", *weak)
    trained("b", "data.val=reordered.csv", *weak)
    out = " ".join(cli("compare", "a", "b").out.split())
    assert "no more than chance: 0.0000 in val/f1, with a 95% interval of 0.0000 to 0.0000 (paired jackknife" in out
    Path("val.csv").unlink()
    result = cli("compare", "a", "b")
    assert "a cannot be tested" in result.err and "val.csv" in result.err and "rank" in result.out


def test_runs_on_unrelated_data_are_ranked_apart_and_folds_together():
    table("other.csv", [("text", "label"), *reviews(40, seed=5)])
    quick = "max_duration=1ba"
    trained("runs/fold0", "data.fold=0", quick)
    trained("runs/fold1", "data.fold=1", quick)
    trained("runs/other", quick, train="other.csv")
    shutil.copy("train.csv", "moved.csv")
    trained("runs/moved", quick, train="moved.csv")
    data = {Path(run["run"]).name: run["data"] for run in compared("runs")["runs"]}
    assert data["fold0"] == data["fold1"] == data["moved"] != data["other"]
    out = cli("compare", "runs", "--html", "page.html").out
    assert sorted(line.split()[0] for line in out.splitlines()[1:5]) == ["1", "1", "2", "3"]
    assert "different data" in out and "No winner" in Path("page.html").read_text()
    assert "their validation samples differ" in cli("compare", "runs/fold0", "runs/fold1").err


def test_datasets_of_ones_own_and_partial_scores_are_told_apart():
    Path("own.py").write_text(OWN)
    base = ["data=torch_dataset", "data.train._target_=own.Points", "data.val._target_=own.Points", "max_duration=1ba"]
    base += ["model._target_=torch.nn.Linear", "+model.in_features=2", "+model.out_features=2"]
    variants = {
        "plain": [],
        "more_training": ["+data.train.size=60"],
        "other_val": ["+data.val.size=50"],
        "part": ["debug.limit_val_batches=1"],
    }
    for name, overrides in variants.items():
        fit(*base, *overrides, f"output_dir=runs/{name}")
    data = {Path(run["run"]).name: run["data"] for run in compared("runs")["runs"]}
    assert data["plain"] == data["more_training"] and len(set(data.values())) == 3
