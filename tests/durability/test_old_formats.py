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


@pytest.mark.parametrize("name", ["format-1-sharded", "format-2-sharded"])
@pytest.mark.parametrize("layout", [["devices=1", "strategy=auto"], pytest.param([], marks=pytest.mark.slow)])
def test_a_sharded_run_scores_and_resumes_in_one_process_and_on_its_ranks(name, layout):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / name, "run")
    best = runs.summary("run")["best"]
    assert json.loads(cli("eval", "run", "--json").out)[best["metric"]] == pytest.approx(best["value"])
    cli("resume", "run", *layout)
    expected = json.loads(Path("run/unbroken.json").read_text())
    assert runs.summary("run")["metrics"]["val/loss"] == pytest.approx(expected["val/loss"], abs=1e-5)


@pytest.fixture
def old_table():
    """A run in format 1 that drew its hold-out by seed and position. Its table lies beside it."""
    fixture = Path(__file__).parents[1] / "fixtures" / "format-1-table"
    shutil.copy(fixture / "table.csv", ".")
    return shutil.copytree(fixture, "run"), f"data.train={Path('table.csv').absolute()}"


def test_format_1_keeps_its_hold_out_also_once_it_is_saved_in_format_2(old_table):
    run, moved = old_table
    expected = json.loads(Path(run, "unbroken.json").read_text())
    cli("resume", run, moved)
    assert runs.summary(run)["metrics"] == pytest.approx(expected, abs=1e-5)
    held = Path(run, "holdout.csv").read_text()
    assert json.loads(cli("eval", run, "--json").out)["val/loss"] == pytest.approx(runs.summary(run)["best"]["value"])
    cli("resume", run, "max_duration=6ba")
    assert Path(run, "holdout.csv").read_text() == held


def test_format_1_whose_table_reads_differently_names_the_ways_on_and_still_predicts(old_table):
    run, moved = old_table
    Path("table.csv").write_text(Path("table.csv").read_text().replace("film", "fïlm", 1))
    message = cli("resume", run, moved, status=2).err
    assert "data.encoding" in message and "load_weights" in message
    assert cli("predict", run, "word1 film").out.startswith("input,prediction")
