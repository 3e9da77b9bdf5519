"""Selective backprop, sequence-length warm-up and multi-sample dropout against their definitions."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.algorithms.cases import CASES, TOKENS, use
from tests.algorithms.harness import draws, started, transformed
from tests.support import runs, toys
from tests.support.commands import cli
from trainctl import InputError
from trainctl.algorithms import MultiSampleDropout, SelectiveBackprop, SeqLengthWarmup
from trainctl.models import SmallCNN
from trainctl.tasks import Classification


def test_samples_are_kept_as_often_as_numpy_draws_them_by_the_rank_of_their_loss():
    places = torch.tensor([3, 7, 0, 5, 1, 6, 2, 4])  # in the order of rising loss
    batch = torch.stack([torch.zeros(8), places.float()], 1), torch.zeros(8, dtype=torch.long)
    selective, kept = SelectiveBackprop("0dur", keep=0.4), np.zeros(8)
    state = started(selective, batch, nn.Identity())
    for seed in range(1000):
        logits, _ = selective.transform_batch(state, batch, draws(8, seed))
        assert len(set(logits[:, 1].tolist())) == 3
        kept[logits[:, 1].long()] += 1
    weights, rng = ((np.arange(8) + 0.5) / 8) ** (1 / 0.4 - 1), np.random.default_rng(0)
    expected = np.bincount(np.concatenate([rng.choice(8, 3, False, weights / weights.sum()) for _ in range(3000)]))
    assert kept / 1000 == pytest.approx(expected / 3000, abs=0.05)


@pytest.mark.parametrize(
    ("interrupt", "selecting"), [(0, range(8, 16)), (2, (8, 10, 12, 14)), (3, (9, 10, 11, 13, 14))]
)
def test_selection_keeps_to_its_window_and_spares_every_nth_step_of_an_epoch(interrupt, selecting):
    batch, selective = toys.points(8).tensors, SelectiveBackprop("0.4dur", "0.8dur", interrupt=interrupt)
    state, sizes = started(selective, batch, toys.mlp(), steps=20), []
    for _ in range(20):
        sizes.append(len(selective.transform_batch(state, batch, draws(8))[0]))
        state.clock.advance(64)
    assert sizes == [4 if step in selecting else 8 for step in range(20)]


def test_any_loss_ranks_the_samples_and_scoring_leaves_no_trace():
    batch, model = toys.points(32).tensors, toys.mlp(batchnorm=True, dropout=0.5)
    before = copy.deepcopy(model.state_dict())
    usual = transformed(SelectiveBackprop("0dur"), batch, model=model)
    own = transformed(SelectiveBackprop("0dur"), batch, task=Classification(model, nn.CrossEntropyLoss()))
    runs.assert_close(own, usual)
    runs.assert_close(model.state_dict(), before)
    assert model.training


def test_images_are_scored_small_and_trained_on_at_full_size():
    model, seen = toys.convnet(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    images, _ = transformed(SelectiveBackprop("0dur", scale_factor=0.5), toys.pictures(8).tensors, model=model)
    assert (seen[-1], images.shape) == ((8, 3, 8, 8), (4, 3, 16, 16))


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({}, {0: 8, 3: 8, 4: 16, 27: 56, 28: 64, 99: 64}),  # 30 steps make 7 growths of 4
        ({"max_seq_length": 36}, {9: 8, 10: 16, 29: 24, 30: 36, 99: 36}),
        ({"duration": "2ba"}, {0: 8, 1: 32, 2: 64}),  # fewer steps than growths
    ],
)
def test_sequences_grow_on_schedule(settings, lengths):
    ids, warmup = torch.randint(5, (2, 64)), SeqLengthWarmup(**settings)
    state = started(warmup, (ids, ids + 0), toys.Tagger())
    for state.clock.step, length in lengths.items():
        runs.assert_close(
            warmup.transform_batch(state, (ids, ids + 1), draws(2)), (ids[:, :length], ids[:, :length] + 1)
        )


@pytest.mark.parametrize(
    ("preserve", "expected"),
    [(False, [[1, 2, 3], [1, 2, 0], [1, 2, 3], [0, 0, 1]]), (True, [[1, 2, 5], [1, 2, 0], [1, 2, 4], [0, 0, 1]])],
)
def test_padding_on_either_side_is_cut_first_and_the_last_token_can_stay(preserve, expected):
    ids = torch.tensor([[1, 2, 3, 4, 5, 0], [1, 2, 0, 0, 0, 0], [0, 0, 1, 2, 3, 4], [0, 0, 0, 0, 0, 1]])
    labels, expected = torch.rand(4, 6), torch.tensor(expected)  # as many labels as tokens, by chance
    warmup = SeqLengthWarmup(preserve_end_of_sequence=preserve)
    wanted = {"input_ids": expected, "attention_mask": (expected > 0).float()}
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).float()}
    runs.assert_close(warmup.shorten((inputs, labels), 3), (wanted, labels))
    runs.assert_close(warmup.shorten(inputs | {"labels": ids}, 3), wanted | {"labels": expected})


def test_without_truncation_tokens_are_folded_into_more_rows():
    ids, warmup = torch.arange(14).view(2, 7), SeqLengthWarmup(min_seq_length=3, truncate=False)
    folded = torch.tensor([[0, 1, 2], [3, 4, 5], [7, 8, 9], [10, 11, 12]])
    runs.assert_close(warmup.shorten((ids, ids + 1), 3), (folded, folded + 1))
    with pytest.raises(InputError, match="a label for each token"):
        started(warmup, (ids, torch.tensor([0, 1])))


def test_folded_batches_give_the_same_update_in_microbatches():
    folding = [*CASES["seq_length_warmup"], "algorithm.seq_length_warmup.truncate=false"]
    cli("fit", *folding, "output_dir=whole")
    cli("fit", *folding, "microbatch_size=7", "output_dir=parts")
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"), 1e-6)


def msd_loss(dropout, state):
    dropout.before_step(state)
    torch.manual_seed(1)
    total, count = dropout.loss(state.task.loss, state.task(state.example), state.example)
    dropout.after_step(state)
    return total / count


@pytest.mark.parametrize("average", ["loss", "logits"])
@pytest.mark.parametrize(("settings", "rates"), [({"samples": 3}, [0.3] * 3), ({"rate": [0.1, 0.5]}, [0.1, 0.5])])
def test_the_masks_replace_the_models_dropout_after_one_pass_of_the_backbone(settings, rates, average):
    model, (inputs, labels) = toys.mlp(dropout=0.9), toys.points(8).tensors
    plain, passes, dropout = copy.deepcopy(model), [], MultiSampleDropout(**settings, average=average)
    state = started(dropout, (inputs, labels), model)
    dropout.start(state)  # as in a second fit
    model[0].register_forward_hook(lambda *call: passes.append(len(call[2])))
    (loss := msd_loss(dropout, state)).backward()

    torch.manual_seed(1)
    features = plain[:3](inputs)
    logits = torch.stack([plain[4](F.dropout(features, rate)) for rate in rates])
    losses = [F.cross_entropy(each, labels) for each in (logits if average == "loss" else [logits.mean(0)])]
    (expected := sum(losses) / len(losses)).backward()
    assert passes == [8]
    runs.assert_close(loss, expected, 1e-6)
    runs.assert_close(model[0].weight.grad, plain[0].weight.grad, 1e-6)

    assert (model(inputs).shape, model[3].p) == ((8, 3), 0.9)  # between steps it is the model that it was
    runs.assert_close(state.task.eval()(state.example), plain.eval()(inputs))


def test_a_head_of_several_layers_can_be_named():
    model, seen = nn.Sequential(nn.Linear(6, 6), toys.mlp()), []
    dropout = MultiSampleDropout(samples=4, head=1)
    state = started(dropout, toys.points(8).tensors, model)
    model[1][0].register_forward_hook(lambda *call: seen.append(len(call[2])))
    msd_loss(dropout, state)
    assert seen == [32]


def test_the_quickstarts_dropout_is_found():
    model, dropout = SmallCNN(3), MultiSampleDropout()
    dropout.before_step(started(dropout, toys.pictures(4).tensors, model))
    assert model.dropout.p == 0


def test_masks_of_rate_zero_change_nothing_for_tokens_microbatches_and_training_metrics():
    job = [*TOKENS, "microbatch_size=5", "task.train_metrics=true"]
    cli("fit", *job, *use("multi_sample_dropout", rate=0), "output_dir=masked")
    cli("fit", *job, "output_dir=plain")
    runs.assert_close(runs.tensors("masked"), runs.tensors("plain"), 1e-6)
    for name in ("train/loss", "train/accuracy"):
        assert runs.column("masked", name) == pytest.approx(runs.column("plain", name), abs=1e-6)
