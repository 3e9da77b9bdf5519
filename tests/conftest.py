import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads, so that child processes round as this one does

import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import processes

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Every test runs in a project folder of its own, in which `toys` is the user's code."""
    folder = tmp_path / "project"
    folder.mkdir()
    shutil.copy(Path(__file__).parent / "support" / "toys.py", folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TRAINCTL_CACHE", str(tmp_path / "cache"))
    before = set(sys.modules)
    yield folder
    processes.end_all()
    for name in set(sys.modules) - before:
        top = name.partition(".")[0]
        if any(tmp_path.glob(f"*/{top}.py")) or any((folder / top).glob("**/*.py")):
            del sys.modules[name]


@pytest.fixture
def shared():
    """Real data and reference values, which are no part of the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED
