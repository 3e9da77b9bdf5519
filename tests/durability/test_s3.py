"""Checkpoints on S3: s3fs against moto's server, behind a proxy that can fail. All of it is on loopback."""

import math
import os
import shutil
import socket
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tests.durability.jobs import NOISY, litter
from tests.support import runs
from tests.support.commands import cli, refused, sabotage

SECRET = "dummy-secret-key"
URL = "s3://bucket/run"


class Proxy:
    """Once a request holds `trigger`, it drops that connection and those of the next requests, `outage` in all."""

    def __init__(self, port):
        self.trigger, self.outage, self.dropped = None, 0, 0
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._connect, args=(client,), daemon=True).start()

    def _connect(self, client):
        with client, socket.create_connection(("127.0.0.1", self._port)) as server:
            answers = threading.Thread(target=self._pass_on, args=(server, client, lambda data: False), daemon=True)
            answers.start()
            self._pass_on(client, server, self._drops)
            answers.join()

    def _drops(self, data):
        if self.dropped < self.outage and (self.dropped or self.trigger in data):
            self.dropped += 1
            return True
        return False

    def _pass_on(self, source, sink, drops):
        with suppress(OSError):
            while (data := source.recv(65536)) and not drops(data):
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def s3(monkeypatch):
    """The proxy. Its `direct` is a file system that bypasses it."""
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    proxy = Proxy(port)
    settings = {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": SECRET,
        "DEFAULT_REGION": "us-east-1",
        "ENDPOINT_URL": proxy.url,
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
        "MAX_ATTEMPTS": "1",  # so that an outage reaches trainctl without the libraries' own waits
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr("fsspec.config.conf", {})
    s3fs.S3FileSystem.clear_instance_cache()
    proxy.direct = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False)
    proxy.direct.mkdirs("bucket", exist_ok=True)
    yield proxy
    proxy.direct.rm("bucket", recursive=True)
    s3fs.S3FileSystem.clear_instance_cache()
    proxy.close()
    server.stop()


def assert_ends_as(unbroken, s3, run="run"):
    summary = runs.summary(run)
    assert summary["best"] == runs.summary(unbroken)["best"] and summary["metrics"] == runs.summary(unbroken)["metrics"]
    kept = sorted({"step-000008", "step-000009", summary["best_checkpoint"].rpartition("/")[2]})
    assert sorted(path.rpartition("/")[2] for path in s3.direct.ls(URL)) == [".trainctl-run", ".trainctl-writer", *kept]
    for name in ("model.safetensors", "state.safetensors"):
        expected = (unbroken / "checkpoints/step-000009" / name).read_bytes()
        assert s3.direct.cat_file(f"{summary['last_checkpoint']}/{name}") == expected
    assert not litter(run) and not Path(run, "checkpoints").exists()
    assert not any(SECRET.encode() in path.read_bytes() for path in Path(run).rglob("*") if path.is_file())


@pytest.mark.slow
def test_an_outage_in_the_middle_of_a_save_is_ridden_out_or_resumed(unbroken, s3):
    s3.trigger, s3.outage = b"PUT /bucket/run/step-000006/state.json", math.inf
    err = cli("fit", *NOISY, f"checkpoint.dir={URL}", "checkpoint.retries=1", "output_dir=run", status=1).err
    assert f"Error: Could not write {URL}/step-000006: " in err
    assert runs.summary("run")["last_checkpoint"] == f"{URL}/step-000004" and not litter("run")
    assert s3.direct.exists(f"{URL}/step-000006/model.safetensors")
    assert f"Cannot read the checkpoint folder {URL}" in refused("resume", "run")

    s3.trigger, s3.outage, s3.dropped = b"PUT /bucket/run/step-000008/state.json", 6, 0
    err = cli("resume", "run", "checkpoint.retries=9").err
    assert "step-000006 is incomplete" in err and f"Resuming from {URL}/step-000004" in err
    assert s3.dropped == 6 and "Trying again" in err
    assert_ends_as(unbroken, s3)
    assert runs.rows("run") == runs.rows(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("by_url", [False, True], ids=["the same command", "the URL"])
def test_a_run_whose_machine_is_lost_goes_on_from_the_bucket(unbroken, s3, by_url):
    command = ["fit", *NOISY, f"checkpoint.dir={URL}", *sabotage("SIGTERM", 5), "output_dir=run"]
    cli(*command, status=143)
    shutil.rmtree("run")
    s3.direct.pipe_file(f"{URL}/step-000005/state.json", b"{}")
    err = cli(*(["resume", URL, "output_dir=run"] if by_url else command)).err
    assert "step-000005 is damaged" in err and f"Resuming from {URL}/step-000004" in err
    assert_ends_as(unbroken, s3)
    assert "val/loss" in cli("eval", URL, "--json").out


@pytest.mark.slow
def test_a_missing_bucket_is_refused_before_training(s3):
    assert "s3://absent/run" in refused("fit", *NOISY, "checkpoint.dir=s3://absent/run", "output_dir=run")
    assert not Path("run").exists() and not s3.direct.exists("absent")


@pytest.mark.parametrize(
    "url", ["memory://key:hunter2@bucket/run", "memory://key:hun/ter2@b/run", "memory://b?t=hunter2"]
)
def test_credentials_in_a_url_are_neither_printed_nor_stored(url):
    for command in (["fit", *NOISY, f"checkpoint.dir='{url}'", "output_dir=run"], ["resume", url]):
        message = refused(*command)
        assert "cannot hold a password" in message and "ter2" not in message
    assert not Path("run").exists()
