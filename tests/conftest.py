import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads, so that child processes round as this one does
os.environ["HF_HUB_OFFLINE"] = "1"

import gc
import shutil
import socket
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from tests.support import processes
from trainctl.config.layers import Library

if find_spec("hypothesis"):  # the GPU's tests run without it
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
    settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared"


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through the libraries that the tests have imported


@pytest.fixture(scope="session", autouse=True)
def bundled_defaults_lists_kept():
    """Hydra's choice of files is a quarter of a tiny job's time. Without project configs, it is always the same."""
    compute, known = Library._defaults, {}

    def remembering(library, primary, choices):
        projects = [Path(source.path) for source in library._loader.get_sources() if source.provider == "project"]
        if any((folder / name).exists() for folder in projects for name in ("configs", "recipes")):
            return compute(library, primary, choices)
        key = (primary, *choices)
        if key not in known:
            known[key] = compute(library, primary, choices)
        return known[key]

    with mock.patch.object(Library, "_defaults", remembering):
        yield


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Every test runs in a project folder of its own, in which `toys` is the user's code."""
    folder = tmp_path / "project"
    folder.mkdir()
    shutil.copy(Path(__file__).parent / "support" / "toys.py", folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TRAINCTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")  # as if activated
    before = set(sys.modules)
    yield folder
    processes.end_all()
    for name in set(sys.modules) - before:
        top = name.partition(".")[0]
        if any(tmp_path.glob(f"*/{top}.py")) or any((folder / top).glob("**/*.py")):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could show the difference. The processes that a test starts still sync their files."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def wandb_offline(tmp_path, monkeypatch):
    """W&B runs in processes that `loopback_only` cannot see. They get no login, and only a local address."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    nowhere = "http://127.0.0.1:9"
    settings = {"MODE": "offline", "BASE_URL": nowhere, "ERROR_REPORTING": "false"}
    settings |= {f"{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CONFIG", "CACHE", "DATA")}
    # To describe the machine it would ask Kubernetes and a cloud's metadata service.
    settings |= {"DOCKER": "none", "X_DISABLE_STATS": "true", "X_DISABLE_MACHINE_INFO": "true"}
    settings |= {"X_STATS_COREWEAVE_METADATA_BASE_URL": nowhere}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("NETRC", str(tmp_path / "wandb-home" / "netrc"))


@pytest.fixture(autouse=True)
def mlflow_local(monkeypatch):
    """MLflow uploads from a process of its own too. It gets no server, no credentials and no telemetry."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "DATABRICKS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A test that would download a data set by default fails before it looks the host up."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **named):
        if host not in (None, "127.0.0.1", "::1", "localhost"):
            pytest.fail(f"the test tried to reach {host}")
        return resolve(host, *arguments, **named)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def shared():
    """Real data and reference values, which are no part of the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED
