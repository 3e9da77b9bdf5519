"""W&B that is down, slow, or wants a login. The real client talks to a stand-in on loopback, with a dummy key."""

import signal
from pathlib import Path

import pytest

from tests.loggers.wandb_support import WANDB, Server, patch_wandb, points, recorded, senders, sync
from tests.support import runs
from tests.support.commands import callback, cli, job, sabotage
from tests.support.processes import Process
from trainctl.loggers import WandbLogger
from trainctl.loggers.viewing import wandb_pointer

pytestmark = pytest.mark.slow

JOB = [*job(), WANDB, "output_dir=run"]
WAITER = """
import time
from pathlib import Path

import trainctl
from trainctl.runtime import signals


class Wait(trainctl.Callback):
    def on_step_start(self, state):
        while state.clock.step == 3 and not Path("go").exists() and not signals.received():
            time.sleep(0.02)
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


def losses(run="run"):
    return list(runs.column(run, "train/loss").items())


def waiting_at_step_3(*arguments):
    Path("waiter.py").write_text(WAITER)
    return Process("fit", *JOB, *callback("wait", "waiter.Wait"), *arguments)


def assert_whole_and_offline(err, why):
    (warning,) = [line for line in err.splitlines() if line.startswith("Warning")]
    assert why in warning and "wandb sync run/wandb" in err
    assert [step for step, _ in losses()] == [1, 2, 3, 4, 5, 6]
    assert not senders("run")
    (record,) = recorded("run")
    assert (points(record.rows, "train/loss"), record.exit_code) == (losses(), 0)
    return record


def test_without_a_login_nothing_is_asked(server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    assert_whole_and_offline(cli("fit", *JOB).err, "wandb login")


def test_a_server_that_never_answers(server):
    server.answer = "hang"
    assert_whole_and_offline(cli("fit", *JOB, "logger.wandb.timeout=2sec").err, "did not answer")


def test_a_server_that_turns_to_refusing_gets_the_rest_from_sync(server):
    process = waiting_at_step_3()
    process.until(lambda: len(server.lines) == 3 or "Warning" in process.err)
    server.answer = 403
    Path("go").touch()
    assert_whole_and_offline(process.wait().err, "W&B")
    server.answer = None
    server.sync("run")
    assert (points(server.rows, "train/loss"), server.exit_codes) == (losses(), [0])
    assert wandb_pointer(Path("run")).endswith(f"/someone/trainctl/runs/{runs.summary('run')['run_id']}")


@pytest.mark.parametrize(
    ("method", "fault"),
    [("log", "os.abort()"), ("log_artifact", "time.sleep(600)"), ("finish", "1 / 0")],
)
def test_a_library_that_fails_or_hangs(server, monkeypatch, method, fault):
    patch_wandb(
        monkeypatch,
        f"real = wandb.Run.{method}\n"
        f"wandb.Run.{method} = lambda run, *a, **k: real(run, *a, **k) if run.offline else {fault}",
    )
    hangs = "sleep" in fault
    result = cli("fit", *JOB, f"logger.wandb.checkpoints={hangs}", f"logger.wandb.timeout={5 if hangs else 120}sec")
    why = "did not answer" if hangs else "crashed" if "abort" in fault else "ZeroDivisionError"
    assert bool(assert_whole_and_offline(result.err, why).artifacts) == hangs


def test_going_online_sends_what_was_recorded_offline(server):
    cli("fit", *JOB, "logger.wandb.offline=true", *sabotage("SIGTERM", 4), status=143)
    sync("run")
    assert not server.ids
    result = cli("resume", "run", "logger.wandb.offline=false")
    assert (points(server.rows, "train/loss"), server.exit_codes) == (losses(), [0])
    assert (
        len(server.lines) == 6
        and "Warning" not in result.err
        and f"/runs/{runs.summary('run')['run_id']}" in result.out
    )
    assert "wandb sync" not in result.out


def test_sync_joins_the_records_of_a_resumed_run(server):
    with pytest.raises(ZeroDivisionError):
        cli("fit", *JOB, "logger.wandb.offline=true", *sabotage("raise", 5))
    cli("resume", "run")
    assert len(recorded("run")) == 2
    server.sync("run")
    assert (points(server.rows, "train/loss"), server.exit_codes) == (losses(), [1, 0])
    assert server.ids == {runs.summary("run")["run_id"]}


def test_the_stop_button_saves_the_run(server):
    server.stopped = True
    assert "stopped from its W&B page" in waiting_at_step_3().wait(128 + signal.SIGTERM).err
    sync("run")
    assert runs.summary("run")["last_checkpoint"] and server.exit_codes == [255]


def test_a_stopped_run_does_not_wait_out_a_server_that_hangs(server, monkeypatch):
    monkeypatch.setattr("trainctl.loggers.wandb_logger.HURRIED_SECONDS", 0.1)
    server.answer = "hang"
    Path("run").mkdir()
    logger = WandbLogger(timeout="3sec")
    logger.start(Path("run"), {}, 0)
    logger.log({"train/loss": 0.5}, 1)
    logger.close("stopped")
    assert senders("run")
    (record,) = recorded("run")
    assert (points(record.rows, "train/loss"), record.exit_code) == ([(1, 0.5)], 255)
