"""The real `wandb`, offline, with what it recorded read back from its own files."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.loggers.wandb_support import WANDB, points, recorded
from tests.support import runs
from tests.support.commands import cli, job, refused, sabotage
from tests.support.processes import spawn
from trainctl.loggers import WandbLogger

JOB = [*job(), "data.test._target_=toys.points", "data.test.seed=2", WANDB]
slow = pytest.mark.slow


def rows_of(records):
    return [row for record in records for row in record.rows]


def assert_matches_csv(run):
    """One W&B run holds every cell of metrics.csv once, at indices that W&B will not drop."""
    records = recorded(run)
    rows = rows_of(records)
    for name in {name for row in runs.rows(run) for name in row} - {"step"}:
        assert points(rows, name) == list(runs.column(run, name).items()), name
    assert [row["_step"] for row in rows] == sorted({row["_step"] for row in rows})
    assert len({record.run.run_id for record in records}) == 1 and all(record.run.resume for record in records[1:])
    return records


def test_a_finished_run():
    options = ["project=vision", "entity=team", "group=g", "name=first", "tags=[a,b]", "config.note=hi"]
    options = [f"logger.wandb.{option}" for option in (*options, "checkpoints=true")]
    result = cli("fit", *JOB, *options, "monitor.metric=val/loss", "monitor.mode=max", "output_dir=my run")
    (record,), summary = assert_matches_csv("my run"), runs.summary("my run")
    run = record.run
    assert (run.run_id, run.project, run.entity, run.run_group) == (summary["run_id"], "vision", "team", "g")
    assert (run.display_name, list(run.tags), record.exit_code) == ("first", ["a", "b"], 0)
    assert (record.config["batch_size"], record.config["optimizer"]["lr"], record.config["note"]) == (16, 3e-3, "hi")
    assert record.axes["*"] == "step"
    assert (record.summary["status"], record.summary["best/val/loss"]) == ("finished", summary["best"]["value"])
    assert "wandb sync 'my run/wandb'" in result.out and "Warning" not in result.err

    assert summary["best_checkpoint"] != summary["last_checkpoint"]
    for which, artifact in zip(("best", "last"), record.artifacts, strict=True):
        files = Path("my run", summary[f"{which}_checkpoint"]).iterdir()
        contents = {entry.path: Path(entry.local_path).read_bytes() for entry in artifact.manifest.contents}
        assert which in artifact.aliases and contents == {file.name: file.read_bytes() for file in files}


@slow
def test_failing_stopping_and_training_on_keep_one_run():
    with pytest.raises(ZeroDivisionError):
        cli("fit", *JOB, *sabotage("raise", 6), "output_dir=run")
    assert runs.checkpoints("run") == ["step-000003"]  # so steps 4 and 5 come again
    Path("sabotaged").unlink()
    cli("resume", "run", "callback.sabotage.action=SIGTERM", "callback.sabotage.step=4", status=143)
    cli("resume", "run")
    records = assert_matches_csv("run")
    endings = [(record.exit_code, record.summary["status"]) for record in records]
    assert endings == [(1, "failed"), (255, "stopped"), (0, "finished")]
    cli("resume", "run", "max_duration=3ep")
    assert assert_matches_csv("run")[-1].config["max_duration"] == "3ep"


@slow
def test_steps_that_come_out_differently_are_sent_again():
    with pytest.raises(ZeroDivisionError):
        cli("fit", *JOB, *sabotage("raise", 6), "output_dir=run")
    before = list(runs.column("run", "lr").items())
    cli("resume", "run", "optimizer.lr=0.1")
    assert points(rows_of(recorded("run")), "lr") == before + list(runs.column("run", "lr").items())[3:]


@slow
def test_a_crash_with_restarts_and_a_record_cut_short():
    spawn("fit", *JOB, *sabotage("SIGKILL", 5), "max_restarts=1", "output_dir=run")
    assert [record.exit_code for record in assert_matches_csv("run")] == [1, 0]

    # As if the machine had died: W&B's process never got to write the receipt, nor the end of its record.
    Path("run/wandb/trainctl/receipt.json").unlink()
    for path in Path("run/wandb").glob("offline-run-*/*.wandb"):
        path.write_bytes(path.read_bytes()[:500])
    with max(Path("run/wandb/trainctl").glob("*.jsonl")).open("ab") as file:
        file.write(b'{"index": 9, "st\0\0')
    cli("resume", "run", "max_duration=3ep", "max_restarts=0")
    assert len(assert_matches_csv("run")) == 1


@slow
def test_a_branch_and_a_copy_are_new_runs_and_a_moved_run_is_not():
    cli("fit", *JOB, *sabotage("SIGTERM", 4), "output_dir=run", status=143)
    (first,) = recorded("run")
    cli("resume", "run/checkpoints/step-000003", "output_dir=branch")
    shutil.copytree("run", "copy")
    cli("resume", "copy")
    Path("run").rename("moved")
    cli("resume", "moved")
    (branch,), (copy,), moved = (assert_matches_csv(run) for run in ("branch", "copy", "moved"))
    assert moved[-1].run.run_id == first.run.run_id
    assert len({first.run.run_id, branch.run.run_id, copy.run.run_id}) == 3
    assert branch.config["branched_from"].endswith("step-000003")


@slow
def test_a_sweep_has_a_run_for_each_trial(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "left-over-in-the-shell")
    monkeypatch.setenv("WANDB_PROJECT", "from-the-shell")
    spawn("fit", "-m", *JOB, "optimizer.lr=0.01,0.02", "output_dir=rates")
    (first,), (second,) = (assert_matches_csv(f"rates/trial-00{number}") for number in (0, 1))
    assert first.run.run_id != second.run.run_id
    assert [
        (each.run.project, each.run.run_group, each.run.display_name, each.config["optimizer"]["lr"])
        for each in (first, second)
    ] == [("from-the-shell", "rates", "rates/trial-000", 0.01), ("from-the-shell", "rates", "rates/trial-001", 0.02)]


@slow
def test_ctrl_c_with_loader_workers_and_a_resume_on_two_ranks():
    interrupt = sabotage("SIGINT", 4, group=True)
    spawn("fit", *JOB, *interrupt, "loader.num_workers=1", "output_dir=run", status=128 + signal.SIGINT)
    assert runs.summary("run")["last_checkpoint"].endswith("step-000004")
    spawn("resume", "run", "devices=2", "loader.num_workers=0")
    assert [record.exit_code for record in assert_matches_csv("run")] == [255, 0]


@slow
def test_images_and_text_share_their_steps_row():
    pictures = [Image.new("RGB", (4, 3), "red"), Image.new("L", (2, 2), 7)]
    Path("run").mkdir()
    for _ in range(2):  # the second time as after a kill
        logger = WandbLogger()
        logger.start(Path("run"), {}, 0)
        logger.log_images("../predictions", pictures, ["cat", ""], 5)
        logger.log_text("../predictions", "<script>**größe**</script>", 5)
        logger.log({"train/loss": float("nan")}, 5)
        logger.close("finished")
    first, second = recorded("run")
    (row,), files = first.rows, first.folder / "files"
    assert not second.rows and (row["step"], row["_step"]) == (5, 5) and row["train/loss"] != row["train/loss"]
    shown = row["_/predictions"]
    assert [Image.open(files / name).tobytes() for name in shown["filenames"]] == [each.tobytes() for each in pictures]
    assert shown["captions"][0] == "cat"
    page = (files / row["_/predictions/text"]["path"]).read_text(encoding="utf-8")
    assert "&lt;script&gt;**größe**&lt;/script&gt;" in page


@pytest.mark.parametrize(
    ("option", "said"),
    [("project=team/vision", "logger.wandb.entity"), ("timeout=3ep", "30sec"), (f"tags=[{'x' * 65}]", "1 to 64")],
)
def test_what_wandb_would_refuse_is_refused_at_once(option, said):
    assert said in refused("fit", *JOB, f"logger.wandb.{option}", "output_dir=run")
    assert not Path("run").exists()


def test_disabled_in_the_environment(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert "W&B" not in cli("fit", *JOB, "output_dir=run").out
    assert not Path("run/wandb").exists()


@slow
def test_from_python_the_library_stays_out_of_the_users_process():
    script = (
        "import sys, toys; from trainctl import Trainer; from trainctl.loggers import WandbLogger\n"
        "loggers = [WandbLogger(tags=['py'])]\n"
        "trainer = Trainer(toys.mlp(), toys.points(), loggers=loggers, max_duration='2ba', output_dir='run')\n"
        "trainer.fit(); assert 'wandb' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=240)
    (record,) = recorded("run")
    assert (list(record.run.tags), record.exit_code, record.rows[-1]["step"]) == (["py"], 0, 2)
