import shutil
from pathlib import Path

import pytest

from tests.durability.jobs import NOISY
from tests.support.commands import cli


@pytest.fixture(autouse=True)
def meddling(project, monkeypatch):
    shutil.copy(Path(__file__).with_name("meddling.py"), project)
    monkeypatch.setattr("trainctl.storage.files.FIRST_RETRY_SECONDS", 0.01)


@pytest.fixture(scope="session")
def _unbroken(tmp_path_factory):
    return tmp_path_factory.mktemp("unbroken") / "run"


@pytest.fixture
def unbroken(_unbroken):
    """The folder of `NOISY` run in one go. It is shared, so only to be read."""
    if not _unbroken.exists():
        cli("fit", *NOISY, "checkpoint.keep=null", f"output_dir={_unbroken}")
    return _unbroken
