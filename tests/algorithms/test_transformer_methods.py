"""ALiBi, gated linear units and factorize on transformers: formulas, generation, pretrained weights and export."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import trainctl
from tests.algorithms.cases import WORDS, use
from tests.algorithms.harness import draws, started
from tests.chat import support as chat
from tests.support import runs, toys
from tests.support.commands import cli, refused
from tests.support.graphs import record_graphs
from tests.text.text_support import LABELS, TEXT, save_text_hub
from trainctl.algorithms import Alibi, GatedLinearUnits, WeightStandardization
from trainctl.algorithms.surgery.alibi import slopes
from trainctl.algorithms.surgery.gated_linear_units import FeedForwardGate
from trainctl.tasks.language_modeling.documents import document_mask

transformers = pytest.importorskip("transformers", reason="needs the finetune extra")

SHORT = ["accelerator=cpu", "loader.num_workers=0", "batch_size=4", "max_duration=2ba", "logger=[csv]"]
GPT = ["+recipe=gpt2_text", "model.name=gpt", "data.train=text.txt", "data.sequence_length=16", "task.prompts=[]"]
GPT += [*SHORT, "optimizer.lr=0.01"]
BERT = ["+recipe=bert_text_classification", "model.name=bert", "data.train=labels.csv", *SHORT]
OPTIONS = {
    "gpt2": {},
    "llama": {"num_key_value_heads": 1, "intermediate_size": 32},
    "bert": {"intermediate_size": 32},
    "roberta": {"intermediate_size": 32, "pad_token_id": 4},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def hub(project):
    save_text_hub(project)
    Path("text.txt").write_text(TEXT)
    Path("labels.csv").write_text(LABELS)


def tiny(kind, **options):
    return toys.transformer(kind, initializer_range=0.3, **OPTIONS[kind] | options).eval()


def with_alibi(model, **arguments):
    model = copy.deepcopy(model)
    Alibi(**arguments).modify_model(model)
    return model


@pytest.mark.parametrize("heads", [1, 3, 8, 12, 20])
def test_the_slopes_are_those_of_bloom(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    runs.assert_close(slopes(heads, torch.device("cpu")), theirs, 1e-6)


@pytest.mark.parametrize("kind", OPTIONS)
def test_alibi_equals_the_librarys_attention_with_the_penalty_as_a_mask_and_every_token_at_position_0(kind):
    plain = tiny(kind, max_position_embeddings=6)
    tokens = torch.randint(4, (2, 10))
    real = torch.arange(10) < torch.tensor([[10], [7]])
    outputs = with_alibi(plain, max_sequence_length=10)(input_ids=tokens, attention_mask=real).logits

    for name, weight in plain.named_parameters():
        if "wpe" in name or "position_embeddings" in name:
            nn.init.zeros_(weight)
    distance = torch.arange(10)[:, None] - torch.arange(10)
    hidden = ~real[:, None, None, :] | ((distance < 0) & (kind in ("gpt2", "llama")))
    penalty = (-torch.tensor([2**-4, 2**-8, 2**-2]).view(1, 3, 1, 1) * distance.abs()).masked_fill(hidden, -1e9)
    expected = plain(input_ids=tokens, attention_mask=penalty, position_ids=torch.zeros_like(tokens)).logits
    runs.assert_close(outputs[real], expected[real], 1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_under_alibi_a_cache_padding_and_packing_change_no_logit(kind):
    model = with_alibi(tiny(kind))
    tokens = torch.randint(5, (1, 6))
    prompts = torch.cat([tokens, F.pad(tokens[:, :4], (2, 0))])
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    settings = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    for cache in ("dynamic", "static"):
        for rows in (1, 2):
            made = model.generate(prompts[:rows], attention_mask=mask[:rows], cache_implementation=cache, **settings)
            for row in range(rows):
                whole = model(input_ids=made.sequences[row, None, 2 * row :], use_cache=False).logits
                runs.assert_close(torch.stack(made.logits, 1)[row], whole[0, -5:-1], 1e-4)

    positions = torch.tensor([[0, 1, 0, 1, 2, 3]])
    alone = model(input_ids=tokens[:, 2:]).logits
    for packed_mask in (document_mask(positions), None):
        packed = model(input_ids=tokens, position_ids=positions, attention_mask=packed_mask, use_cache=False).logits
        runs.assert_close(packed[:, 2:], alone, 1e-4)


def test_training_sequences_are_cut_into_pieces_and_no_target_is_lost():
    batch = (torch.arange(1, 15).view(2, 7), torch.arange(21, 35).view(2, 7))
    algorithm = Alibi(train_sequence_length_scaling=0.5)
    tokens, targets = algorithm.transform_batch(started(algorithm, batch), batch, draws(2))
    assert tokens[:3].tolist() == [[1, 2, 3], [4, 5, 6], [7, 0, 0]]
    assert targets[3:].tolist() == [[28, 29, 30], [31, 32, 33], [34, -100, -100]]


@pytest.mark.slow
def test_alibi_on_a_pretrained_model_is_asked_for_reads_longer_texts_and_is_no_hugging_face_folder(hub):
    assert "model.pretrained=false" in refused("fit", *GPT, *use("alibi"))
    alibi = use("alibi", allow_pretrained=True, max_sequence_length=64, train_sequence_length_scaling=0.5)
    cli("fit", *GPT, *alibi, "model.lora.rank=2", "output_dir=run")
    cli("resume", "run", "max_duration=3ba")
    assert trainctl.load("run").model(torch.zeros(1, 64, dtype=torch.long)).logits.shape[1] == 64  # it had 32
    assert json.loads(cli("eval", "run", "data.sequence_length=48", "--json").out)["val/loss"] < 10
    cli("predict", "run", "--text", "the cat")
    for form in ("hf", "peft"):
        refused("export", "run", "--format", form, "--output", "folder")
    assert not Path("folder").exists()
    assert "a label for each" in refused("fit", *BERT, *alibi)


@pytest.mark.slow
def test_packed_chats_are_scored_with_the_penalty():
    chat.save_model("tiny")
    chat.write_files()
    data = ["data.val=chats.jsonl", "max_duration=1ba", "output_dir=run"]
    cli("fit", *chat.SFT, *data, *use("alibi", allow_pretrained=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    expected = chat.mean_loss(trainctl.load("run").model, tokenizer, chat.dialogues())
    assert runs.column("run", "val/loss")[1] == pytest.approx(expected.item(), abs=1e-4)


def gated(model):
    model = copy.deepcopy(model)
    GatedLinearUnits().modify_model(model)
    return copy.deepcopy(model)


def test_a_gated_block_is_geglu():
    block = gated(tiny("gpt2", activation_function="gelu")).transformer.h[0].mlp
    gate = block.c_fc.gate
    nn.init.normal_(gate.weight)
    nn.init.normal_(gate.bias)
    features = torch.randn(2, 3, 24)
    hidden = F.gelu(features @ block.c_fc.weight + block.c_fc.bias) * (features @ gate.weight.T + gate.bias)
    runs.assert_close(block(features), hidden @ block.c_proj.weight + block.c_proj.bias, 1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "bert", "torch", "torchvision", "timm"])
@torch.no_grad()
def test_a_gate_at_first_changes_nothing_and_then_acts(kind):
    if kind == "torch":
        plain, inputs = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 3, 8)
    elif kind == "torchvision":
        plain, inputs = torchvision.models.VisionTransformer(8, 4, 1, 2, 8, 16).encoder, torch.randn(2, 5, 8)
    elif kind == "timm":
        plain, inputs = pytest.importorskip("timm.models.vision_transformer").Block(8, 2), torch.randn(2, 3, 8)
    else:
        plain, inputs = tiny(kind), torch.randint(5, (2, 3))
    model = gated(plain.eval())
    runs.assert_close(model(inputs)[0], plain(inputs)[0], 1e-5)
    (gate,) = (module for module in model.modules() if isinstance(module, FeedForwardGate))
    gate.bias.zero_()
    assert not torch.allclose(model(inputs)[0], plain(inputs)[0], atol=1e-3)


@pytest.mark.slow
def test_gates_train_beside_adapters_and_are_in_a_graph_but_no_hugging_face_folder(hub):
    surgery = [*use("gated_linear_units"), *use("alibi", allow_pretrained=True)]
    cli("fit", *BERT, *surgery, "model.lora.rank=2", "output_dir=run")
    assert runs.tensors("run")["bert.encoder.layer.0.intermediate.dense.gate.weight"].any()
    assert "without that change" in refused("export", "run", "--format", "hf", "--output", "folder")
    cli("export", "run", "--format", "pt2", "--output", "model.pt2")  # which checks the file on other lengths


@pytest.mark.slow
def test_a_factorized_model_is_exported_as_an_ordinary_one(hub):
    factorize = use("factorize", min_features=16, latent_features=4)
    assert "Use one of them" in refused("fit", *GPT, *factorize, "model.lora.rank=2")
    cli("fit", *GPT, *factorize, "output_dir=run")
    assert "as changed by" not in cli("export", "run", "--format", "hf", "--output", "folder").err
    ours = trainctl.load("run").model
    assert ours.lm_head.weight is ours.transformer.wte.weight
    tokens = torch.arange(12)[None]
    runs.assert_close(transformers.GPT2LMHeadModel.from_pretrained("folder")(tokens).logits, ours(tokens).logits, 1e-5)


def test_a_standardized_model_is_saved_as_an_ordinary_one():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    model, algorithm = transformers.ResNetForImageClassification(config).eval(), WeightStandardization()
    algorithm.modify_model(model)
    images = torch.randn(1, 3, 16, 16)
    expected = model(images).logits
    algorithm.undo_surgery(model)
    model.save_pretrained("folder")
    torch.testing.assert_close(type(model).from_pretrained("folder")(images).logits, expected)


@pytest.mark.slow
def test_alibi_and_gates_compile_to_one_graph_and_survive_recomputation(monkeypatch):
    graphs = record_graphs(monkeypatch)
    words = [*WORDS, "+algorithm=[alibi,gated_linear_units]", "data.train.size=32"]
    words += ["max_duration=2ep", *(f"+model.{name}_pdrop=0.0" for name in ("resid", "embd", "attn"))]
    words += ["+model.num_hidden_layers=2"]
    cli("fit", *words, "output_dir=eager")
    cli("fit", *words, "compile=true", "output_dir=compiled")
    cli("fit", *words, "distributed.activation_checkpointing=true", "microbatch_size=5", "output_dir=recomputed")
    runs.assert_close(runs.tensors("compiled"), runs.tensors("eager"), 1e-5)
    runs.assert_close(runs.tensors("recomputed"), runs.tensors("eager"), 1e-5)
    assert len(graphs) == 1
