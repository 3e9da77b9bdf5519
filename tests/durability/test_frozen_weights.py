"""Weights that do not change are not stored again and again."""

import json
import shutil
from pathlib import Path

import pytest

from tests.durability.jobs import NOISY, damage
from tests.support import runs, toys
from tests.support.commands import cli, job, refused, sabotage
from tests.support.processes import spawn

MODELS = """
import os, toys
def frozen(dropout, batchnorm):
    model = toys.mlp(dropout=dropout, batchnorm=batchnorm)
    model[0].requires_grad_(False).bias.data += os.path.exists("another base")
    return model
def adapted(dropout, batchnorm):
    model = frozen(dropout, batchnorm)
    model.checkpoint_keys = lambda: {"4.weight", "4.bias"}
    return model
"""
FROZEN_FILE = "model-00002-of-00002.safetensors"


@pytest.fixture(autouse=True)
def models(project, monkeypatch):
    (project / "partly.py").write_text(MODELS)
    monkeypatch.setattr("trainctl.engine.checkpoint.state.FROZEN_APART_BYTES", 100)


def test_a_frozen_backbone_is_on_the_disk_once_and_in_every_copy():
    kind = [*NOISY, "model._target_=partly.frozen", "checkpoint.keep=null"]
    cli("fit", *kind, "output_dir=whole")
    assert len({path.stat().st_ino for path in Path("whole/checkpoints").glob(f"*/{FROZEN_FILE}")}) == 1
    toys.mlp(batchnorm=True).load_state_dict(runs.tensors("whole"))

    shutil.copytree("whole/checkpoints/step-000004", "copy")
    index = json.loads(Path("copy/model.safetensors.index.json").read_text())["weight_map"]
    assert {name for name in index if index[name] == FROZEN_FILE} == {"0.weight", "0.bias"}
    damage("whole/checkpoints/step-000004", FROZEN_FILE)
    cli("resume", "copy", "output_dir=branch")
    assert runs.column("branch", "val/loss")[9] == runs.column("whole", "val/loss")[9]


def test_an_adapter_only_save_resumes_on_its_own_base_and_no_other():
    kind = [*NOISY, "model._target_=partly.adapted"]
    cli("fit", *kind, "output_dir=whole")
    assert not {"0.weight", "0.bias"} & runs.tensors("whole").keys() and "1.running_mean" in runs.tensors("whole")
    cli("fit", *kind, *sabotage("SIGTERM", 4), "output_dir=run", status=143)
    Path("another base").touch()
    assert "it differs in 0.bias" in refused("resume", "run")
    Path("another base").unlink()
    cli("resume", "run")
    runs.assert_same_ending("run", "whole")


@pytest.mark.slow
def test_a_sharded_run_shares_its_frozen_files_too(project):
    (project / "large.py").write_text(
        "import toys, torch\ndef model():\n    model = toys.mlp()\n"
        "    model[0].table = torch.nn.Parameter(torch.ones(4_000_000), requires_grad=False)\n    return model\n"
    )
    sharded = [*job(model=None), "model._target_=large.model", "devices=2", "strategy=fsdp", "checkpoint.interval=2ba"]
    spawn("fit", *sharded, "output_dir=run")
    largest = [folder / "model-00001-rank-00001.safetensors" for folder in Path("run").glob("*/step-*")]
    assert largest[0].stat().st_size > 8_000_000
    assert len(largest) > 1 and len({path.stat().st_ino for path in largest}) == 1
    assert runs.tensors("run")["0.table"].sum() == 4_000_000
