"""The MLflow logger, read back with MLflow's own client from a SQLite store and from its server on loopback."""

import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from PIL import Image

from tests.durability.jobs import NOISY
from tests.support import runs
from tests.support.commands import cli, job, refused, sabotage
from tests.support.processes import spawn
from trainctl.loggers import MLflowLogger
from trainctl.loggers.mlflow.__main__ import main as upload

MLFLOW = ["+logger=[mlflow]", "logger.mlflow.timeout=10min"]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """An upload in this process sets variables. None of the logger's processes may outlive a test."""
    before = dict(os.environ)
    yield
    for name in [name for name in os.environ if name not in before and name.startswith(("MLFLOW_", "TRAINCTL_SEC"))]:
        del os.environ[name]
    for child in psutil.Process().children():
        assert child.status() == psutil.STATUS_ZOMBIE or "loggers.mlflow" not in " ".join(child.cmdline())


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    """Creating its tables takes seconds, so most tests start from a copy."""
    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.chdir(path.parent)
        client(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def database(empty_database):
    return Path(shutil.copy(empty_database, "mlflow.db")).absolute()


@pytest.fixture
def dead_port():
    """A port that refuses connections until it is told to listen."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def client(uri=None):
    from mlflow import MlflowClient

    return MlflowClient(uri or f"sqlite:///{Path.cwd()}/mlflow.db")


def stored_runs(uri=None):
    experiments = [experiment.experiment_id for experiment in client(uri).search_experiments()]
    return client(uri).search_runs(experiments)


def history(run, name, uri=None):
    return sorted((metric.step, metric.value) for metric in client(uri).get_metric_history(run.info.run_id, name))


def assert_as_in_the_csv(run, folder, uri=None):
    for name in {name for row in runs.rows(folder) for name in row} - {"step"}:
        assert history(run, name, uri) == sorted(runs.column(folder, name).items()), name


def url_of(bound):
    return f"http://127.0.0.1:{bound.getsockname()[1]}"


@slow
def test_a_killed_run_goes_on_as_the_same_run_with_each_step_once(database):
    noisy = [*NOISY, "log_interval=1ba", "checkpoint.interval=null"]
    cli("fit", *noisy, "output_dir=unbroken")
    labels = ["tags=[old,kept]", "note=first"]
    spawn("fit", *noisy, *MLFLOW, *labels, *sabotage("SIGKILL", 6), "output_dir=run", status=-signal.SIGKILL)
    with Path("run/mlflow/journal.jsonl").open("a") as journal:
        journal.write('{"kind": "metr')
    assert upload(["run"]) == 0
    (killed,) = stored_runs()
    assert killed.info.status == "RUNNING" and history(killed, "train/loss")[-1][0] == 5
    assert killed.data.tags["old"] == "true" and killed.data.tags["mlflow.note.content"] == "first"
    client().set_tag(killed.info.run_id, "by_hand", "yes")

    Path("run").rename("moved")
    out = cli("resume", "moved", "tags=[kept,new]", "note=null", "checkpoint.keep=5").out
    (run,) = stored_runs()
    assert run.info.run_id == killed.info.run_id and run.info.run_id in out
    assert run.info.status == "FINISHED"
    assert client().get_experiment(run.info.experiment_id).name == "quickstart"
    runs.assert_same_ending("moved", "unbroken")
    assert_as_in_the_csv(run, "unbroken")
    tags = run.data.tags
    assert {"kept", "new", "by_hand"} <= set(tags) and not {"old", "mlflow.note.content"} & set(tags)
    assert tags["trainctl.run_id"] == runs.summary("moved")["run_id"]
    assert (run.data.params["checkpoint.keep"], tags["changed.checkpoint.keep"]) == ("2", "5")
    assert run.data.metrics["best/val/loss"] == min(runs.column("moved", "val/loss").values())


@slow
def test_a_new_database_with_odd_names_images_and_text(project):
    Path("run").mkdir()
    logger = MLflowLogger(experiment="it's mine", timeout="10min")
    config = {"tags": ["mlflow.runName", "a=b"], "long": "x" * 9000, "many": {f"k{n}": n for n in range(150)}}
    logger.start(Path("run"), config, 0)
    logger.log({"val/f1 (café?)": 0.5, "../up": 1, "a//b": 2, "nan": math.nan}, 1)
    logger.log({f"wide/{n}": n for n in range(1200)}, 2)
    logger.log_images("../pictures", [Image.new("RGB", (300, 5), "red")], [""], 2)
    logger.log_text("samples", "<b>hello</b>", 2)
    logger.close("finished")

    (run,) = stored_runs()
    assert run.info.run_name == "run" and {"mlflow_runName", "a_b"} <= set(run.data.tags)
    metrics = run.data.metrics
    assert (metrics["val/f1 _café__"], metrics["_/up"], metrics["a/_/b"], metrics["wide/1199"]) == (0.5, 1, 2, 1199)
    assert math.isnan(metrics["nan"]) and run.data.params["many.k149"] == "149"
    artifacts = Path(run.info.artifact_uri)
    assert artifacts.is_relative_to(project / "mlartifacts")
    assert (artifacts / "samples/text/step-000002.txt").read_text() == "<b>hello</b>"
    with Image.open(artifacts / "_/pictures/step-000002.png") as picture:
        assert (picture.size, picture.getpixel((0, 0))) == ((300, 5), (255, 0, 0))
    assert not list(project.glob(".mlflow-*"))


def test_a_server_that_never_answers_stops_nothing_and_loses_nothing(database, dead_port, monkeypatch):
    dead_port.listen()
    silent = ["+logger=[mlflow]", "logger.mlflow.timeout=0.1sec", f"logger.mlflow.tracking_uri={url_of(dead_port)}"]
    stopped = cli("fit", *job(), *silent, *sabotage("SIGTERM", 2), "output_dir=run", status=143)
    assert "MLflow lacks some of this run" in stopped.err
    assert upload(["run"]) == 0
    assert [run.info.status for run in stored_runs()] == ["KILLED"]

    shutil.copytree("run", "copy")
    assert "-m trainctl.loggers.mlflow run" in cli("resume", "run").out
    with pytest.raises(ZeroDivisionError):
        cli("resume", "copy", *sabotage("raise", 4, mark="again"))
    for _ in range(2):
        assert upload(["run", "copy"]) == 0
    by_name = {run.info.run_name: run for run in stored_runs()}
    assert {name: run.info.status for name, run in by_name.items()} == {"run": "FINISHED", "copy": "FAILED"}
    for name, run in by_name.items():
        assert_as_in_the_csv(run, name)
    assert upload(["absent"]) == 1


@slow
def test_a_server_that_comes_up_late_gets_everything(database, dead_port):
    url = url_of(dead_port)
    Path("run").mkdir()
    logger = MLflowLogger(tracking_uri=url, timeout="10min")
    warned = threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainctl.utils.messages.log.warning", lambda message: warned.set())
        logger.start(Path("run"), {"name": "late"}, 0)
        logger.log({"loss": 1.0}, 1)
        assert warned.wait(240)

    # These are the variables with which `mlflow server` configures the application that it runs.
    settings = {"_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{database}", "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true"}
    settings |= {"_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/", "_MLFLOW_SERVER_ARTIFACT_DESTINATION": "served"}
    dead_port.listen()
    program = "import sys, uvicorn; uvicorn.run('mlflow.server.fastapi_app:app', fd=int(sys.argv[1]), lifespan='off')"
    command = [sys.executable, "-c", program, str(dead_port.fileno())]
    server = subprocess.Popen(command, env=os.environ | settings, pass_fds=[dead_port.fileno()])
    try:
        deadline = time.monotonic() + 240
        while not any(run.data.metrics for run in stored_runs()):  # while the run is live
            assert time.monotonic() < deadline and server.poll() is None
            time.sleep(0.5)
        logger.log({"loss": 0.5}, 2)
        logger.log_text("samples", "hello", 2)
        logger.close("finished")
        (run,) = stored_runs(url)
        assert (run.info.status, history(run, "loss", url)) == ("FINISHED", [(1, 1.0), (2, 0.5)])
        assert [path.read_text() for path in Path("served").rglob("*.txt")] == ["hello"]
    finally:
        server.kill()
        server.wait()


@slow
def test_no_secret_reaches_the_store_or_the_log(database, dead_port, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-variable")
    uri = url_of(dead_port).replace("//", "//ada:hunter2-password@")
    secrets = [f"logger.mlflow.tracking_uri='{uri}'", "note=${oc.env:MY_TOKEN}", "tags=[token=hunter2-tag]"]
    result = cli("fit", *job(), *MLFLOW, *secrets, "output_dir=run")
    assert "MLflow failed. Training is not affected" in result.err
    assert upload(["run"]) == 0
    assert "ada:${oc.env:" in stored_runs()[0].data.params["logger.mlflow.tracking_uri"]
    assert "hunter2" not in result.out + result.err
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_stored_config_cannot_send_credentials_to_its_own_server(dead_port, monkeypatch):
    url = url_of(dead_port).replace("//", "//ada@")  # only the plain spellings count as this machine
    cli("fit", *job(), "output_dir=run")
    entry = f"logger:\n  mlflow: {{_target_: trainctl.loggers.MLflowLogger, tracking_uri: '{url}'}}\n"
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("logger:\n", entry))
    assert "would get this machine's MLflow credentials" in refused("resume", "run")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    assert "is finished" in refused("resume", "run")  # which is checked after the trust, and before any logger starts


def test_mistakes():
    assert "must be a time" in refused("fit", "+logger=[mlflow]", "logger.mlflow.timeout=2ep")
