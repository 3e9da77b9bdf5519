"""`trainctl runs`, `tags` and `note`, on real runs and on copies of the stored ones."""

import json
import os
import shutil
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import yaml

import trainctl
from tests.support import runs
from tests.support.commands import cli, job, refused, sabotage
from trainctl.config.compose import compose
from trainctl.storage.run import LOCK, FolderLock
from trainctl.sweeps.plan import read_request

FIXTURES = Path(__file__).parents[1] / "fixtures"
JOB = [*job(), "logger=[csv]"]


def stored(folder, day=1, **fields):
    """A copy of a stored run, started on a day of January 2020."""
    shutil.copytree(FIXTURES / "format-2", folder)
    summary = runs.summary(folder) | {"started": f"2020-01-{day:02}T12:00:00+00:00", "host": None} | fields
    Path(folder, "summary.json").write_text(json.dumps(summary))


def listed(*arguments):
    rows = json.loads(cli("runs", "--json", *arguments).out)
    return {os.path.relpath(row["run"]): row for row in rows}


def test_a_row_agrees_with_the_runs_files():
    before = datetime.now().astimezone().replace(microsecond=0)
    cli("fit", *JOB, "name=toy", "tags=[a,b]", "note=first, short", "monitor.metric=val/loss")
    ((folder, row),) = listed().items()
    losses = runs.column(folder, "val/loss")
    assert (row["name"], row["tags"], row["note"]) == ("toy", ["a", "b"], "first, short")
    assert (row["status"], row["step"], row["epoch"]) == ("finished", 6, 2)
    assert (row["metric"], row["best"]) == ("val/loss", min(losses.values()))
    assert datetime.fromisoformat(row["started"]) >= before
    header, line = cli("runs").out.splitlines()
    assert header.split() == ["run", "started", "status", "length", "best", "size", "tags", "note"]
    assert line.startswith(folder) and "6 steps" in line and f"val/loss {row['best']:.4f}" in line


def test_the_size_is_what_du_says(tmp_path):
    stored("runs/a")
    Path("runs/a/large").write_bytes(os.urandom(300_000))
    Path("runs/a/again").hardlink_to("runs/a/large")
    (tmp_path / "outside").write_bytes(os.urandom(300_000))
    Path("runs/a/link").symlink_to(tmp_path / "outside")
    with Path("runs/a/large").open("rb") as file:
        os.fdatasync(file.fileno())
    kibibytes = int(subprocess.check_output(["du", "-sk", "runs/a"]).split()[0])
    assert listed()["runs/a"]["bytes"] / 1024 == pytest.approx(kibibytes, abs=8)  # du counts the folder itself


@pytest.mark.parametrize(
    ("arguments", "order"),
    [
        ("", "cba"),
        ("--reverse", "abc"),
        ("-n 2", "cb"),
        ("--sort name", "abc"),
        ("--sort best", "bac"),
        ("--sort length", "acb"),
        ("--sort size -n 1", "b"),
        ("--status failed", "c"),
        ("--status failed --status finished", "cba"),
        ("--tag x", "ba"),
        ("--tag x --tag y", "b"),
        ("--match MIXUP", "a"),
        ("--since 2020-01-15", "c"),
        ("--since 3d", ""),
        ("--since 9999w", "cba"),
    ],
)
def test_filters_and_orders(arguments, order):
    def best(value):
        return {"metric": "val/accuracy", "mode": "max", "value": value, "step": 3}

    stored("runs/a", 1, status="finished", best=best(0.5), seconds=30, tags=["x"], note="With MixUp")
    stored("runs/b", 10, status="finished", best=best(0.7), seconds=10, tags=["x", "y"])
    stored("runs/c", 20, status="failed", best=best(0.9), seconds=20)
    Path("runs/b/large").write_bytes(os.urandom(1_000_000))
    assert list(listed(*arguments.split())) == [f"runs/{name}" for name in order]


def test_old_damaged_and_foreign_folders():
    for name in ("format-1", "sweeps-format-1"):
        shutil.copytree(FIXTURES / name, f"runs/{name}")
    os.utime("runs/format-1/config.yaml", (86_400 * 400, 86_400 * 400))
    for name, fields in {"killed": {"status": "running"}, "live": {"status": "running"}, "new": {"format": 99}}.items():
        stored(f"runs/{name}", **fields)
    stored("runs/edited", tags=7, note=[], step="x", seconds=float("inf"), best=3, started="soon")
    stored("runs/cut")
    Path("runs/cut", LOCK).touch()
    Path("runs/cut/summary.json").write_text('{"format": 2, "sta')
    Path("runs/sweeps-format-1/search/sweep.json").write_text("[")
    Path("runs/foreign").mkdir()
    Path("runs/foreign/summary.json").write_text('{"accuracy": 1}')
    Path("runs/loop").symlink_to(".")
    Path("runs/self").symlink_to("self")
    lock = FolderLock(Path("runs/live", LOCK))
    rows = listed()
    table = cli("runs").out
    lock.release()

    statuses = {name.removeprefix("runs/"): row["status"] for name, row in rows.items() if "trial" not in name}
    expected = {"killed": "killed", "live": "running", "new": "unreadable", "cut": "unreadable"}
    assert statuses == expected | {"format-1": "stopped", "edited": "stopped"}
    assert "Upgrade trainctl" in rows["runs/new"]["error"]
    assert rows["runs/format-1"]["started"].startswith("1971-02") and rows["runs/format-1"]["tags"] == []
    assert len([name for name in rows if "trial" in name]) == 4
    assert len(table.splitlines()) == len(rows) + 1


def test_users_text_cannot_steer_the_terminal():
    stored("runs/\x1b[2Ja", tags=["\x1b[31m[bold]"], note="one\ntwo \x1b]0;title\x07")
    out = cli("runs").out
    assert "\x1b" not in out and "\x07" not in out and "[bold]" in out and len(out.splitlines()) == 2


def test_a_narrow_terminal_keeps_each_folder_in_one_piece(monkeypatch):
    folder = "runs/quickstart/2020-01-01_12-00-00"
    stored(folder, tags=["baseline"])
    monkeypatch.setattr("trainctl.reports.terminal.output_width", lambda: 80)
    lines = cli("runs").out.splitlines()
    assert max(map(len, lines)) <= 80 and lines[2].split() == [folder, "baseline"] and "val/loss 0.9770" in lines[3]


def test_nothing_to_list_and_mistakes():
    assert "no runs" in cli("runs").err and listed() == {}
    stored("runs/a")
    assert "No run matches, of 1 run" in cli("runs", "--tag", "absent").err
    assert "absent is not a folder" in refused("runs", "absent")
    assert "not 'yesterday'" in refused("runs", "--since", "yesterday")
    assert "at least 1" in refused("runs", "-n", "0")
    assert "'done'" in refused("runs", "--status", "done")
    assert "64 characters" in refused("fit", f"tags=[{'x' * 65}]")


def test_listing_imports_neither_torch_nor_hydra():
    stored("runs/a")
    shutil.copytree(FIXTURES / "sweeps-format-1", "runs/sweeps")
    script = "import sys, trainctl.cli; trainctl.cli.main(['runs']); assert not {'torch', 'hydra'} & set(sys.modules)"
    assert "runs/sweeps/grid/trial-001" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize(
    ("typed", "tags", "note"),
    [
        (["tags=one", "note=12"], ["one"], "12"),
        (["tags=[1.10, true,größe,a b]", "note=[wip] it's a, b=c (\\o/)"], ["1.10", "true", "größe", "a b"], None),
        (["tags=[a,b]", "+tags=[b,c]", "~tags=a", "note='quoted'"], ["b", "c"], "quoted"),
        (["tags=['a,b']", "note=seed ${seed}"], ["a,b"], "seed 0"),
    ],
)
def test_labels_are_text_as_typed(typed, tags, note):
    config = compose(typed).config
    assert (config["tags"], config["note"]) == (tags, note or typed[-1].removeprefix("note="))
    assert [axis.key for axis in read_request([*typed, "seed=0,1"]).plan.axes] == ["seed"]


@pytest.mark.slow
def test_labels_change_at_a_resume_and_on_a_finished_run():
    cli("fit", *JOB, "output_dir=plain")
    cli("fit", *JOB, *sabotage("SIGTERM", 2), "tags=[a]", "output_dir=run", status=143)
    cli("resume", "run", "+tags=[b]")
    assert listed()["run"]["tags"] == ["a", "b"]
    runs.assert_close(runs.tensors("run"), runs.tensors("plain"))

    cli("resume", "plain", "note=kept")
    cli("resume", "plain", "+tags=[c]")
    rows = listed()
    assert list(rows) == ["run", "plain"]  # relabelling is no start
    assert (rows["plain"]["tags"], rows["plain"]["note"]) == (["c"], "kept")
    assert yaml.safe_load(Path("plain/config.yaml").read_text())["note"] == "kept"
    assert not {"tags", "note"} & set(json.loads(cli("compare", "run", "plain", "--json").out)["runs"][0]["config"])
    cli("resume", "plain", "note=null", "~tags=c")
    assert (listed()["plain"]["tags"], listed()["plain"]["note"]) == ([], None)


def test_a_secret_in_a_note_is_not_stored(monkeypatch):
    monkeypatch.setenv("TRAINCTL_SECRET_NOTE", "")
    cli("fit", *JOB, "output_dir=run", "note=data from https://ada:hunter2hunter2@host/set")
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert listed()["run"]["note"].startswith("data from https://ada:")


def test_a_run_from_python_is_listed(tmp_path):
    import torch

    data = torch.utils.data.TensorDataset(torch.ones(4, 2), torch.tensor([0, 1, 0, 1]))
    options = {"max_duration": "1ba", "tags": ("py",), "note": "hello", "output_dir": tmp_path / "far" / "run"}
    trainctl.Trainer(torch.nn.Linear(2, 2), train_data=data, loggers=[], **options).fit()
    (row,) = listed("--since", (datetime.now() - timedelta(days=1)).isoformat()).values()
    assert (row["run"], row["tags"], row["note"]) == (str(options["output_dir"]), ["py"], "hello")


def test_completion(monkeypatch):
    def offered(line):
        monkeypatch.setenv("COMP_LINE", f"trainctl {line}")
        return cli("-sc", "query=zsh").out.splitlines()

    stored("runs/a", tags=["baseline", "small"])
    Path("labels").mkdir()
    assert offered("eval la") == offered("compare x la") == ["labels/", "last"]
    assert offered("eval ru") == []
    assert offered("resume last model.drop") == ["model.dropout="]
    assert offered("runs --tag b") == ["baseline"]
    assert offered("runs --status k") == ["killed"]
