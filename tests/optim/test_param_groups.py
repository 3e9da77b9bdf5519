"""Parameter groups, layer-wise decay and the no-decay switch."""

import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

import trainctl
from tests.support import runs, toys
from tests.support.commands import SGD, cli, job, refused, sabotage
from trainctl.models import CifarResNet
from trainctl.optim import ParamGroup
from trainctl.optim.builder import OptimizerPlan


def planned(model, **arguments):
    """Each parameter's group, by the parameter's name."""
    task = model if isinstance(model, trainctl.Task) else trainctl.Task(model)
    optimizers = OptimizerPlan(partial(torch.optim.SGD, lr=1.0, weight_decay=0.1), trainctl.Schedule(), **arguments)(
        task
    )
    groups, names = [group for each in optimizers.values() for group in each.param_groups], task.parameter_names()
    assert len({group["name"] for group in groups}) == len(groups)
    return {names[parameter]: group for group in groups for parameter in group["params"]}


def test_groups_with_their_own_rates_decay_and_schedules_equal_a_hand_written_loop():
    arguments = [*job(), *SGD, "loader.shuffle=false", "model.batchnorm=true", "optimizer.weight_decay=0.1"]
    arguments += ["+param_groups.backbone.lr_scale=0.5", "+param_groups.backbone.options.momentum=0.5"]
    arguments += ["+param_groups.head={lr:0.3,weight_decay:0.2,scheduler:{name:constant,warmup:2ba}}"]
    err = cli("fit", *arguments, "decay_norm_and_bias=false", "output_dir=run").err

    torch.manual_seed(0)
    model = toys.mlp(batchnorm=True)
    groups = [
        {"params": [model[0].weight], "lr": 0.05, "momentum": 0.5, "weight_decay": 0.1},
        {"params": [model[0].bias, *model[1].parameters()], "lr": 0.05, "momentum": 0.5},
        {"params": [model[4].weight], "lr": 0.3, "weight_decay": 0.2},
        {"params": [model[4].bias], "lr": 0.3},
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    shapes = [lambda t: (1 + math.cos(math.pi * t / 6)) / 2] * 2 + [lambda t: min(1, t / 2)] * 2
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, shapes)
    for inputs, labels in 2 * list(torch.utils.data.DataLoader(toys.points(), 16)):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()
    runs.assert_close(runs.tensors("run"), dict(model.state_dict()), 1e-6)
    assert "head (24)" in err and "backbone.no_decay (24)" in err
    assert runs.column("run", "lr") == runs.column("run", "lr/head") != runs.column("run", "lr/backbone")


def test_a_groups_scheduler_is_stored_whole_and_resumes():
    arguments = [
        *job(),
        "param_groups.head.scheduler=plateau",
        "param_groups.0.scheduler.warmup=3ba",
        "layer_decay=0.5",
    ]
    arguments += ["eval_interval=1ba", "optimizer.lr=1e-9"]
    cli("fit", *arguments, "output_dir=whole")
    cli("fit", *arguments, *sabotage("SIGTERM", 2), "output_dir=stopped", status=143)
    cli("resume", "stopped")
    runs.assert_same_ending("whole", "stopped")
    assert [rate * 1e9 for rate in runs.column("whole", "lr/head.depth1").values()] == pytest.approx(
        [1] * 4 + [0.1] * 2
    )
    assert [rate * 2e9 for rate in runs.column("whole", "lr/0.depth0").values()] == pytest.approx(
        [0, 1 / 3, 2 / 3, 1, 0.75, 0.25]
    )
    stored = yaml.safe_load(Path("whole/config.yaml").read_text())["param_groups"]["head"]["scheduler"]
    assert stored["_target_"] == "trainctl.optim.PlateauSchedule" and stored["patience"] == 3


@pytest.mark.parametrize("order", [list, reversed])
def test_overlapping_groups_add_up_and_the_part_overrules_the_whole(order):
    groups = {
        "backbone": ParamGroup(lr_scale=0.1, options={"momentum": 0.5}),
        "layer3": ParamGroup(lr=0.7),
        "biases": ParamGroup("*.bias", weight_decay=0.0),
    }
    found = planned(CifarResNet(3, depth=8), param_groups=dict(order(groups.items())))
    settings = {name: (g["name"], g["lr"], g["momentum"], g["weight_decay"]) for name, g in found.items()}
    assert settings["conv1.weight"] == ("backbone", 0.1, 0.5, 0.1)
    assert settings["layer3.0.conv1.weight"] == ("layer3", 0.7, 0.5, 0.1)
    assert settings["layer3.0.bn1.bias"] == ("biases+layer3", 0.7, 0.5, 0)
    assert settings["fc.bias"] == ("biases", 1, 0, 0)
    assert settings["fc.weight"] == ("rest", 1, 0, 0.1)


def test_a_pattern_starts_at_the_top_and_ends_at_a_dot():
    model = nn.Sequential(*(nn.Sequential(nn.Identity(), nn.Linear(1, 1, bias=False)) for _ in range(12)))
    found = planned(model, param_groups={"1": ParamGroup(lr=0.5)})
    assert [name for name, group in found.items() if group["lr"] == 0.5] == ["1.1.weight"]


def test_norms_and_biases_are_found_by_type_and_not_by_name():
    class LlamaRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2))

    layers = {
        "a": nn.LayerNorm((2, 2)),
        "b": nn.GroupNorm(1, 2),
        "c": LlamaRMSNorm(),
        "d": nn.InstanceNorm1d(2, affine=True),
    }
    layers |= {
        "bn_norm": nn.Linear(2, 2),
        "rnn": nn.GRU(2, 2),
        "attend": nn.MultiheadAttention(2, 1),
        "act": nn.PReLU(),
    }
    found = planned(nn.ModuleDict(layers), decay_norm_and_bias=False)
    assert {name for name, group in found.items() if group["weight_decay"]} == {
        *("bn_norm.weight", "rnn.weight_ih_l0", "rnn.weight_hh_l0"),
        *("attend.in_proj_weight", "attend.out_proj.weight", "act.weight"),
    }


def test_layer_decay_on_a_resnet_goes_by_block():
    rates = {name: group["lr"] for name, group in planned(CifarResNet(3, depth=14), layer_decay=0.5).items()}
    starts = ["fc", "layer3.1", "layer3.0", "layer2.1", "layer2.0", "layer1.1", "layer1.0", ("conv1", "bn1")]
    for height, start in enumerate(starts):
        assert {rate for name, rate in rates.items() if name.startswith(start)} == {0.5**height}


@pytest.mark.slow
def test_layer_decay_on_transformers_goes_by_block_as_timms_does():
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    model = timm.create_model("vit_tiny_patch16_224", depth=4)
    theirs = pytest.importorskip("timm.optim").param_groups_layer_decay(model, layer_decay=0.75)
    scales = {parameter: group["lr_scale"] for group in theirs for parameter in group["params"]}
    scales |= dict.fromkeys(model.norm.parameters(), 1.0)  # timm puts the final norm with the last block
    ours = planned(model, layer_decay=0.75)
    assert {name: ours[name]["lr"] for name in ours} == {name: scales[p] for name, p in model.named_parameters()}

    config = transformers.BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=2, num_attention_heads=1)
    ours = planned(transformers.BertForSequenceClassification(config), layer_decay=0.5)
    for height, start in enumerate(
        [("classifier", "bert.pooler"), "bert.encoder.layer.1", "bert.encoder.layer.0", "bert.emb"]
    ):
        assert {group["lr"] for name, group in ours.items() if name.startswith(start)} == {0.5**height}


def test_a_task_with_two_optimizers_needs_a_match_in_only_one():
    class Pair(trainctl.Task):
        def parameter_sets(self):
            return dict(self.model.items())

    task = Pair(nn.ModuleDict({"generator": toys.mlp(), "critic": toys.mlp()}))
    found = planned(task, param_groups={"critic": ParamGroup(lr_scale=4)}, decay_norm_and_bias=False)
    assert {group["name"]: group["lr"] for group in found.values()} == {
        "generator.rest": 1,
        "generator.rest.no_decay": 1,
        "critic": 4,
        "critic.no_decay": 4,
    }


def test_a_tasks_own_parameter_can_have_a_group():
    task = trainctl.Task(toys.mlp())
    task.temperature = nn.Parameter(torch.ones(()))
    found = planned(
        task, param_groups={"task.temperature": ParamGroup(lr=0.01), "backbone": ParamGroup(lr=0.5)}, layer_decay=0.5
    )
    assert (found["task.temperature"]["lr"], found["0.weight"]["lr"], found["4.weight"]["lr"]) == (0.01, 0.25, 1)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["param_groups.featurs.lr=0.1"], "no parameter matches 'featurs'. Did you mean 'features'"),
        (["param_groups.bias.lr=0.1"], "'*.bias'"),
        (["param_groups.head.rl=0.1"], "Unknown key 'param_groups.head.rl'"),
        (["param_groups.head=0.1"], "'param_groups.head' must be a group of keys"),
        (["param_groups.head.lr=-1"], "must be at least 0"),
        (["param_groups.head={lr:1,lr_scale:1}"], "both lr and lr_scale"),
        (["param_groups.head.match=[]"], "is empty"),
        (["param_groups.rest.lr=1"], "what no group matches"),
        (["param_groups.head.scheduler=cosin"], "Did you mean 'cosine'"),
        (["param_groups.head.scheduler.warmpu=1ep"], "Did you mean 'param_groups.head.scheduler.warmup'"),
        (["param_groups.head.scheduler={name:step,period:0ba}"], "'param_groups.head.scheduler.period' must be more"),
        (["param_groups.head.options.momentum=0.9"], "Unknown key 'param_groups.head.options.momentum'"),
        (["param_groups.head.options.eps=-1"], "Invalid epsilon"),
        (["param_groups.head.lr=1", "param_groups.b={match:*.bias,lr:2}"], "b and head both match head.bias"),
        (["layer_decay=1.5"], "at most 1"),
    ],
)
def test_mistakes_in_groups_are_named(overrides, words):
    assert words in refused("fit", *job("pictures", None), *overrides)


def test_a_group_of_frozen_parameters_is_pointed_out():
    assert (
        "'param_groups.backbone' has no effect"
        in cli("fit", *job(), "freeze=backbone", "param_groups.backbone.lr=1").err
    )
