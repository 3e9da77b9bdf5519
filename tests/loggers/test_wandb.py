"""The real `wandb`: offline, with its records read back, or online against a stand-in server on loopback."""

import json
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tests.loggers.wandb_support import WANDB, Server, points, recorded
from tests.support import runs
from tests.support.commands import callback, cli, job, refused, sabotage
from tests.support.processes import spawn
from trainctl.loggers import WandbLogger
from trainctl.loggers.viewing import wandb_pointer
from trainctl.runtime import signals

JOB = [*job(), WANDB]
RUN = Path("run")
slow = pytest.mark.slow
USER = """
import trainctl
import wandb


class Note(trainctl.Callback):
    def on_fit_end(self, state):
        wandb.run.summary["note"] = "mine"
"""


@pytest.fixture
def server(monkeypatch):
    server = Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.1")
    yield server
    server.close()


@pytest.fixture(autouse=True)
def nothing_left_running():
    yield
    assert not cores()
    assert getattr(sys.modules.get("wandb"), "run", None) is None


def cores():
    children = psutil.Process().children()
    return [child for child in children if child.name() == "wandb-core" and child.status() != psutil.STATUS_ZOMBIE]


def started(folder=RUN, **options):
    folder.mkdir(exist_ok=True)
    logger = WandbLogger(**options)
    logger.start(folder, {}, 0)
    return logger


def log_steps(logger, *steps):
    for step in steps:
        logger.log({"loss": step / 2}, step)


def steps_in(rows):
    return [step for step, _ in points(rows, "loss")]


def offline_rows(run=RUN):
    return [row for record in recorded(run) for row in record.rows]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_finished_run():
    Path("user.py").write_text(USER)
    options = ["project=vision", "entity=team", "group=g", "name=first", "tags=[a,b]", "config.note=hi"]
    options = [f"logger.wandb.{option}" for option in (*options, "checkpoints=true")]
    options += ["monitor.metric=val/loss", "monitor.mode=max", *callback("note", "user.Note")]
    result = cli("fit", *JOB, *options, "output_dir=my run")
    (record,) = recorded("my run")
    summary = runs.summary("my run")
    for name in {name for row in runs.rows("my run") for name in row} - {"step"}:
        assert points(record.rows, name) == list(runs.column("my run", name).items()), name
    run = record.run
    assert (run.run_id, run.project, run.entity, run.run_group) == (summary["run_id"], "vision", "team", "g")
    assert (run.display_name, list(run.tags), record.exit_code) == ("first", ["a", "b"], 0)
    assert (record.config["batch_size"], record.config["optimizer"]["lr"], record.config["note"]) == (16, 3e-3, "hi")
    assert record.axes["*"] == "step" and record.summary["note"] == "mine"
    assert (record.summary["status"], record.summary["best/val/loss"]) == ("finished", summary["best"]["value"])
    assert "wandb sync 'my run/wandb'" in result.out and "Warning" not in result.err

    assert summary["best_checkpoint"] != summary["last_checkpoint"]
    for which, artifact in zip(("best", "last"), record.artifacts, strict=True):
        files = Path("my run", summary[f"{which}_checkpoint"]).iterdir()
        contents = {entry.path: Path(entry.local_path).read_bytes() for entry in artifact.manifest.contents}
        assert which in artifact.aliases and contents == {file.name: file.read_bytes() for file in files}


def test_media_and_the_state_of_the_process():
    def global_state():
        rngs = (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
        handlers = [signal.getsignal(signum) for signum in signals.STOP_SIGNALS]
        return rngs, torch.get_rng_state().tolist(), handlers, list(sys.argv), sys.exit, sys.excepthook

    before = global_state()
    pictures = [Image.new("RGB", (4, 3), "red"), Image.new("L", (2, 2), 7)]
    logger = started()
    logger.log_images("../predictions", pictures, ["cat", ""], 5)
    logger.log_text("../predictions", "<script>**größe**</script>", 5)
    logger.log({"loss": float("nan")}, 5)
    assert global_state() == before
    logger.close("finished")
    assert global_state() == before

    (record,) = recorded(RUN)
    files = record.folder / "files"
    images, text, metrics = record.rows
    assert [(row["step"], row["_step"]) for row in record.rows] == [(5, 5), (5, 6), (5, 7)]
    assert np.isnan(metrics["loss"])
    shown = images["_/predictions"]
    assert [Image.open(files / name).tobytes() for name in shown["filenames"]] == [each.tobytes() for each in pictures]
    assert shown["captions"][0] == "cat"
    page = (files / text["_/predictions/text"]["path"]).read_text(encoding="utf-8")
    assert "&lt;script&gt;**größe**&lt;/script&gt;" in page


@pytest.mark.parametrize(
    ("option", "said"),
    [("project=team/vision", "logger.wandb.entity"), ("timeout=3ep", "30sec"), (f"tags=[{'x' * 65}]", "1 to 64")],
)
def test_what_wandb_would_refuse_is_refused_at_once(option, said):
    assert said in refused("fit", *JOB, f"logger.wandb.{option}", "output_dir=run")
    assert not RUN.exists()


def test_wandb_does_not_see_the_command_line(monkeypatch):
    import wandb

    seen = []
    to_proto = wandb.Settings.to_proto
    monkeypatch.setattr(wandb.Settings, "to_proto", lambda self: seen.append(str(to_proto(self))) or to_proto(self))
    monkeypatch.setattr(sys, "argv", ["trainctl", "data.token=hunter2"])
    started().close("finished")
    assert seen and not any("hunter2" in settings for settings in seen)


def test_disabled_in_the_environment(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert "W&B" not in cli("fit", *JOB, "output_dir=run").out
    assert not Path("run/wandb").exists()


def test_a_run_from_an_earlier_release_continues():
    earlier = Path("run/wandb/trainctl")
    earlier.mkdir(parents=True)
    (earlier / "000000.jsonl").write_text(json.dumps({"job": {"id": "abc", "folder": str(RUN.absolute())}}) + "\n")
    (earlier / "receipt.json").write_text(json.dumps({"target": {"id": "abc", "project": "old", "entity": None}}))
    Path("run/wandb/run-1-abc").mkdir()
    Path("run/wandb/run-1-abc/run-abc.wandb").touch()
    started().close("finished")
    (record,) = recorded(RUN)
    assert (record.run.run_id, record.run.project) == ("abc", "old")
    assert wandb_pointer(RUN) == "wandb sync run/wandb"


@slow
def test_a_branch_and_a_copy_are_new_runs_and_a_moved_run_is_not():
    cli("fit", *JOB, *sabotage("SIGTERM", 4), "output_dir=run", status=143)
    cli("resume", "run/checkpoints/step-000003", "output_dir=branch")
    shutil.copytree("run", "copy")
    cli("resume", "copy")
    RUN.rename("moved")
    cli("resume", "moved")
    first, moved = recorded("moved")
    (branch,) = recorded("branch")
    assert (moved.run.run_id, first.exit_code, moved.exit_code) == (first.run.run_id, 255, 0)
    assert len({first.run.run_id, branch.run.run_id, recorded("copy")[-1].run.run_id}) == 3
    assert branch.config["branched_from"].endswith("step-000003")


@slow
def test_a_sweep_has_a_run_for_each_trial(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "left-over-in-the-shell")
    monkeypatch.setenv("WANDB_PROJECT", "from-the-shell")
    spawn("fit", "-m", *JOB, "optimizer.lr=0.01,0.02", "output_dir=rates")
    trials = [recorded(f"rates/trial-00{number}")[0].run for number in (0, 1)]
    assert trials[0].run_id != trials[1].run_id
    assert [(run.project, run.run_group, run.display_name) for run in trials] == [
        ("from-the-shell", "rates", "rates/trial-000"),
        ("from-the-shell", "rates", "rates/trial-001"),
    ]


@slow
def test_sync_joins_a_killed_run_and_its_restart(server):
    offline = "logger.wandb.offline=true"
    spawn("fit", *JOB, offline, *sabotage("SIGKILL", 6), "max_restarts=1", "loader.num_workers=1", "output_dir=run")
    server.sync(wandb_pointer(RUN))
    assert set(points(server.rows, "train/loss")) == set(runs.column("run", "train/loss").items())
    assert server.ids == {runs.summary("run")["run_id"]} and server.exit_codes[-1] == 0


@slow
def test_an_online_resume_sends_repeated_steps_again(server):
    for steps, status in [((1, 2, 3), "failed"), ((2, 3, 4), "finished")]:
        logger = started()
        log_steps(logger, *steps)
        logger.close(status)
    assert (steps_in(server.rows), server.exit_codes) == ([1, 2, 3, 2, 3, 4], [1, 0])
    (run_id,) = server.ids
    assert wandb_pointer(RUN).endswith(f"/someone/trainctl/runs/{run_id}")


@slow
@pytest.mark.parametrize("said", ["wandb login", "logger.wandb.timeout"])
def test_without_a_login_or_an_answer_the_run_is_recorded_offline(server, monkeypatch, capsys, said):
    server.answer = "hang"
    if said == "wandb login":
        monkeypatch.delenv("WANDB_API_KEY")
    logger = started(timeout="3sec")
    log_steps(logger, 1, 2)
    logger.close("finished")
    err = capsys.readouterr().err
    assert err.count("Warning") == 1 and said in err and wandb_pointer(RUN) in err
    server.answer = None
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    server.sync(wandb_pointer(RUN))
    assert (steps_in(server.rows), server.exit_codes[-1]) == ([1, 2], 0)


@slow
@pytest.mark.parametrize("answer", ["hang", 403])
def test_sync_sends_what_an_outage_held_back(server, monkeypatch, capsys, answer):
    logger = started()
    log_steps(logger, 1)
    wait_until(lambda: server.lines)
    server.answer = answer
    log_steps(logger, 2)
    time.sleep(1.1)  # so that step 2 is only in the online record
    log_steps(logger, 3)
    monkeypatch.setattr("trainctl.loggers.wandb.client.URGENT_SECONDS", 5)
    logger.close("stopped")
    assert "wandb sync --no-skip-online run/wandb" in capsys.readouterr().err
    server.answer = None
    server.sync(wandb_pointer(RUN))
    assert (set(steps_in(server.rows)), server.exit_codes[-1]) == ({1, 2, 3}, 255)
    assert "wandb sync" not in wandb_pointer(RUN)


@slow
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])  # Slurm signals every process of a job
def test_no_row_is_lost_when_wandbs_own_process_ends(signum):
    logger = started()
    log_steps(logger, 1, 2)
    (core,) = cores()
    core.send_signal(signum)
    time.sleep(0.5)
    log_steps(logger, 3)
    logger.close("stopped")
    assert set(steps_in(offline_rows())) == {1, 2, 3} and recorded(RUN)[-1].exit_code == 255


@slow
def test_a_library_that_keeps_raising_is_given_up(monkeypatch, capsys):
    logger = started()
    monkeypatch.setattr("wandb.Run.log", lambda *args, **kwargs: 1 / 0)
    log_steps(logger, 1, 2, 3, 4, 5)
    logger.close("finished")
    assert "gets no more of this run" in capsys.readouterr().err


@slow
def test_the_users_own_run_is_left_open(server, monkeypatch):
    import wandb

    monkeypatch.setattr(sys, "exit", sys.exit)  # wandb replaces both
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    own = wandb.init(mode="offline", settings=wandb.Settings(console="off", silent=True))
    try:
        logger = started()
        log_steps(logger, 1)
        logger.close("finished")
        assert wandb.run is own and steps_in(server.rows) == [1]
        own.log({"still": 1})
    finally:
        own.finish()
        wandb.teardown()


@slow
def test_the_stop_button_acts_as_sigterm(server):
    server.stopped = True
    with signals.watching(quiet=True), signals.deferred():
        logger = started()
        log_steps(logger, 1)
        wait_until(lambda: signals.received() == signal.SIGTERM)
        logger.close("stopped")
    assert server.exit_codes == [255]


def test_the_jobs_tags_and_note_are_the_runs(monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "theirs,both")
    cli("fit", *JOB, "tags=[ours,both]", "note=A first try, short", "output_dir=run")
    (record,) = recorded(RUN)
    assert (sorted(record.run.tags), record.run.notes) == (["both", "ours", "theirs"], "A first try, short")
