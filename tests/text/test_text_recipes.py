"""`bert_text_classification` and `gpt2_text`, against the library that they are built on."""

import csv
import io
import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import runs
from tests.support.commands import SGD, cli, job, refused, sabotage
from tests.text.text_support import LINES, TEXT

COMMON = ["accelerator=cpu", "loader.num_workers=0", "log_interval=1ba"]
BERT = [
    "+recipe=bert_text_classification",
    "model.name=bert",
    "data.train=labels.csv",
    "batch_size=8",
    "max_duration=2ep",
    *COMMON,
]
GPT = [
    "+recipe=gpt2_text",
    "model.name=gpt",
    "data.train=text.txt",
    "data.sequence_length=16",
    "batch_size=4",
    "eval_interval=0.5dur",
]
GPT += ["task.generation.max_new_tokens=6", "optimizer.lr=0.01", *COMMON]
NO_DROPOUT = "model.options={resid_pdrop:0.0,embd_pdrop:0.0,attn_pdrop:0.0}"
LORA = "model.lora.rank=2"


def predictions(*arguments):
    return list(csv.DictReader(io.StringIO(cli("predict", *arguments).out)))


def write_pairs(path="pairs.jsonl"):
    pairs = [
        {"prompt": line.rpartition(" the ")[0], "response": line[4:7] * (1 + n % 2)} for n, line in enumerate(LINES)
    ]
    Path(path).write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [BERT, [*BERT, LORA], GPT, [*GPT, LORA]], ids=["bert", "bert lora", "gpt", "gpt lora"]
)
def test_a_stopped_run_resumes_exactly_and_scores_as_it_logged(overrides):
    overrides = [*overrides, *sabotage("SIGTERM", 3)]
    cli("fit", *overrides, "output_dir=broken", status=143)
    cli("resume", "broken")
    cli("fit", *overrides, "output_dir=whole")
    runs.assert_same_ending("broken", "whole")
    step = runs.summary("whole")["best"]["step"]
    assert json.loads(cli("eval", "whole", "--json").out)["val/loss"] == runs.column("whole", "val/loss")[step]


@pytest.mark.parametrize("extra", [[], [LORA]], ids=["full", "lora"])
def test_an_exported_classifier_labels_as_predict_does(extra):
    from transformers import pipeline

    cli("fit", *BERT, *extra, "output_dir=run")
    rates = runs.rows("run")[2]
    assert rates["lr/head"] > 10 * rates["lr/rest"]
    ours = predictions("run", *LINES[:3])
    cli("export", "run", "--format", "hf", "--output", "exported")
    theirs = pipeline("text-classification", "exported", device="cpu")(LINES[:3])
    assert [row["prediction"] for row in ours] == [row["label"] for row in theirs]
    assert [float(row["confidence"]) for row in ours] == pytest.approx([row["score"] for row in theirs], abs=1e-4)


@pytest.mark.parametrize("extra", [[], [LORA]], ids=["full", "lora"])
def test_an_exported_language_model_generates_as_predict_does(extra):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    cli("fit", *GPT, *extra, "max_duration=3ep", "task.generation.temperature=0", "output_dir=run")
    perplexities = list(runs.column("run", "val/perplexity").values())
    assert perplexities[-1] < perplexities[0]
    assert len(list(Path("run/samples").iterdir())) == 2
    cli("export", "run", "--format", "hf", "--output", "exported")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("exported"), AutoTokenizer.from_pretrained("exported")
    for prompt, row in zip(("the", "the cat sees"), predictions("run", "the", "the cat sees"), strict=True):
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6, do_sample=False)
        assert prompt + row["prediction"].removeprefix("'") == tokenizer.decode(ids[0], skip_special_tokens=True)


def test_a_copied_checkpoint_needs_neither_the_source_nor_the_data():
    cli("fit", *GPT, "output_dir=run")
    shutil.copytree(Path("run", runs.summary("run")["best_checkpoint"]), "copy")
    sampled = ["the", "task.generation.temperature=2", "task.generation.max_new_tokens=50"]  # past the 32 positions
    before = predictions("run", *sampled)
    for gone in ("gpt", "run"):
        shutil.rmtree(gone)
    Path("text.txt").unlink()
    assert predictions("copy", *sampled) == before != predictions("copy", *sampled, "task.generation.seed=1")


def test_adapters_alone_are_saved_and_need_their_own_base():
    cli("fit", *GPT, LORA, "model.lora.modules=[c_attn]", "output_dir=run")
    assert len(runs.tensors("run")) == 4
    assert all(".c_attn.lora_" in name for name in runs.tensors("run"))
    from transformers import AutoModelForCausalLM

    other = AutoModelForCausalLM.from_pretrained("gpt")
    torch.nn.init.normal_(other.transformer.wpe.weight)
    other.save_pretrained("gpt")
    assert "base model is not the one" in refused("predict", "run", "the")


def test_perplexity_is_the_librarys_over_every_token():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    cli("fit", *GPT, "data.val=text.txt", "optimizer.lr=0", "max_duration=1ba", "output_dir=run")
    ids = torch.tensor([*AutoTokenizer.from_pretrained("gpt")(TEXT).input_ids, 0])
    model, windows = (
        AutoModelForCausalLM.from_pretrained("gpt"),
        [ids[at : at + 17][None] for at in range(0, len(ids) - 1, 16)],
    )
    total = sum(model(window, labels=window).loss.item() * (window.shape[1] - 1) for window in windows)
    assert runs.summary("run")["metrics"]["val/perplexity"] == pytest.approx(math.exp(total / (len(ids) - 1)), rel=1e-5)


def test_only_responses_count_and_microbatches_change_nothing():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    pairs, job = (
        write_pairs(),
        [*GPT, *SGD, NO_DROPOUT, "data.train=pairs.jsonl", "data.val_fraction=0", "batch_size=12"],
    )
    tokenizer, model = AutoTokenizer.from_pretrained("gpt"), AutoModelForCausalLM.from_pretrained("gpt")
    total = count = read = 0
    for pair in pairs:
        prompt, response = tokenizer(pair["prompt"] + "\n").input_ids, [*tokenizer(pair["response"]).input_ids, 0]
        labels = torch.tensor([[-100] * len(prompt) + response])
        total += model(torch.tensor([prompt + response]), labels=labels).loss.item() * len(response)
        count, read = count + len(response), read + len(prompt + response) - 1
    cli("fit", *job, f"max_duration={2 * read + 1}tok", "output_dir=whole")
    cli("fit", *job, f"max_duration={2 * read + 1}tok", "microbatch_size=5", "output_dir=parts")
    assert runs.column("whole", "train/loss")[1] == pytest.approx(total / count, abs=1e-5)
    assert runs.summary("whole")["step"] == 3
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"), 1e-6)


def test_a_small_new_model_learns_its_responses_and_stops_after_them():
    pairs = write_pairs()
    small = [
        "model.pretrained=false",
        "model.name=llama",
        "data.tokenizer=gpt",
        "data.train=pairs.jsonl",
        "data.val_fraction=0",
    ]
    shape = "model.options={hidden_size:32,intermediate_size:32,num_hidden_layers:1,num_attention_heads:2}"
    cli("fit", *GPT, *small, shape, "batch_size=12", "max_duration=60ep", "task.prompts=[]", "output_dir=run")
    for pair, row in zip(pairs, predictions("run", "pairs.jsonl"), strict=True):
        assert row["prediction"] in (pair["prompt"][4:7], pair["prompt"][4:7] * 2)


def test_the_cache_follows_content_and_pieces_tokenise_as_the_whole(monkeypatch, tmp_path):
    import numpy as np
    from transformers import AutoTokenizer

    monkeypatch.setattr("trainctl.data.text.corpus_files._PIECE", 50)
    assert "Tokenising" in cli("check", *GPT).err
    (cached,) = (tmp_path / "cache/tokens").iterdir()
    expected = [*AutoTokenizer.from_pretrained("gpt")(TEXT).input_ids, 0]
    assert np.fromfile(cached / "tokens.bin", "<u2").tolist() == expected
    shutil.copy("text.txt", "renamed.txt")
    assert "Tokenising" not in cli("check", *GPT, "data.train=renamed.txt").err
    (cached / "tokens.bin").write_bytes(b"cut")
    assert "Tokenising" in cli("check", *GPT).err
    Path("text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    assert "Tokenising" in cli("check", *GPT).err
    assert [np.fromfile(path, "<u2").tolist() for path in tmp_path.glob("cache/tokens/*/tokens.bin")] == [expected] * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*BERT, "data.tokenizer=null"], "Set data.tokenizer=bert"),
        ([*BERT, "data.max_length=600"], "only 512 positions"),
        ([*BERT, "model.options={hidden_sise:8}"], "Did you mean 'model.options.hidden_size'"),
        ([*BERT, "model.options={intermediate_size:8}"], "has no weights that fit"),
        ([*BERT, "model.name=nowhere", "data.tokenizer=bert"], "cannot load 'nowhere'"),
        ([*GPT, "data.sequence_length=64"], "the model 32 positions"),
        ([*GPT, LORA, "model.lora.modules=[c_atn]"], "Did you mean 'c_attn'"),
        ([*GPT, "data.train=missing.txt"], "does not exist"),
        ([*GPT, "data.train=labels.csv", "data.prompt_column=question"], "question"),
        ([*job(model=None), "model=hf_classifier"], "the data has no tokens"),
    ],
)
def test_mistakes_are_named(overrides, message):
    assert message in refused("fit", *overrides, "output_dir=run")
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["strategy=ddp", "strategy=fsdp", f"strategy=ddp {LORA}"])
def test_two_ranks_train_a_language_model_as_one(extra):
    job = [*GPT, *SGD, NO_DROPOUT, "max_duration=3ba", *extra.split()[1:]]
    cli("fit", *job, "output_dir=one")
    cli("fit", *job, "devices=2", extra.split()[0], "output_dir=two")
    runs.assert_close(runs.tensors("two"), runs.tensors("one"), 1e-5)


@pytest.mark.parametrize("extra", [[], [LORA]], ids=["full", "lora"])
def test_an_export_keeps_the_chat_template_the_special_tokens_and_how_to_generate(extra):
    from transformers import AutoTokenizer, GenerationConfig

    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}.{% endfor %}"
    AutoTokenizer.from_pretrained("gpt", bos_token="<end>", chat_template=template).save_pretrained("gpt")
    GenerationConfig(eos_token_id=[0, 7], do_sample=True, temperature=0.6).save_pretrained("gpt")
    cli("fit", *GPT, *extra, "max_duration=2ba", *sabotage("SIGTERM", 1), "output_dir=run", status=143)
    cli("resume", "run")
    if not extra:
        shutil.rmtree("gpt")
    cli("export", "run", "--format", "hf", "--output", "exported")
    chat = [{"role": "user", "content": "the cat"}]
    assert AutoTokenizer.from_pretrained("exported").apply_chat_template(chat, tokenize=False) == "<end>the cat."
    generation = GenerationConfig.from_pretrained("exported")
    assert (generation.eos_token_id, generation.do_sample, generation.temperature) == ([0, 7], True, 0.6)
