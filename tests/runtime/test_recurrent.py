"""Recurrent layers that run one at a time, against torch's own stacks."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from trainctl.runtime.recurrent import recurrent_layers_adapted


def results(layer, *inputs):
    torch.manual_seed(1)
    layer.zero_grad()
    outputs = [each for each in tree_leaves(layer(*inputs)) if each is not None and each.is_floating_point()]
    sum(each.square().sum() for each in outputs).backward()
    return [*outputs, *(parameter.grad.clone() for parameter in layer.parameters())]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"bidirectional": True, "proj_size": 2}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
def test_outputs_states_and_gradients_are_the_stacks(kind, options, packed, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    layer, inputs = kind(3, 4, 3, dropout=0.4, **options), torch.randn(5, 2, 3)
    inputs = pack_padded_sequence(inputs, [5, 3]) if packed else inputs
    with torch.no_grad():
        state = layer(inputs)[1]
    for training in (False, True):
        expected = results(layer.train(training), inputs, state)
        with recurrent_layers_adapted(layer, unstack=True):
            assert [single.num_layers for single in layer.forward.__func__._singles] == [1, 1, 1]
            torch.testing.assert_close(results(layer, inputs, state), expected)
    assert "forward" not in vars(layer)


def test_a_copy_of_the_model_uses_its_own_weights():
    layer, inputs = nn.GRU(3, 4, 2, dropout=0.4).eval(), torch.randn(5, 2, 3)
    with recurrent_layers_adapted(layer, unstack=True), torch.no_grad():
        twin = copy.deepcopy(layer)
        for parameter in twin.parameters():
            parameter.zero_()
        assert layer(inputs)[0].any() and not twin(inputs)[0].any()


class Last(nn.LSTM):
    def forward(self, inputs, lengths):
        return super().forward(inputs)[0][lengths - 1, torch.arange(len(lengths))]


def test_a_subclass_keeps_its_own_arguments_and_the_model_can_be_pickled():
    layer, inputs, lengths = Last(3, 4, 2, dropout=0.4).eval(), torch.randn(5, 2, 3).bfloat16(), torch.tensor([5, 3])
    expected = layer(inputs.float(), lengths)
    with recurrent_layers_adapted(layer, unstack=True), torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(inputs, lengths), expected)
        stack = nn.GRU(3, 4, 2, dropout=0.4)
        with recurrent_layers_adapted(stack, unstack=True):
            saved = pickle.dumps(stack)
    assert pickle.loads(saved)(inputs.float())[0].shape == (5, 2, 4)
