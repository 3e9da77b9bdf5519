"""Runs that an earlier release wrote. `unbroken.json` has the scores that it reached without being stopped."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.commands import cli


@pytest.fixture(params=["format-1", "format-2"])
def old(request):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / request.param, "run")


def test_it_resumes_to_the_ending_that_it_would_have_had(old):
    assert "changed" not in cli("resume", old).err.replace("changed toys.py", "")
    expected = json.loads(Path(old, "unbroken.json").read_text())
    metrics = runs.summary(old)["metrics"]
    for name in ("train/loss", "lr", "val/accuracy"):
        assert metrics[name] == pytest.approx(expected[name], abs=1e-5)
    # The gradient of a bias before BatchNorm is rounding noise, which Adam amplifies and which differs by processor.
    assert metrics["val/loss"] == pytest.approx(expected["val/loss"], abs=5e-3)
    assert list(runs.column(old, "train/loss")) == [2, 3, 4, 6, 8, 9]


def test_it_gets_the_score_that_it_recorded(old):
    scores = json.loads(cli("eval", old, "--split", "val", "--json").out)
    assert scores["val/loss"] == pytest.approx(runs.summary(old)["best"]["value"], abs=1e-5)
