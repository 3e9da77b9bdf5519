"""The model against Hugging Face's, and against prompts written out by hand."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.vilt.vilt_support import info, inputs, stir
from trainctl.models import Vilt
from trainctl.utils.errors import InputError

transformers = pytest.importorskip("transformers")
CODES = torch.tensor([2, 0, 1])
POSITIONS = "embeddings.text_embeddings.position_embeddings.weight"


def ours(hub, prompts="none", classes=None, length=40):
    return Vilt(
        classes, str(hub / "vilt"), prompts=prompts, prompt_length=6, prompt_layers=2, data_info=info(length)
    ).eval()


def theirs(hub):
    return transformers.ViltModel.from_pretrained(hub / "vilt").eval()


def test_without_prompts_it_is_vilt_model(hub):
    model, batch = ours(hub), inputs()
    expected = theirs(hub)(**batch)
    assert_close(model(**batch), expected.pooler_output, atol=1e-5, rtol=0)
    states, mask = model.encode(**batch)
    known = mask[:, :8]  # the text and the image's class token; their patches come shuffled
    assert_close(states[:, :8][known], expected.last_hidden_state[:, :8][known], atol=1e-5, rtol=0)


def embedded_alone(reference, batch, row):
    """One sample with no padding, through Hugging Face's embeddings."""
    mask = batch["pixel_mask"][row]
    pixels = batch["pixel_values"][row : row + 1, :, : mask[:, 0].sum(), : mask[0].sum()]
    ids = batch["input_ids"][row : row + 1, : batch["attention_mask"][row].sum()]
    return reference.embeddings(ids, torch.ones_like(ids), None, pixels, torch.ones_like(pixels[:, 0]), None, None)[0]


def test_input_prompts_go_in_front_and_stay(hub):
    model, reference, batch = ours(hub, "input"), theirs(hub), inputs()
    model.prompts.data.normal_()
    for row, got in enumerate(model(**batch, missing=CODES)):
        states = embedded_alone(reference, batch, row)
        for index, layer in enumerate(reference.encoder.layer):
            states = layer(torch.cat([model.prompts[CODES[row], index][None], states], 1) if index < 2 else states)[0]
        assert_close(got, reference.pooler(reference.layernorm(states)[:, 12:])[0], atol=1e-5, rtol=0)


def test_attention_prompts_extend_keys_and_values(hub):
    model, reference, batch = ours(hub, "attention"), theirs(hub), inputs()
    model.prompts.data.normal_()
    for row, got in enumerate(model(**batch, missing=CODES)):
        states = embedded_alone(reference, batch, row)[0]
        for index, layer in enumerate(reference.encoder.layer):
            own, normed = layer.attention.attention, layer.layernorm_before(states)
            prompt = model.prompts[CODES[row], index] if index < 2 else torch.zeros(0, 16)
            keys, values = torch.cat([prompt[:3], own.key(normed)]), torch.cat([prompt[3:], own.value(normed)])
            heads = zip(own.query(normed).chunk(2, 1), keys.chunk(2, 1), values.chunk(2, 1), strict=True)
            mixed = torch.cat([(q @ k.T / 8**0.5).softmax(1) @ v for q, k, v in heads], 1)
            states = states + layer.attention.output.dense(mixed)
            states = layer.output(layer.intermediate(layer.layernorm_after(states)), states)
        assert_close(got, reference.pooler(reference.layernorm(states)[None])[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "ones"), [("input", [[0], [2], [1]]), ("attention", [[0, 3], [2, 5], [1, 4]])])
def test_prompts_start_as_published(hub, kind, ones):
    expected = torch.zeros(3, 2, 6, 16)
    for code, tokens in enumerate(ones):
        expected[code, :, tokens] = 1
    assert torch.equal(ours(hub, kind).prompts, expected)


@pytest.mark.parametrize("kind", ["input", "attention", "none"])
def test_padding_to_512_gives_the_same_logits_and_gradients(hub, kind):
    model, batch = stir(ours(hub, kind, 5, 512)), inputs() | {"missing": CODES}
    padded = batch | {name: F.pad(batch[name], (0, 505)) for name in ("input_ids", "attention_mask")}
    short = model(**batch)
    model.backbone.drop_padding = False
    long = model(**padded)
    assert_close(short, long, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(logits.square().sum(), list(model.parameters())) for logits in (short, long)]
    assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_new_prompts_get_a_gradient_that_fits_fp16(hub):
    model = ours(hub, "input")
    model(**inputs(), missing=CODES).sum().backward()
    assert 0 < model.prompts.grad.abs().max() < 1e4


def test_padding_never_reaches_the_layers(hub):
    model, seen = ours(hub), []
    model.backbone.encoder.layer[0].register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1]))
    model(**inputs())
    assert seen == [7 + 1 + 4 * 6]  # not the 6 x 6 patches of the batch


def test_the_published_sizes():
    with torch.device("meta"):
        model = Vilt(101, None)
    trained = [parameter for name, parameter in model.named_parameters() if not name.startswith("backbone.")]
    assert model.prompts.numel() == 221_184
    assert round(sum(parameter.numel() for parameter in trained) / 1e6, 2) == 2.15


def test_forty_text_positions_are_stretched_and_more_are_cut(hub):
    table = load_file(hub / "vilt" / "model.safetensors")[f"vilt.{POSITIONS}"]
    assert len(table) == 40
    stretched = ours(hub, length=80).backbone.state_dict()[POSITIONS]
    assert_close(stretched[[0, 79]], table[[0, 39]])
    assert_close(stretched[1:79:2], 0.75 * table[:-1] + 0.25 * table[1:])
    assert torch.equal(ours(hub, length=12).backbone.state_dict()[POSITIONS], table[:12])


@pytest.mark.parametrize("old_format", [False, True])
def test_the_default_is_fetched_from_the_hub_in_either_format(hub, monkeypatch, old_format):
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(shutil.copytree(hub / "vilt", "dandelin-copy"))
    if old_format:
        stale = {"vilt.embeddings.text_embeddings.position_ids": torch.ones(1, 40)}
        torch.save(load_file(folder / "model.safetensors") | stale, folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()

    def download(name, file):
        assert name == "dandelin/vilt-b32-mlm"
        if not (folder / file).exists():
            raise EntryNotFoundError(file)
        return str(folder / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_close(Vilt(prompts="none", data_info=info()).state_dict(), ours(hub).state_dict(), atol=0, rtol=0)


def test_from_vit_and_bert_the_image_is_seen_as_the_vit_sees_it(hub):
    model = Vilt(None, str(hub / "vit"), str(hub / "bert"), prompts="none", data_info=info()).eval()
    batch = inputs((3, 3), ((64, 64), (64, 64)))
    states = model.encode(**batch | {"attention_mask": torch.zeros(2, 3)}).states
    vit = transformers.ViTModel.from_pretrained(hub / "vit", add_pooling_layer=False)
    assert_close(states[:, 3:], vit(batch["pixel_values"]).last_hidden_state, atol=1e-5, rtol=0)
    bert = transformers.BertForMaskedLM.from_pretrained(hub / "bert").bert.embeddings
    assert_close(model.backbone.embeddings.text_embeddings(batch["input_ids"]), bert(batch["input_ids"]))


def test_weights_that_do_not_fit_are_named(hub):
    shutil.copytree(hub / "vilt", "cut/vilt")
    weights = load_file("cut/vilt/model.safetensors")
    del weights["vilt.layernorm.bias"]
    save_file(weights, "cut/vilt/model.safetensors")
    with pytest.raises(InputError, match=r"lacks layernorm\.bias"):
        ours(Path("cut"))
    with pytest.raises(InputError, match=r"must be a vilt or a vit model, but .* is a bert"):
        Vilt(2, str(hub / "bert"))
    with pytest.raises(InputError, match=r"no such folder\n.*vit-base-patch16-224"):
        Vilt(2, "./nowhere")
    with pytest.raises(InputError, match="only 3 layers"):
        Vilt(2, str(hub / "vilt"))
