"""Frozen means unchanged."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support import runs, toys
from tests.support.commands import SGD, cli, job, refused, sabotage
from tests.support.meta import meta_steps
from tests.support.processes import spawn
from trainctl.algorithms.weights.freeze import Freeze
from trainctl.models import CifarResNet

RESNET = [
    *job("pictures", None, 32, 8),
    "model=resnet20",
    "model.depth=8",
    "model.width=4",
    "optimizer.weight_decay=0.1",
]
MLP = [*job(), *SGD, "model.batchnorm=true", "optimizer.weight_decay=0.1"]

ODD = """
from torch import nn
def model():
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 32))
    return nn.Sequential(nn.Sequential(first, nn.BatchNorm1d(32, affine=False), nn.LazyLinear(8)), nn.Linear(8, 3))
def fixed():
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3))
    model[0].bias.requires_grad = False
    return model
"""


def unchanged(run, model):
    return {name for name, value in runs.tensors(run).items() if value.equal(model.state_dict()[name])}


@pytest.mark.parametrize(
    ("overrides", "starts"),
    [
        (["freeze=backbone"], ("conv1", "bn1", "layer")),
        (["freeze=head"], ("fc",)),
        (["freeze=[conv1,layer1]"], ("conv1", "layer1")),
        (["freeze=layer*"], ("layer",)),
        (["+freeze.layer2.0.bn1=1dur"], ("layer2.0.bn1",)),
        (
            ["freeze=backbone", "+algorithm=[ema,sam,ghost_batchnorm]", "algorithm.ghost_batchnorm.ghost_batch_size=4"],
            ("conv1", "bn1", "layer"),
        ),
    ],
)
def test_frozen_weights_and_statistics_stay_and_all_else_moves(overrides, starts):
    cli("fit", *RESNET, *overrides, "eval_interval=1ba", *sabotage("SIGTERM", 2), "output_dir=run", status=143)
    cli("resume", "run")
    torch.manual_seed(0)
    model = CifarResNet(3, depth=8, width=4)
    assert unchanged("run", model) == {name for name in model.state_dict() if name.startswith(starts)}


def test_thawing_equals_a_hand_written_loop():
    err = cli(
        "fit", *MLP, "freeze={backbone:2ba,1:4ba}", "scheduler=constant", "loader.shuffle=false", "output_dir=run"
    ).err
    torch.manual_seed(0)
    model = toys.mlp(batchnorm=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
    for step, (inputs, labels) in enumerate(2 * list(torch.utils.data.DataLoader(toys.points(), 16))):
        model[0].requires_grad_(step >= 2)
        model[1].requires_grad_(step >= 4).train(step >= 4)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), 1e-6)
    assert "Frozen until 2ba: backbone, 72 parameters in 0, 1." in err


@pytest.mark.parametrize(("optimizer", "stop"), [("sgd", 2), ("adamw", 3), ("muon", 4)])
def test_resume_around_the_thaw_is_exact(optimizer, stop):
    arguments = [*MLP, f"optimizer={optimizer}", "freeze.backbone=1ep"]
    cli("fit", *arguments, "output_dir=whole")
    cli("fit", *arguments, *sabotage("SIGTERM", stop), "output_dir=stopped", status=143)
    cli("resume", "stopped")
    runs.assert_same_ending("whole", "stopped")


def test_what_is_frozen_for_good_has_no_optimizer_state_and_can_be_thawed_at_a_resume():
    cli("fit", *MLP, "freeze=backbone", "output_dir=run")
    assert {name.split("/")[2] for name in runs.tensors("run", "state") if "momentum" in name} == {"4.weight", "4.bias"}
    before = runs.tensors("run")["0.weight"].clone()
    cli("resume", "run", "freeze=null", "max_duration=3ep")
    assert not before.equal(runs.tensors("run")["0.weight"])


@pytest.mark.parametrize("pattern", ["0", "backbone"])
def test_spectral_norm_lazy_layers_and_norms_without_parameters_stay_too(pattern):
    Path("odd.py").write_text(ODD)
    arguments = [*job(model=None), "model._target_=odd.model", f"freeze={pattern}"]
    cli("fit", *arguments, "max_duration=1ba", "output_dir=early")
    cli("fit", *arguments, "output_dir=late")
    early, late = runs.tensors("early"), runs.tensors("late")
    assert {name for name in late if not late[name].equal(early[name])} == {"1.weight", "1.bias"}


def test_a_thaw_leaves_alone_what_the_model_itself_froze():
    Path("odd.py").write_text(ODD)
    state = meta_steps([*job(model=None), "model._target_=odd.fixed", "freeze.0=1ba"])
    assert [parameter.requires_grad for parameter in state.model[0].parameters()] == [True, False]


def test_release_gives_the_model_back_as_it_was():
    model, freeze = toys.mlp(), Freeze("backbone")
    freeze.modify_model(model)
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, False, True, True]
    freeze.release()
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("freeze=layr1", "no parameter matches 'layr1'. Did you mean 'layer1'"),
        ("freeze=conv2", "'*.conv2'"),
        ("freeze=[backbone,head]", "no trainable parameters"),
        ("freeze={*:1ep}", "nothing to train"),
        ("freeze.backbone=2", "'freeze.backbone': '2' needs a unit"),
        ("freeze.backbone=5tok", "counts no tokens"),
        ("freeze=true", "'freeze' must be"),
    ],
)
def test_mistakes_in_freeze_are_named(override, words):
    assert words in refused("fit", *RESNET, override)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "freeze"), [("ddp", "freeze.0=1ep"), ("fsdp", "freeze=0.bias")])
@pytest.mark.parametrize("optimizer", ["muon", "decoupled_adamw"])
def test_two_ranks_freeze_and_group_as_one_does(strategy, freeze, optimizer):
    arguments = [*job(), freeze, f"optimizer={optimizer}", "layer_decay=0.5", "decay_norm_and_bias=false"]
    cli("fit", *arguments, "output_dir=one")
    spawn("fit", *arguments, "devices=2", f"strategy={strategy}", "output_dir=two")
    runs.assert_close(runs.tensors("one"), runs.tensors("two"), 1e-5)
