"""Deferred initialisation against building the same model at once."""

import copy
import threading

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from trainctl.distributed import deferred
from trainctl.distributed.deferred import deferring, guarded, materialize, materialize_all
from trainctl.utils.errors import InputError


@pytest.fixture
def small_tensors_too(monkeypatch):
    monkeypatch.setattr(deferred, "MIN_BYTES", 256)


def own_initialisation():
    model = nn.Sequential(nn.Embedding(40, 16, padding_idx=3), *(nn.Linear(16, 16) for _ in range(6)))
    nn.init.trunc_normal_(model[1].weight, std=1.0, a=-0.5, b=0.5)
    nn.init.orthogonal_(model[2].weight)
    model[3].weight.data = model[1].weight.data.t() * 2 + torch.randn(16, 16)
    model[1].weight.data.div_(model[1].weight.abs().max().item())  # after it has been read above
    model[4].weight = model[5].weight
    model[6].weight.data.normal_(generator=torch.Generator().manual_seed(5))
    model.append(copy.deepcopy(model[6]))
    model.register_buffer("table", torch.arange(200.0).sin(), persistent=False)
    return model.double()


def row_by_row():
    layer = nn.Linear(8, 300)
    for row in layer.weight.data:
        row.normal_()
    return layer


def through_numpy():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    reused = np.empty((16, 16), np.float32)
    for number in (0, 1):
        reused[:] = number + 1
        model[number].weight.data.copy_(torch.from_numpy(reused))
    model[2].weight.detach().numpy()[0] += 1
    model[3].bias.data = torch.tensor(model[3].weight.tolist()[0])
    return model


def under_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return nn.Linear(16, 16)
    finally:
        torch.set_default_dtype(torch.float32)


def recurrent():
    return nn.ModuleList([nn.LSTM(8, 16, 2), nn.TransformerEncoderLayer(16, 2, 32)])


def from_timm():
    return pytest.importorskip("timm").create_model("test_vit")


def from_transformers():
    library = pytest.importorskip("transformers")
    return library.GPT2LMHeadModel(library.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50))


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())


@pytest.mark.usefixtures("small_tensors_too")
@pytest.mark.parametrize(
    "build",
    [
        own_initialisation,
        row_by_row,
        through_numpy,
        under_another_default_dtype,
        recurrent,
        from_timm,
        from_transformers,
    ],
)
def test_the_weights_and_the_generator_are_those_of_an_ordinary_build(build):
    torch.manual_seed(1)
    expected = tensors_of(build())
    expected_draw = torch.rand(3)
    torch.manual_seed(1)
    with deferring():
        model = build()
    materialize(reversed(list(model.parameters())))
    materialize_all()
    torch.testing.assert_close(tensors_of(model), expected, atol=0, rtol=0)
    assert torch.equal(torch.rand(3), expected_draw)


@pytest.mark.usefixtures("small_tensors_too")
def test_a_source_that_changes_later_counts_as_it_was():
    with deferring():
        layer = nn.Linear(16, 16)
    source = torch.ones(16, 16)
    with guarded():
        layer.load_state_dict({"weight": source}, strict=False)
        source.zero_()
        assert layer.weight.sum() == 256
    materialize_all()
    assert layer.weight.sum() == 256


@pytest.mark.usefixtures("small_tensors_too")
def test_a_write_from_another_thread_is_refused_and_not_lost():
    with deferring():
        layer = nn.Linear(16, 16)
        thread = threading.Thread(target=layer.weight.data.fill_, args=(1,))
        thread.start()
        thread.join()
    with pytest.raises(InputError, match=r"distributed\.deferred_init=false"):
        materialize_all()


def private_megabytes():
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 2**20


@pytest.mark.slow
def test_a_pretrained_model_takes_no_memory_until_it_is_materialized():
    from trainctl.models.hf_text import _load

    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 4, "vocab_size": 64}
    config = library.LlamaConfig(num_hidden_layers=8, **sizes)
    with torch.device("meta"):
        published = library.LlamaForCausalLM(config).bfloat16()
    published.to_empty(device="cpu")
    for number, parameter in enumerate(published.parameters()):
        parameter.data.fill_(number)
    published.save_pretrained("hub")
    with deferring():
        torch.zeros(1 << 20).double()  # what the first use imports must not count
        before = private_megabytes()
        model, _ = _load(library.AutoModelForCausalLM, "hub", config, "float32")
    assert private_megabytes() - before < 50  # of 224
    materialize_all()
    torch.testing.assert_close(model.state_dict(), published.float().state_dict(), atol=0, rtol=0)
