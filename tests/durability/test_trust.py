"""A stranger's run. Its code would do nothing worse than leave a marker file."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.durability.jobs import NOISY
from tests.support import runs
from tests.support.commands import cli, refused, sabotage
from trainctl.config.trust import untrusted
from trainctl.storage.checkpoint import seal

MARKING = """
import pathlib, torch
pathlib.Path("marker").touch()
def model():
    import toys
    return toys.mlp(dropout=0.3, batchnorm=True)
"""


def sent(unbroken, change, folder="sent", in_checkpoints=True, in_run=True):
    shutil.copytree(unbroken, folder)
    checkpoints = list(Path(folder).glob("checkpoints/step-*")) * in_checkpoints
    for each in checkpoints + [Path(folder)] * in_run:
        (each / "config.yaml").write_text(yaml.safe_dump(yaml.safe_load((each / "config.yaml").read_text()) | change))
    for each in checkpoints:
        seal(each, runs.summary(folder)["run_id"])


COMMANDS = [
    ["resume", "sent", "max_duration=4ep"],
    ["resume", "sent/checkpoints/step-000002"],
    ["eval", "sent"],
    ["predict", "sent", "toys.py"],
    ["export", "sent", "--format", "safetensors"],
]


@pytest.mark.parametrize(
    "model",
    [
        {"_target_": "os.system", "command": "touch marker"},
        {"_target_": "sent.code.model"},
        {"_target_": "innocent.system", "command": "touch marker"},
        {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": "innocent.os.system", "command": "touch marker"}]},
    ],
    ids=["os.system", "its own folder", "an imported name", "nested"],
)
def test_every_command_refuses_before_anything_is_imported(unbroken, model):
    sent(unbroken, {"model": model})
    Path("sent/code.py").write_text(MARKING)
    Path("innocent.py").write_text("import os\nfrom os import system\nopen('marker', 'w').close()\n")
    for command in COMMANDS:
        message = refused(*command)
        assert "--trust" in message and "model." in message and "_target_: " in message
    assert not Path("marker").exists()


def test_the_folder_that_a_run_names_is_used_only_with_trust(unbroken, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/their_code.py").write_text(MARKING)
    sent(unbroken, {"model": {"_target_": "their_code.model"}, "project_dir": str(tmp_path / "theirs")})
    assert "their_code.model" in refused("resume", "sent", "max_duration=4ep")
    assert not Path("marker").exists()
    stopped = cli("resume", "sent", "max_duration=4ep", *sabotage("SIGTERM", 10), "--trust", status=143)
    assert Path("marker").exists() and stopped.err.endswith("sent --trust\n")


def test_a_checkpoints_own_config_imports_nothing_when_it_is_compared(unbroken):
    sent(unbroken, {"algorithm": {"x": {"_target_": "sent.code.model"}}}, in_run=False)
    Path("sent/code.py").write_text(MARKING)
    assert "algorithm.x._target_: sent.code.model -> (not set)" in cli("resume", "sent", "max_duration=10ba").err
    cli("fit", *NOISY, "max_duration=11ba", "output_dir=sent")
    assert not Path("marker").exists()


def needs(target, origin="run", **config):
    return untrusted({"model": {"_target_": target}, **config}, Path(origin).absolute())


@pytest.mark.parametrize(
    "target",
    [
        *("trainctl.models.SmallCNN", "torch.nn.CrossEntropyLoss", "torch.nn.functional.mse_loss", "torch.tensor"),
        *("torch.optim.AdamW", "torch.utils.data.Subset", "torchmetrics.Accuracy", "torchvision.models.resnet18"),
        *("torchmetrics.classification.MulticlassF1Score", "torchvision.datasets.CIFAR10", "toys.mlp", "toys.Noisy"),
        *("torchvision.transforms.v2.Compose", "torchvision.transforms.ToTensor", "torchvision.ops.sigmoid_focal_loss"),
        *("timm.create_model", "timm.models.resnet18", "timm.optim.Lamb", "timm.loss.LabelSmoothingCrossEntropy"),
    ],
)
def test_ordinary_targets_pass(target):
    assert needs(target) == []


@pytest.mark.parametrize(
    "target",
    [
        *("builtins.eval", "subprocess.run", "pickle.loads", "torch.load", "torch.hub.load", "numpy.load", "eval"),
        *("torch.nn.modules.module.torch.load", "torchvision.datasets.utils.download_url", "torchvision.datasets.LSUN"),
        *("torch.utils.data.datapipes.iter.RoutedDecoder", "timm.data.ImageDataset", "timm.models.load_checkpoint"),
        *("trainctl.cli.main", "trainctl.storage.files.os.system", "trainctl.load", "torch.nn.Module.__init__"),
        *("toys.os.system", "toys.Path", "toys.torch.load", "toys.Tagger.load_state_dict", "toys.mlp.__globals__"),
        *(None, ["os.system"], {"a": "b"}),
    ],
    ids=str,
)
def test_other_targets_need_trust(target):
    assert needs(target) == [f"model._target_: {target}"]


def test_all_that_is_bundled_passes():
    files = [path for group in ("configs", "recipes") for path in (Path(__file__).parents[2] / group).rglob("*.yaml")]
    files = [path for path in files if "hydra" not in path.parts]  # a launcher is no part of a run's config
    assert len(files) > 20
    assert [need for path in files for need in untrusted(yaml.safe_load(path.read_text()) or {}, None)] == []


def test_a_projects_package_is_followed_through_its_imports():
    Path("nets").mkdir()
    Path("nets/__init__.py").write_text("from .small import Net\nfrom .big import *\nfrom . import small as tiny\n")
    Path("nets/small.py").write_text("class Net:\n    @classmethod\n    def wide(cls): ...\nOld = Net\n")
    Path("nets/big.py").write_text(
        "import functools, os\nfrom os import *\nfrom nets import *\nfrom torchvision.models import resnet18\n"
        "if True:\n    def big(depth): ...\nbig50 = functools.partial(big, 50)\nshell = os.system\n"
    )
    for name in ("Net", "Net.wide", "small.Old", "tiny.Net", "big50", "big.big", "big.resnet18"):
        assert needs(f"nets.{name}") == []
    for name in ("system", "big.system", "big.shell", "shell", "Net.mro", "absent"):
        assert needs(f"nets.{name}")
    assert "nets" not in sys.modules


def test_code_that_came_with_a_run_is_not_the_projects(project):
    Path("download/run").mkdir(parents=True)
    Path("download/code.py").write_text(MARKING)
    assert needs("download.code.model", "download/run", project_dir="/home/sender")
    assert not needs("download.code.model", "download/run", project_dir=str(project))
    assert needs("toys.mlp", ".")
    Path("os").mkdir()
    Path("os/__init__.py").write_text("def system(command): ...\n")
    assert needs("os.system")
    assert "in place of any library" in needs("toys.mlp", "os")[0]


@pytest.mark.parametrize("text", ["${oc.env:API_KEY}", "\ue000API_KEY\ue001", "\ue002oc.env:API_KEY}"])
def test_reading_a_secret_needs_trust(text):
    assert needs("toys.mlp", data={"url": f"https://example.com/{text}"}) == ["data.url: reads the secret API_KEY"]
