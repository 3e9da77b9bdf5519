"""Sweep folders that an earlier release wrote, or that came from a stranger."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import runs
from tests.support.commands import cli, refused
from tests.sweeps.sweep_support import results, statuses
from trainctl.storage.sweep import SweepRecord, Trial, read_record


@pytest.fixture(params=["sweeps-format-1", "sweeps-format-2"])
def old(request):
    return lambda kind: shutil.copytree(Path(__file__).parents[1] / "fixtures" / request.param / kind, "sweep")


def edit_record(change):
    record = json.loads(Path("sweep/sweep.json").read_text())
    change(record)
    Path("sweep/sweep.json").write_text(json.dumps(record))


def test_an_old_grid_is_read_and_only_its_failed_trial_runs_again(old):
    old("grid"), Path("sabotaged").touch()
    listed = json.loads(cli("compare", "sweep", "--json").out)["runs"]
    assert [(run["status"], run["config"]) for run in listed] == [
        ("finished", {"optimizer.lr": 0.01}),
        ("failed", {"optimizer.lr": 0.1}),
    ]
    cli("resume", "sweep")
    assert statuses() == ["finished"] * 2
    assert runs.checkpoints("sweep/trial-000") and not runs.checkpoints("sweep/trial-001")


def test_an_old_grids_command_finds_its_trials_although_their_data_has_gained_keys(old):
    old("grid"), Path("sabotaged").touch()
    typed = json.loads(Path("sweep/sweep.json").read_text())["trials"][0]["overrides"]
    cli("fit", "-m", *typed, "optimizer.lr=0.01,0.1", "output_dir=sweep")
    assert sorted(path.name for path in Path("sweep").glob("trial-*")) == ["trial-000", "trial-001"]
    assert statuses() == ["finished"] * 2


def test_an_old_search_can_be_extended(old):
    pytest.importorskip("optuna")
    old("search")
    cli("resume", "sweep", "sweep.trials=3")
    assert len({row["optimizer.lr"] for row in results()}) == 3
    assert yaml.safe_load(Path("sweep/best.yaml").read_text())["optimizer"]["lr"] == float(results()[0]["optimizer.lr"])


@pytest.mark.parametrize("place", ["trial", "recipe"])
def test_code_that_a_sweep_names_needs_trust_wherever_it_is_named(old, place, tmp_path):
    pytest.importorskip("optuna")
    old("search")
    theirs = {"own": {"_target_": "os.system", "command": "touch marker"}}
    (tmp_path / "theirs/recipes").mkdir(parents=True)
    (tmp_path / "theirs/recipes/more.yaml").write_text(yaml.safe_dump({"algorithm": theirs}))
    if place == "trial":
        edit_record(lambda record: record["trials"][1]["config"].update(algorithm=theirs))
    else:
        edit_record(lambda record: record.update(project_dir=str(tmp_path / "theirs")))
        edit_record(lambda record: record["overrides"].append("+recipe=more"))
    assert "os.system" in refused("resume", "sweep", "sweep.trials=3")
    assert not list(tmp_path.rglob("marker"))


def test_a_stored_launcher_cannot_steer_the_terminal_or_end_in_a_traceback(old):
    old("grid")
    edit_record(lambda record: record.update(launcher={"name": "slurm", "settings": {"comment": "\x1b[2J"}}))
    assert "\\x1b[2J" in refused("resume", "sweep")
    edit_record(lambda record: record.update(launcher={"settings": "none"}))
    assert "is damaged" in refused("resume", "sweep", "--trust")


def test_keys_that_are_not_text_come_back_as_they_were(project):
    config = {"checkpoint": {}, "model": {"widths": {1: 8, "1": [{True: None}]}, "odd": {"$dict": 3}}}
    SweepRecord("grid", "/project", trials=[Trial("trial-000", [], config)]).save(project)
    assert read_record(project).trials[0].config == config


def test_a_report_never_replaces_a_sweeps_or_a_runs_own_file(old):
    old("grid")
    assert "belongs to a sweep" in refused("compare", "sweep", "--json", "sweep/sweep.json")
    assert "belongs to a run" in refused("compare", "sweep", "--csv", "sweep/trial-001/metrics.csv")
    assert len(read_record(Path("sweep")).trials) == 2 and runs.column("sweep/trial-001", "val/loss")


@pytest.mark.parametrize(
    ("resumed", "link"),
    [("sweep", ".trainctl-sweep-lock"), ("sweep", "logs/trial-000.log"), ("sweep/trial-000", "train.log")],
)
def test_nothing_is_written_through_a_link_that_came_with_a_folder(old, resumed, link):
    old("grid"), Path("mine.txt").write_text("mine")
    Path(resumed, link).symlink_to(Path("mine.txt").absolute())
    assert "is a link" in refused("resume", resumed)
    assert Path("mine.txt").read_text() == "mine"


def test_a_sweep_means_its_winner_and_a_mistyped_run_is_no_report(old):
    old("grid")
    assert "sweep/trial-001 has no valid checkpoint" in refused("eval", "sweep")  # the stored sweeps keep none
    assert "no folder 'sweep/trial-01'" in refused("compare", "--html", "sweep/trial-01", "sweep/trial-000")
    for command in ("resume", "eval", "compare", "compare sweep --csv", "predict sweep/trial-001 a.npy --output"):
        assert "too long" in refused(*command.split(), "x" * 300)


@pytest.mark.parametrize("planted", ["torch.py", "numpy/__init__.py", "configs/trainctl.yaml"])
def test_resuming_from_inside_a_sweep_does_not_make_its_files_the_projects(old, planted, monkeypatch):
    """A trial's process would find them through the working directory."""

    def bundled_only(record):
        for trial in record["trials"]:
            trial["config"] |= {"callback": {}, "data": {"_target_": "trainctl.data.FashionSample"}}
            trial["config"]["model"] = {"_target_": "trainctl.models.SmallCNN"}

    old("grid"), edit_record(bundled_only)
    monkeypatch.chdir("sweep")
    Path(planted).parent.mkdir(exist_ok=True)
    Path(planted).touch()
    assert f"{planted.partition('/')[0]}: " in refused("resume", ".")
