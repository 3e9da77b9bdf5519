"""Whitening and identity initialisation against NumPy and their definitions."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.utils.data import IterableDataset

import trainctl
from tests.algorithms.cases import PICTURES, use
from tests.support import runs, toys
from tests.support.commands import cli, sabotage
from trainctl.algorithms import IdentityInit, Whitening
from trainctl.utils.errors import InputError


def reference_filters(images, side, stride, count, epsilon):
    patches = sliding_window_view(images.double().numpy(), (side, side), (2, 3))[:, :, ::stride, ::stride]
    rows = patches.transpose(0, 2, 3, 1, 4, 5).reshape(-1, 3 * side * side)
    _, singular, vectors = np.linalg.svd(rows, full_matrices=False)
    return (vectors / np.sqrt(singular**2 / len(rows) + epsilon)[:, None])[:count]


def assert_whitens(weight, images, stride=1, epsilon=5e-4):
    ours, negatives = weight.detach().flatten(1).chunk(2)
    expected = reference_filters(images, weight.shape[-1], stride, len(ours), epsilon)
    signs = np.sign((ours.numpy() * expected).sum(1, keepdims=True))
    np.testing.assert_allclose(ours, expected * signs, atol=2e-3)
    assert torch.equal(negatives, -ours)


@pytest.mark.parametrize(("side", "stride", "width"), [(2, 1, 24), (4, 2, 32)])
def test_the_filters_are_numpys(side, stride, width):
    images = toys.pictures(60).tensors[0].cumsum(2).cumsum(3) / 20 + toys.pictures(60, seed=1).tensors[0]
    layer = nn.Conv2d(3, width, side, stride)
    Whitening(epsilon=0.01).initialise(layer, lambda count: [(part, None) for part in images.split(25)])
    assert_whitens(layer.weight, images, stride, 0.01)
    assert not layer.bias.any()


def test_a_run_whitens_evenly_spaced_images_and_holds_the_filters():
    cli("fit", *PICTURES, *use("whitening", images=10), "optimizer.weight_decay=0.1", "output_dir=run")
    assert_whitens(runs.tensors("run")["0.weight"], toys.pictures(40).tensors[0][::4])


def test_the_bias_trains_for_its_part_of_the_run():
    arguments = [*PICTURES, *use("whitening", bias_duration="5ba"), "scheduler=constant"]
    for steps in (12, 5, 4):
        cli("fit", *arguments, f"max_duration={steps}ba", f"output_dir=run{steps}")
    whole, five, four = (runs.tensors(f"run{steps}")["0.bias"] for steps in (12, 5, 4))
    assert torch.equal(whole, five)
    assert not torch.equal(five, four)


def test_only_a_new_run_whitens_and_loaded_weights_win(monkeypatch):
    cli("fit", *PICTURES, "output_dir=plain")
    cli("fit", *PICTURES, *use("whitening"), "load_weights=plain", "output_dir=loaded")
    assert torch.equal(runs.tensors("loaded")["0.weight"], runs.tensors("plain", which="best")["0.weight"])

    cli("fit", *PICTURES, *use("whitening"), *sabotage("SIGTERM", 4), "output_dir=run", status=143)
    monkeypatch.setattr(Whitening, "initialise", lambda *arguments: pytest.fail("whitened again"))
    cli("resume", "run")
    cli("eval", "run")


class Flowing(IterableDataset):
    def __iter__(self):
        return iter(toys.pictures(40))


def test_a_stream_gives_its_first_images_and_a_trained_model_is_not_initialised_again():
    model = toys.convnet()
    options = {"max_duration": "2ba", "batch_size": 8, "accelerator": "cpu"}
    trainctl.Trainer(model, train_data=Flowing(), algorithms=[Whitening(images=24)], **options).fit()
    assert_whitens(model[0].weight, toys.pictures(40).tensors[0][:24])
    trainctl.Trainer(model, train_data=toys.pictures(seed=5), algorithms=[Whitening()], **options).fit()
    assert_whitens(model[0].weight, toys.pictures(40).tensors[0][:24])


@pytest.mark.parametrize(
    ("layer", "images", "words"),
    [
        (nn.Conv2d(3, 26, 2), torch.ones(2, 3, 8, 8), "at most 24 from patches of 12 values"),
        (nn.Conv2d(3, 5, 2), torch.ones(2, 3, 8, 8), "in pairs"),
        (nn.Conv2d(3, 6, 2, groups=3), torch.ones(2, 3, 8, 8), "grouped"),
        (nn.Conv2d(3, 2, 40), torch.ones(2, 3, 40, 40), "up to 4,096 values"),
        (nn.Conv2d(3, 4, 2), torch.ones(2, 1, 8, 8), "they have 1 channels"),
        (nn.Conv2d(3, 4, 5, padding=2), torch.ones(2, 3, 4, 4), "smaller than"),
        (nn.Conv2d(3, 4, 2), torch.full((2, 3, 8, 8), torch.nan), "NaN"),
    ],
)
def test_what_cannot_be_whitened_is_named(layer, images, words):
    with pytest.raises(InputError, match=words):
        Whitening().initialise(layer, lambda count: [(images, None)])


@pytest.mark.parametrize("width", [2, 4, 6])
def test_the_first_filters_hand_on_their_input_and_the_rest_stay_random(width):
    model = nn.Sequential(
        nn.Conv2d(4, width, 3, padding=1, bias=False), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, groups=2)
    )
    before, images = [layer.weight.clone() for layer in model], torch.randn(2, 4, 5, 5)
    IdentityInit().initialise(model, None)
    torch.testing.assert_close(model[0](images)[:, :4], images[:, :width])
    assert torch.equal(model[0].weight[4:], before[0][4:])
    assert torch.equal(model[1].weight, before[1]) and torch.equal(model[2].weight, before[2])
