"""Label smoothing, MixUp and CutMix against their definitions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.algorithms.cases import POINTS, use
from tests.algorithms.harness import Blind, draws, started, transformed
from tests.support import runs
from tests.support.commands import cli
from trainctl import InputError, tasks
from trainctl.algorithms import CutMix, LabelSmoothing, MixUp
from trainctl.algorithms.augmentation.boxes import draw_span


@pytest.mark.parametrize(
    ("targets", "smoothing", "composers"),
    [
        ([0, 2, 3], 0.1, [[0.925, 0.025, 0.025, 0.025], [0.025, 0.025, 0.925, 0.025], [0.025, 0.025, 0.025, 0.925]]),
        ([1, 0], 0.2, [[0.1, 0.9], [0.9, 0.1]]),
        ([[0.7, 0.3, 0, 0], [0, 0, 0.25, 0.75]], 0.1, [[0.655, 0.295, 0.025, 0.025], [0.025, 0.025, 0.25, 0.7]]),
        ([[0, 1], [1, 0]], 0.2, [[0.1, 0.9], [0.9, 0.1]]),
    ],
)
def test_smoothed_targets_equal_composers(targets, smoothing, composers):
    batch = torch.zeros(len(targets), 1), torch.tensor(targets)
    _, smoothed = transformed(LabelSmoothing(smoothing), batch, model=Blind(len(composers[0])))
    runs.assert_close(smoothed, torch.tensor(composers), 1e-6)


def test_smoothing_trains_as_torchs_own_does():
    cli("fit", *POINTS, *use("label_smoothing", smoothing=0.3), "output_dir=ours")
    torchs = ["task.loss._target_=torch.nn.CrossEntropyLoss", "+task.loss.label_smoothing=0.3"]
    cli("fit", *POINTS, *torchs, "output_dir=torchs")
    runs.assert_close(runs.tensors("ours"), runs.tensors("torchs"), 1e-6)


def test_smoothing_leaves_ignored_tokens_out():
    logits, labels = torch.randn(2, 4, 3), torch.tensor([[1, -100, 3], [0, 2, -100]])
    task = tasks.Classification(nn.Identity())
    total, count = task.loss(logits, transformed(LabelSmoothing(0.2), (logits, labels), task=task))
    assert (total / count).item() == pytest.approx(F.cross_entropy(logits, labels, label_smoothing=0.2).item())


def test_a_label_beyond_the_classes_is_named():
    with pytest.raises(InputError, match="the label 7, but the 4 classes"):
        transformed(LabelSmoothing(), (torch.zeros(2, 1), torch.tensor([0, 7])))


def test_mixup_blends_inputs_and_labels_alike_by_the_smaller_share_of_a_beta():
    batch, mixup = (torch.eye(4), torch.arange(4)), MixUp(alpha=0.4)  # each input is its own one-hot label
    state, shares = started(mixup, batch), []
    for seed in range(600):
        inputs, targets = mixup.transform_batch(state, batch, draws(4, seed))
        runs.assert_close(inputs, targets)
        runs.assert_close(inputs.sum(0), torch.ones(4), 1e-6)  # the partners are a permutation
        shares += [share] if (share := 1 - inputs.diagonal().min().item()) else []
    beta = np.random.default_rng(0).beta(0.4, 0.4, 100_000)
    assert max(shares) <= 0.5
    assert np.mean(shares) == pytest.approx(np.minimum(beta, 1 - beta).mean(), abs=0.02)


def coloured(count=4, height=12, width=20):
    """Image `i` is white in channel `i` and has the label `i`, so its mean colour is its one-hot label."""
    return torch.eye(count)[..., None, None].expand(-1, -1, height, width).clone(), torch.arange(count)


def test_cutmix_pastes_one_box_and_weighs_the_labels_by_its_clipped_area():
    batch, cutmix = coloured(), CutMix()
    state, areas = started(cutmix, batch), set()
    for seed in range(50):
        images, targets = cutmix.transform_batch(state, batch, draws(4, seed))
        runs.assert_close(images.mean((2, 3)), targets, 1e-6)
        pasted = (images != batch[0]).any(0).any(0)
        assert torch.equal(pasted, pasted.any(1).outer(pasted.any(0)))
        areas.add(int(pasted.sum()))
    assert len(areas) > 20
    runs.assert_close(batch, coloured())


def test_cutmix_pastes_the_same_box_into_a_mask():
    images, _ = coloured()
    mixed, masks = transformed(CutMix(alpha=50), (images, images.argmax(1)), model=nn.Identity())
    assert not torch.equal(mixed, images)
    assert torch.equal(masks, mixed.argmax(1))


@pytest.mark.parametrize("mixer", [MixUp, CutMix])
def test_an_alpha_of_zero_mixes_nothing(mixer):
    runs.assert_close(transformed(mixer(alpha=0), coloured()), coloured())


@pytest.mark.parametrize("mixer", [MixUp, CutMix])
def test_multi_hot_labels_are_mixed(mixer):
    hot = torch.tensor([[1.0, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 1]])
    batch = coloured()[0].repeat(3, 1, 1, 1), hot.repeat(3, 1)
    images, targets = transformed(mixer(alpha=50), batch, task=tasks.MultiLabel(Blind()))
    assert not torch.equal(targets, batch[1])
    runs.assert_close(targets, images.mean((2, 3)) @ hot, 1e-6)


def test_each_of_several_labels_is_smoothed_between_yes_and_no():
    batch = torch.zeros(1, 1), torch.tensor([[1.0, 1, 0, 1]])
    _, targets = transformed(LabelSmoothing(0.2), batch, task=tasks.MultiLabel(Blind()))
    runs.assert_close(targets, torch.tensor([[0.9, 0.9, 0.1, 0.9]]), 1e-6)


@pytest.mark.parametrize(("uniform", "edge_to_middle"), [(True, 1.0), (False, 5 / 8)])
def test_uniform_sampling_covers_the_edge_as_often_as_the_middle(uniform, edge_to_middle):
    rng, covered = np.random.default_rng(0), np.zeros(16)
    for _ in range(10_000):
        covered[draw_span(rng, 16, 8, uniform)] += 1
    assert covered[0] / covered[8] == pytest.approx(edge_to_middle, abs=0.06)
