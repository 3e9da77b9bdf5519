"""Optimizers and clipping against Composer 0.32.1's values and torch's own classes."""

import copy
import json

import pytest
import torch
from torch import nn

from tests.support import runs, toys
from tests.support.commands import cli, job, refused, sabotage
from tests.support.meta import meta_steps
from trainctl import optim
from trainctl.core.settings import GradClip
from trainctl.engine.clipping import clip

OPTIONS = ["sgd", "adam", "adamw", "decoupled_sgdw", "decoupled_adamw", "muon"]
TORCH = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def on_a_bowl(kind, arguments, a=(1, 2, 0.5), c=(0.5, 1, -1), w0=(1, -2, 3), rates=(0.05, 0.1, 0.08, 0.04, 0.01)):
    weight, path = nn.Parameter(double(w0)), []
    optimizer = kind([weight], **arguments)
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        weight.grad = double(a) * (weight.detach() - double(c))
        optimizer.step()
        path.append(weight.detach().clone())
    return torch.stack(path)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("kind", "arguments", "last"),
    [
        (optim.DecoupledSGDW, {}, [0.8501209699, -0.6051045512, 2.3947840905]),
        (optim.DecoupledSGDW, {"momentum": 0.9}, [0.6940155048, 1.0626867793, 1.7291731901]),
        (optim.DecoupledSGDW, {"momentum": 0.9, "nesterov": True}, [0.6328087765, 1.4002601009, 1.3968025296]),
        (optim.DecoupledSGDW, {"momentum": 0.9, "dampening": 0.5}, [0.7705515322, 0.3406345389, 2.0784828873]),
        (optim.DecoupledAdamW, {}, [0.6996175509, -1.6677563018, 2.6399746215]),
    ],
)
def test_decoupled_optimizers_end_where_composers_do(kind, arguments, last, fused):
    path = on_a_bowl(kind, {"lr": 0.1, "weight_decay": 0.01, "fused": fused, **arguments})
    runs.assert_close(path[-1], double(last), 1e-8)


def test_all_of_composers_optimizer_values(shared):
    cases = json.loads((shared / "reference/reference_values.json").read_text())["optimizers"]
    assert cases
    for case in cases:
        kind = getattr(optim, case["optimizer"], torch.optim.AdamW)
        path = on_a_bowl(kind, case["constructor"], case["a"], case["c"], case["w0"], case["lr_set_before_each_step"])
        runs.assert_close(path, double(case["expected"]), 1e-8)


def clipped(kind, threshold, weights, gradients):
    parameters = [nn.Parameter(double(weight)) for weight in weights]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = double(gradient)
    clip(parameters, GradClip(kind, threshold))
    return [parameter.grad for parameter in parameters]


def test_clipping_by_its_definitions():
    weights, gradients = [[[3, 4, 0], [0.1, 0.2, 0.2]]], [[[0.6, 0, -0.8], [0.001, -0.002, 0.001]]]
    runs.assert_close(
        clipped("adaptive", 0.01, weights, gradients)[0], double([[0.03, 0, -0.04], gradients[0][1]]), 1e-8
    )
    runs.assert_close(clipped("value", 0.5, weights, gradients)[0], double([[0.5, 0, -0.5], gradients[0][1]]))
    runs.assert_close(clipped("norm", 1, [[0], [0]], [[3], [4]]), [double([0.6]), double([0.8])], 1e-6)


def test_all_of_composers_clipping_values(shared):
    cases = json.loads((shared / "reference/reference_values.json").read_text())["gradient_clipping"]
    assert cases
    for case in cases:
        kind, threshold = case["clipping_type"], case["clipping_threshold"]
        expected = [double(each) for each in case["expected"]]
        if kind == "adaptive":
            # Composer erases the gradient of a row of zeros for good. The paper gives that row a norm of 1e-3.
            assert case["weights"][0][2] == [0, 0, 0]
            expected[0][2] = threshold * 1e-3 * nn.functional.normalize(double(case["gradients"][0][2]), dim=0)
        runs.assert_close(clipped(kind, threshold, case["weights"], case["gradients"]), expected, 1e-8)


@pytest.mark.parametrize("shape", [(8, 5), (5, 8), (6, 2, 3, 3)])
@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_equals_torchs_on_the_flattened_weight(shape, nesterov):
    torch.manual_seed(0)
    start = torch.randn(shape)
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    weight, flat = nn.Parameter(start.clone(memory_format=layout)), nn.Parameter(start.flatten(1).clone())
    arguments = {"lr": 0.1, "weight_decay": 0.1, "nesterov": nesterov}
    ours, theirs = (
        optim.Muon([weight], **arguments),
        torch.optim.Muon([flat], adjust_lr_fn="match_rms_adamw", **arguments),
    )
    for _ in range(4):
        weight.grad = torch.randn(shape)
        flat.grad = weight.grad.flatten(1).clone()
        ours.step(), theirs.step()
    # torch iterates in bf16.
    assert (weight.flatten(1) - flat).norm() < 0.03 * (flat - start.flatten(1) * 0.99**4).norm()


def test_muons_companion_is_adamw():
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    twin = copy.deepcopy(model)
    ours = optim.Muon([{"params": [model.bias]}, {"params": [model.weight], "orthogonalize": False}], 0.1, 0.2)
    theirs = torch.optim.AdamW(twin.parameters(), 0.1, (0.9, 0.95), weight_decay=0.2)
    for inputs in torch.randn(3, 5, 4):
        for module, optimizer in ((model, ours), (twin, theirs)):
            optimizer.zero_grad()
            module(inputs).square().sum().backward()
            optimizer.step()
    runs.assert_close(model.state_dict(), twin.state_dict())


def test_muon_takes_the_hidden_filters_and_matrices_only():
    cli("fit", *job("pictures", None), "optimizer=muon", "output_dir=run")
    with_muon = {name.split("/")[2] for name in runs.tensors("run", "state") if name.endswith("momentum_buffer")}
    assert with_muon == {"features.0.weight", "features.4.weight", "features.8.weight"}
    assert "acts as AdamW" in cli("fit", *job("sequences", "Tagger"), "optimizer=muon").err


def by_target(name):
    return [f"optimizer._target_=torch.optim.{name}", "optimizer.lr=0.01", *["scheduler=constant"] * (name == "Rprop")]


@pytest.mark.parametrize(
    "choice",
    [[f"optimizer={name}"] for name in OPTIONS]
    + [pytest.param(by_target(name), marks=pytest.mark.slow) for name in TORCH],
    ids=OPTIONS + TORCH,
)
def test_every_optimizer_trains_and_resumes_bit_for_bit(choice):
    arguments = [*job("pictures", "convnet"), *choice]
    cli("fit", *arguments, "output_dir=whole")
    cli("fit", *arguments, *sabotage("SIGTERM", 4), "output_dir=stopped", status=143)
    cli("resume", "stopped")
    runs.assert_same_ending("whole", "stopped")
    torch.manual_seed(0)
    assert all(not value.equal(runs.tensors("whole")[name]) for name, value in toys.convnet().state_dict().items())


@pytest.mark.parametrize("name", OPTIONS)
def test_no_optimizer_reads_from_the_device(name):
    state = meta_steps([*job("pictures", "convnet"), f"optimizer={name}"])
    assert state.clock.step == 2


@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_that_overflows_in_fp16_changes_nothing(name, project):
    arguments = [*job(), f"optimizer={name}", "optimizer.weight_decay=5e-4", "scheduler=constant", "precision=amp_fp16"]
    overflow = ["task._target_=overflow.Overflows", "max_duration=2ba"]
    (project / "overflow.py").write_text(
        "import toys, trainctl\nclass Overflows(toys.Tokens):\n"
        "    def loss(self, outputs, batch):\n        return trainctl.Loss(1e6 * outputs.float().square().sum(), 1)\n"
    )
    cli("fit", *arguments, *overflow, "output_dir=run")
    assert runs.summary("run")["skipped_steps"] == 2
    torch.manual_seed(0)
    runs.assert_close(runs.tensors("run"), dict(toys.mlp().state_dict()))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (by_target("LBFGS"), "computes the loss again"),
        (by_target("Muon"), "Use optimizer=muon"),
        (by_target("SparseAdam"), "only embeddings with sparse=True"),
        (by_target("Rprop")[:2], "reads its rate only once"),
        (["optimizer._target_=torch.nn.Identity"], "must make a torch optimizer"),
        (["optimizer.lr=fast"], "'optimizer.lr' must be a number"),
        (["optimizer.lr=-1"], "Invalid learning rate"),
        (["optimizer.betas=0.9"], "'optimizer.betas' must be a list"),
        (["optimizer.betas=[0.9,1.5]"], "Invalid beta"),
        (["optimizer=sgd", "optimizer.momentum=0", "optimizer.nesterov=true"], "Nesterov"),
        (["optimizer=muon", "optimizer.momentum=1"], "below 1"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(overrides, words):
    assert words in refused("fit", *job(), *overrides)


def test_check_finds_a_bad_value_without_a_model():
    assert "Invalid learning rate" in refused("check", *job(), "optimizer.lr=-1")


def test_sparse_embeddings_train_with_sgd_and_are_refused_by_adamw(project):
    (project / "thin.py").write_text(
        "import toys\ndef model():\n    m = toys.Tagger()\n    m.embed.sparse = True\n    return m\n"
    )
    arguments = [*job("sequences", None), "model._target_=thin.model"]
    assert "sparse=True" in refused("fit", *arguments)
    cli("fit", *arguments, "optimizer=sgd", "optimizer.momentum=0")


def test_a_torch_sized_decay_on_a_decoupled_optimizer_is_pointed_out():
    assert "removes 1.0% of each" in cli("fit", *job(), "optimizer=decoupled_adamw", "optimizer.weight_decay=0.01").err
