import os
from contextlib import chdir
from importlib.util import find_spec
from unittest import mock

import pytest

from tests.support.commands import cli
from tests.vision import making

collect_ignore_glob = [] if all(map(find_spec, making.LIBRARIES)) else ["test_*.py"]


def _trained(folder, recipe, make, *overrides):
    with chdir(folder), mock.patch.dict(os.environ, TRAINCTL_CACHE=str(folder / "cache")):
        job = [f"+recipe={recipe}", f"data.root={make()}", *making.TINY_MODEL, "batch_size=4", "eval_interval=0.5dur"]
        cli("fit", *job, "param_groups=null", "accelerator=cpu", "loader.num_workers=0", "output_dir=run", *overrides)
    return folder / "run"


@pytest.fixture(scope="session")
def mask_run(tmp_path_factory):
    """A run on `making.paired`, which is beside it."""
    return _trained(
        tmp_path_factory.mktemp("masks"), "segmentation", making.paired, "max_duration=30ba", "task.class_weights=null"
    )


@pytest.fixture(scope="session")
def box_run(tmp_path_factory):
    """A run on `making.coco`, which is beside it."""
    return _trained(
        tmp_path_factory.mktemp("boxes"),
        "detection",
        making.coco,
        "max_duration=60ba",
        "model.channels=32",
        "model.name=fcos",
        "optimizer.lr=0.002",
    )
