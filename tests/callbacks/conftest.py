import shutil
import time
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def watched_toys(project):
    shutil.copy(Path(__file__).with_name("watched.py"), project)


@pytest.fixture
def staged_time(monkeypatch, project):
    """Time passes only where `watched` spends it, so every figure is known beforehand."""
    monkeypatch.syspath_prepend(project)
    import watched

    monkeypatch.setattr(time, "perf_counter", watched.now)
    monkeypatch.setattr(time, "monotonic", watched.now)
    return watched
