"""The range test."""

import json
import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support import runs, toys
from tests.support.commands import cli, job, refused
from trainctl.optim.range_test import RangeTest

JOB = [*job(train=256), "batch_size=256", "optimizer=sgd", "optimizer.momentum=0"]
SHORT = ["--start", "1e-3", "--end", "1000", "--steps", "40"]


@pytest.fixture
def no_matplotlib(monkeypatch):
    for name in ("matplotlib", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)


def test_the_losses_are_those_of_a_hand_written_loop(no_matplotlib):
    more = ["optimizer=decoupled_sgdw", "optimizer.weight_decay=5e-4", "param_groups.head={lr:0.1,scheduler:plateau}"]
    result = cli("find-lr", *JOB, *more, *SHORT, "--json")
    found = json.loads(result.out)
    assert found["rates"] == pytest.approx(np.geomspace(1e-3, 1000, 40)[: len(found["rates"])])
    assert found["suggestion"]["param_groups.head.lr"] == pytest.approx(
        2 * found["suggestion"]["optimizer.lr"], rel=0.05
    )
    assert "No plot was written" in result.err and "[experiments]" in result.err

    torch.manual_seed(0)
    model, (inputs, labels) = toys.mlp(), toys.points(256).tensors
    for rate, loss in list(zip(found["rates"], found["losses"], strict=True))[:20]:
        model.zero_grad()
        value = F.cross_entropy(model(inputs), labels)
        value.backward()
        assert loss == pytest.approx(value.item(), abs=1e-5)
        for name, weight in model.named_parameters():
            weight.data = weight.data * (1 - 5e-4) - rate * (2 if name.startswith("4") else 1) * weight.grad


def test_the_suggestion_trains_well_and_only_the_plot_is_written(project):
    pytest.importorskip("matplotlib")
    cli("fit", *JOB, "output_dir=run")
    before = {path: path.stat().st_mtime_ns for path in project.rglob("*") if "__pycache__" not in path.parts}
    suggested = cli("find-lr", *JOB, "output_dir=run", *SHORT).out.split()
    after = {path: path.stat().st_mtime_ns for path in project.rglob("*") if "__pycache__" not in path.parts}
    assert after.pop(project / "find-lr.png") and after == before
    assert Image.open("find-lr.png").width > 500

    cli("fit", *JOB, *suggested, "max_duration=30ep", "eval_interval=null", "output_dir=tuned")
    assert runs.summary("tuned")["metrics"]["train/loss"] < 0.3


def curve(loss):
    test, noise = RangeTest(), np.random.default_rng(0).normal(0, 0.05, 100)
    for rate, error in zip(np.geomspace(1e-6, 10, 100), noise, strict=True):
        if not test.diverged:
            test.add(rate, loss(math.log10(rate)) + error)
    return test


def test_the_suggestion_is_where_the_loss_falls_fastest():
    test = curve(lambda power: 2 - math.tanh(2 * (power + 3)) + 100 * max(0, power + 1) ** 2)
    assert test.diverged and test.rates[-1] < 1
    assert 5e-4 < test.suggestion() < 2e-3


def test_noise_alone_gives_no_suggestion():
    assert curve(lambda power: 2).suggestion() is None
    assert curve(lambda power: math.nan if power > -5.8 else 2).suggestion() is None


def test_a_range_that_is_too_high_or_too_low_is_pointed_out(no_matplotlib):
    assert "Lower --start" in cli("find-lr", *JOB, "--start", "300", "--end", "1e4", status=1).err
    assert "Raise --end" in cli("find-lr", *JOB, "--start", "1e-3", "--end", "0.1", "--steps", "30").err


@pytest.mark.parametrize(
    "flags",
    [
        ["--start", "0"],
        ["--end", "1e-9"],
        ["--end", "nan"],
        ["--steps", "3"],
        ["--plot", "a.txt"],
        ["--plot", "no/a.png"],
    ],
)
def test_bad_flags_are_refused(flags):
    assert flags[0] in refused("find-lr", *flags)
