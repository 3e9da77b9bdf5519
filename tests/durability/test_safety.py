"""Nothing is lost, and no secret is stored."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.data.making import table
from tests.support import runs
from tests.support.commands import callback, cli, job, refused, sabotage
from trainctl.storage.results import read_run
from trainctl.utils import secrets

DATABASE = """
import toys

def rows(url, token, pad_token="[PAD]", fail=False):
    assert (url, token) == ("postgres://ada:pa55w0rd@db.invalid/x", "t0ken-value"), "the secrets did not arrive"
    if fail:
        raise ConnectionError(f"cannot reach {url} with pa55w0rd or {token}")
    return toys.points()
"""
URL = "postgres://ada:pa55w0rd@db.invalid/x"
JOB = ["data=torch_dataset", "data.train._target_=database.rows", "model._target_=toys.mlp", "max_duration=4ba"]


@pytest.fixture
def database(monkeypatch):
    Path("database.py").write_text(DATABASE)
    monkeypatch.setattr(secrets, "_references", {})
    monkeypatch.setenv("DATABASE_URL", URL)
    yield
    forget_typed_secrets()


def forget_typed_secrets():
    for name in [name for name in os.environ if name.startswith(secrets.OWN_PREFIX)]:
        del os.environ[name]


def leaks(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".py"]
    return [path for path in files if any(secret in path.read_bytes() for secret in (b"pa55w0rd", b"t0ken-value"))]


@pytest.mark.parametrize("url", [URL, "${oc.env:DATABASE_URL}"])
@pytest.mark.parametrize("command", [["fit"], ["fit", "-m", "seed=0,1"]], ids=["a run", "a sweep"])
def test_secrets_reach_the_part_and_no_file(database, url, command):
    cli(*command, *JOB, f"data.train.url={url}", "data.train.token=t0ken-value", "output_dir=out")
    assert not leaks("out")


def test_secrets_in_a_recipe_and_in_an_error(database):
    Path("mine.yaml").write_text(
        f"data:\n  train:\n    _target_: database.rows\n    url: {URL}\n    token: t0ken-value\n"
    )
    Path("mine.yaml").write_text("defaults:\n  - override /data: torch_dataset\n" + Path("mine.yaml").read_text())
    with pytest.raises(ConnectionError):
        cli("fit", "+recipe=mine.yaml", "model._target_=toys.mlp", "+data.train.fail=true", "output_dir=run")
    assert "cannot reach" in runs.summary("run")["error"] and not leaks("run")


def test_a_typed_secret_is_typed_again_to_resume(database):
    given = [f"data.train.url={URL}", "data.train.token=t0ken-value"]
    stopped = cli(
        "fit", *JOB, *given, "data.train.pad_token=<pad>", *sabotage("SIGTERM", 2), "output_dir=run", status=143
    )
    assert "data.train.token=..." in stopped.err and "<pad>" in Path("run/config.yaml").read_text()
    forget_typed_secrets()
    assert "Type its key again" in refused("resume", "run")
    assert "changed" not in cli("resume", "run", *given).err and not leaks("run")


@pytest.mark.parametrize(
    "command",
    [
        "predict run good --output train.csv",
        "predict run good --output link.csv",
        "eval run data.val=other.csv --output train.csv",
        "eval run data.val=other.csv --output other.csv",
        "compare run --csv train.csv",
        "check data=text_table model=small_text data.train=train.csv --picture train.csv",
        "predict run good --output run/holdout.csv",
        "export run --output start.safetensors",
    ],
)
def test_no_command_writes_over_what_the_run_or_it_reads(command):
    for name in ("train.csv", "other.csv"):
        table(name, [("text", "label"), *((f"text {index}", "ab"[index % 2]) for index in range(20))])
    Path("link.csv").symlink_to("train.csv")
    text = ["data=text_table", "model=small_text", "data.train=train.csv", "max_duration=1ba"]
    cli("fit", *text, "output_dir=first")
    cli("export", "first", "--output", "start.safetensors")
    cli("fit", *text, "load_weights=start.safetensors", "output_dir=run")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}
    assert "Choose another name" in refused(*command.split())
    assert all(path.read_bytes() == contents for path, contents in before.items())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def training(folder):
    return Path(folder, "metrics.csv").exists() and len(runs.rows(folder)) > 1


CHATTY = """
import trainctl

class Chatty(trainctl.Callback):
    def on_save(self, state):
        print("saving", flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["devices=1", "devices=2"])
def test_a_closed_terminal_saves_the_run(layout):
    Path("chatty.py").write_text(CHATTY)
    ours, theirs = pty.openpty()
    as_login = (
        "import os,signal,sys; signal.signal(1, signal.SIG_DFL); os.login_tty(0); os.execvp('trainctl', sys.argv)"
    )
    command = [*job(), *callback("chatty", "chatty.Chatty"), layout, "max_duration=1hr", "eval_interval=null"]
    process = subprocess.Popen([sys.executable, "-c", as_login, "fit", *command, "output_dir=run"], stdin=theirs)
    try:
        os.close(theirs)
        wait_until(lambda: os.read(ours, 65536) and training("run"))
        assert read_run(Path("run"), "run").status == "running"
        os.close(ours)
        assert process.wait(60) == 128 + signal.SIGHUP
    finally:
        process.kill()
    summary = runs.summary("run")
    assert summary["status"] == "stopped" and runs.checkpoints("run")[-1].startswith(f"step-{summary['step']:06}")


TALKATIVE = """
import trainctl
from pathlib import Path

class Talkative(trainctl.Callback):
    def on_step_end(self, state):
        if Path("closed").exists():
            print("is anyone there?", flush=True)
            Path("printed").touch()
"""


@pytest.mark.slow
def test_a_write_to_a_closed_terminal_before_its_signal_does_not_end_the_run():
    """Writes fail as soon as a terminal closes. SIGHUP comes later, and to a disowned job never."""
    Path("talkative.py").write_text(TALKATIVE)
    ours, theirs = pty.openpty()
    command = [*job(), *callback("talkative", "talkative.Talkative"), "max_duration=1hr", "eval_interval=null"]
    process = subprocess.Popen(["trainctl", "fit", *command, "output_dir=run"], stdout=theirs, stderr=theirs)
    try:
        os.close(theirs)
        wait_until(lambda: os.read(ours, 65536) and training("run"))
        os.close(ours)
        Path("closed").touch()
        wait_until(lambda: Path("printed").exists() or process.poll() is not None)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    finally:
        process.kill()
    assert runs.summary("run")["status"] == "stopped"


def test_sighup_is_left_ignored_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "finished" in cli("fit", *job(), *sabotage("SIGHUP", 2)).out
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_compare_tells_a_killed_run():
    done = subprocess.run(["trainctl", "fit", *job(), *sabotage("SIGKILL", 2), "output_dir=run"], capture_output=True)
    assert done.returncode == -signal.SIGKILL and runs.summary("run")["status"] == "running"
    assert "killed" in cli("compare", "run").out


ELSEWHERE = """
import subprocess, shutil, time, trainctl
from pathlib import Path

class Elsewhere(trainctl.Callback):
    \"\"\"At step 3 of the first process, a second one finishes the run from the checkpoints alone.\"\"\"

    def on_step_end(self, state):
        if state.clock.step == 3 and not Path("second").exists():
            while "step-000002" not in Path("first/summary.json").read_text():
                time.sleep(0.05)
            Path("first/summary.json").rename("hidden.json")  # another machine would not see it
            subprocess.run(["trainctl", "resume", "store", "output_dir=second"], check=True, capture_output=True)
            shutil.copytree("store", "as-the-second-left-it")
"""


@pytest.mark.slow
def test_the_first_of_two_writers_stops_and_overwrites_nothing():
    Path("elsewhere.py").write_text(ELSEWHERE)
    command = [*job(), *callback("other", "elsewhere.Elsewhere"), "checkpoint.dir=store", "checkpoint.interval=1ba"]
    assert "has been resumed on" in cli("fit", *command, "output_dir=first", status=1).err

    def contents(folder):
        return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

    assert contents("store") == contents("as-the-second-left-it") and runs.summary("second")["status"] == "finished"
