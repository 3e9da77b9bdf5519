import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def rank_toys(project):
    shutil.copy(Path(__file__).with_name("rank_toys.py"), project)
