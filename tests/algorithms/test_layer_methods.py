"""Weight standardization, factorize, the low-precision norms, gyro dropout and AugMix against their definitions."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainctl.algorithms
from tests.algorithms.cases import CASES, NORMED, RESNET, tuned, use
from tests.algorithms.harness import draws, started
from tests.support import runs, toys
from tests.support.commands import cli, refused
from tests.support.fake_cuda import fake_fit
from tests.support.graphs import record_graphs
from trainctl.algorithms import AugMix, Factorize, GyroDropout, WeightStandardization
from trainctl.algorithms.surgery.factorize import Factorized


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def operated(model, algorithm):
    model = copy.deepcopy(model)
    algorithm.modify_model(model)
    return copy.deepcopy(model)  # as EMA and LoRA's merging do


def test_standardized_convolutions_and_their_gradients_equal_timms():
    layers = pytest.importorskip("timm.layers")
    plain = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1, groups=2), layers.Conv2dSame(6, 5, 2), nn.Conv2d(5, 2, 1))
    ours = operated(plain, WeightStandardization(n_last_layers_ignore=1))
    theirs = nn.Sequential(
        layers.StdConv2d(4, 6, 3, groups=2, bias=True, eps=1e-10),
        layers.StdConv2dSame(6, 5, 2, bias=True, eps=1e-10),
        nn.Conv2d(5, 2, 1),
    )
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 4, 7, 7)
    results = [
        (model(images), torch.autograd.grad(model(images).sin().sum(), list(model.parameters())))
        for model in (ours, theirs)
    ]
    torch.testing.assert_close(*results, atol=5e-3, rtol=1e-3)
    WeightStandardization().undo_surgery(ours)
    plain.load_state_dict(ours.state_dict())
    runs.assert_close(plain(images), theirs(images), 1e-4)


def truncated(weight, rank):
    left, values, right = torch.linalg.svd(weight.detach().flatten(1), full_matrices=False)
    return (left[:, :rank] * values[:rank] @ right[:rank]).view_as(weight)


def test_factorized_layers_compute_with_the_truncated_svd():
    convolution = nn.Conv2d(8, 12, 3, stride=2, padding=2, dilation=2, padding_mode="reflect")
    plain = nn.Sequential(convolution, nn.Flatten(), nn.Linear(48, 16), nn.Linear(16, 40, False), nn.Linear(40, 30))
    algorithm = Factorize(min_channels=8, min_features=16, latent_features=5)
    ours = operated(plain, algorithm)
    assert [isinstance(layer, Factorized) for layer in ours] == [True, False, True, True, False]
    for index, rank in ((0, 2), (2, 5), (3, 5)):
        plain[index].weight.data = truncated(plain[index].weight, rank)
        runs.assert_close(ours[index].up.weight.norm(), ours[index].down.weight.norm(), 1e-5)
    images = torch.randn(2, 8, 4, 4)
    runs.assert_close(ours(images), plain(images), 1e-5)
    algorithm.undo_surgery(ours)
    runs.assert_close(ours.state_dict(), plain.state_dict(), 1e-5)


def test_factorize_keeps_ties_and_freezing_and_lets_a_zero_layer_learn():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    nn.init.zeros_(model[3].weight)
    Factorize(min_features=8, latent_features=2).modify_model(model)
    assert model[1].weight is model[0].weight
    assert isinstance(model[2], Factorized) and not any(weight.requires_grad for weight in model[2].parameters())
    model(torch.randn(3, 8)).sum().backward()
    assert model[3].down.weight.grad.any()


def test_load_weights_factorizes_what_was_saved_whole_and_is_refused_where_it_would_be_spoilt():
    short = [*RESNET, "max_duration=1ba"]
    cli("fit", *short, "seed=1", "output_dir=plain")
    cli("fit", *short, *tuned("factorize"), "load_weights=plain", "optimizer.lr=1e-12", "output_dir=thin")
    plain, thin = runs.tensors("plain"), runs.tensors("thin")
    product = thin["layer3.0.conv2.up.weight"].flatten(1) @ thin["layer3.0.conv2.down.weight"].flatten(1)
    runs.assert_close(product, truncated(plain["layer3.0.conv2.weight"], 8).flatten(1), 1e-4)

    standardized = [*short, *use("weight_standardization")]
    assert "allow_pretrained=true" in refused("fit", *standardized, "load_weights=plain")
    cli("fit", *short, *use("weight_standardization", allow_pretrained=True), "load_weights=plain", "output_dir=own")
    cli("fit", *standardized, "load_weights=own")
    assert "trained with weight_standardization" in cli("fit", *short, "load_weights=own").err


@pytest.mark.parametrize(("name", "kernel"), [("groupnorm", "native_group_norm"), ("layernorm", "native_layer_norm")])
def test_on_a_gpu_the_norms_kernel_gets_16_bits_in_place_of_32(name, kernel):
    assert fake_fit(*NORMED).dtypes(kernel) == {torch.float32}
    assert fake_fit(*NORMED, *use(f"low_precision_{name}")).dtypes(kernel) == {torch.bfloat16}


@pytest.mark.parametrize("kind", ["LayerNorm", "GroupNorm"])
def test_a_low_precision_norm_is_the_formula_within_rounding_and_only_in_a_step(kind):
    layer = nn.LayerNorm(6) if kind == "LayerNorm" else nn.GroupNorm(1, 6)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    features = torch.randn(5, 6) * 3 + 1
    algorithm = getattr(trainctl.algorithms, f"LowPrecision{kind}")()
    state = replace(started(trainctl.Algorithm(), (features, torch.arange(5)), layer), precision="amp_bf16")
    algorithm.start(state)
    with torch.autocast("cpu", torch.bfloat16):
        algorithm.before_step(state)
        outputs = layer(features)
        algorithm.after_step(state)
        assert layer(features).dtype is torch.float32
    standard = (features - features.mean(1, keepdim=True)) / features.std(1, correction=0, keepdim=True)
    assert outputs.dtype is torch.bfloat16
    torch.testing.assert_close(outputs.float(), standard * layer.weight + layer.bias, atol=0.03, rtol=0.02)
    outputs.sum().backward()
    runs.assert_close(layer.bias.grad, torch.full((6,), 5.0))


def test_gyro_dropout_trains_sigma_subnetworks_tau_at_a_time():
    model = nn.Sequential(nn.Dropout(0.25), nn.Linear(400, 4))
    algorithm, ones = GyroDropout(sigma=12, tau=4), torch.ones(6, 400)
    state = started(algorithm, (ones, None), model, steps=6)
    by_step = []
    for _ in range(6):
        algorithm.before_step(state)
        algorithm.before_pass(state, 0)
        outputs = model[0](ones)
        algorithm.after_step(state)
        state.clock.advance(6)
        runs.assert_close(outputs.unique(), torch.tensor([0, 4 / 3]), 1e-6)
        by_step.append({tuple(row) for row in (outputs > 0).tolist()})
    assert [len(masks) for masks in by_step] == [4] * 6
    assert by_step[0::2] == by_step[1::2]
    masks = set.union(*by_step)
    assert len(masks) == 12
    assert np.mean(list(masks)) == pytest.approx(0.75, abs=0.03)


@pytest.mark.slow
def test_gyro_dropout_gives_the_same_update_in_microbatches_and_compiled(monkeypatch):
    graphs = record_graphs(monkeypatch)
    gyro = [*CASES["gyro_dropout"], "data.train.size=32"]
    cli("fit", *gyro, "output_dir=whole")
    cli("fit", *gyro, "microbatch_size=3", "output_dir=parts")
    cli("fit", *gyro, "microbatch_size=2", "compile=true", "output_dir=compiled")
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"), 1e-5)
    runs.assert_close(runs.tensors("compiled"), runs.tensors("whole"), 1e-5)
    assert len(graphs) == 1


@pytest.mark.slow
def test_two_ranks_give_the_same_update():
    stack = [*NORMED, "precision=fp32", "+model.dropout=0.3", "max_duration=1ep"]
    stack += [*tuned("augmix", "gyro_dropout", "weight_standardization", "factorize")]
    stack += ["algorithm.factorize.min_features=8", "algorithm.factorize.latent_features=4"]
    cli("fit", *stack, "output_dir=one")
    cli("fit", *stack, "devices=2", "strategy=fsdp", "microbatch_size=3", "output_dir=two")
    runs.assert_close(runs.tensors("two"), runs.tensors("one"), 1e-5)


@pytest.mark.parametrize("depth", [-1, 2])
def test_augmix_is_the_papers_mixture_of_chains(depth):
    images = torch.randint(256, (9, 3, 8, 8)) / 255
    algorithm = AugMix(depth=depth, alpha=0.7, mean=0.5, std=0.25)
    batch = ((images - 0.5) / 0.25, torch.arange(9) % 4)
    mixed, _ = algorithm.transform_batch(started(algorithm, batch), batch, draws(9))

    numbers = draws(9)
    weights, shares = numbers.shared.dirichlet([0.7] * 3, 9), numbers.shared.beta(0.7, 0.7, 9)
    mixtures = torch.zeros_like(images)
    for chain in range(3):
        depths = [depth] * 9 if depth > 0 else [1 + int(3 * value) for value in numbers.uniform()]
        operations = [numbers.uniform(3) for _ in range(depth if depth > 0 else 3)]
        for index, image in enumerate(images):
            pixels = (255 * image[None]).round()
            for uniforms in operations[: depths[index]]:
                pixels = algorithm.augment(pixels, uniforms[index, None])  # RandAugment's tests hold it to Pillow
            mixtures[index] += weights[index, chain] * pixels[0] / 255
    share = torch.from_numpy(shares).float().view(-1, 1, 1, 1)
    runs.assert_close(mixed * 0.25 + 0.5, (1 - share) * images + share * mixtures, 1e-5)


@pytest.mark.slow
def test_the_surgery_compiles_to_one_graph_and_is_in_the_export(monkeypatch):
    graphs = record_graphs(monkeypatch)
    surgery = [*NORMED, *tuned("weight_standardization", "factorize"), "data.train.size=32", "max_duration=2ep"]
    surgery += ["algorithm.factorize.min_features=8", "algorithm.factorize.latent_features=4"]
    surgery += ["+algorithm=[low_precision_groupnorm,low_precision_layernorm]"]
    cli("fit", *surgery, "compile=true", "output_dir=run")
    cli("fit", *surgery, "output_dir=eager")
    runs.assert_close(runs.tensors("run"), runs.tensors("eager"), 1e-5)
    assert len(graphs) == 1

    cli("export", "run", "--format", "pt2", "--output", "model.pt2")
    inputs, labels = toys.pictures(21, seed=1).tensors
    loss = F.cross_entropy(torch.export.load("model.pt2").module()(inputs), labels)
    scores = json.loads(cli("eval", "run", "precision=fp32", "--json").out)
    assert loss.item() == pytest.approx(scores["val/loss"], abs=1e-5)
