"""How `gpt2_text` writes pairs and documents: templates, start and end tokens, and documents that are kept apart."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.chat.support import COMMON, open_pretrained, save_model, turns, write_rows
from tests.support import runs
from tests.support.commands import SGD, cli, refused
from trainctl.data import text_corpus
from trainctl.data.text.prompts import text_preprocessor

GPT = ["+recipe=gpt2_text", "model.name=./tiny", "data.train=rows.jsonl", *COMMON]
DOCUMENTS = ["the cat", "a hen sees the owl", "o", "the elk<eos>\n", "<bos>two yaks", "an ant"]


def corpus(template, rows, **options):
    save_model("tiny", template)
    options = {"val_fraction": 0, "sequence_length": 64} | options
    data = text_corpus(write_rows("rows.jsonl", rows), tokenizer="./tiny", **options)
    data.setup(0)
    return data


def samples(data):
    """What the model reads of each sample, and its targets."""
    from transformers import AutoTokenizer

    decode = AutoTokenizer.from_pretrained("tiny").decode
    return [(decode(tokens), decode(targets[targets >= 0])) for tokens, targets, *_ in data.datasets["train"]]


def predicted_prompts(data):
    """The tokens that `predict` would give the model for each row of the training file."""
    preprocessor = text_preprocessor(data.info.preprocessing)
    return [preprocessor.encode(**inputs)["text"] for *_, inputs in preprocessor.read_table(Path("rows.jsonl"), {})]


@pytest.mark.parametrize(
    ("template", "prompt", "response", "read", "targets"),
    [
        ("gemma", "Hi", "Yo", "<bos>u:\nHi<eot>a:\nYo", "Yo<eot>"),
        ("gemma", "<bos>u:\nHi<eot>a:\n", "Yo<eot>\n", "<bos>u:\nHi<eot>a:\nYo", "Yo<eot>"),
        ("inst", "Hi", "Yo", "<bos>[INST] Hi [/INST] Yo ", " Yo <eos>"),
        ("none", "Hi", "Yo", "<bos>Hi\nYo", "Yo<eos>"),
        ("none", "<bos>Hi", "Yo<eos>\n", "<bos>Hi\nYo", "Yo<eos>"),
    ],
)
def test_a_pair_goes_through_any_template_with_one_start_and_one_end(template, prompt, response, read, targets):
    assert samples(corpus(template, [{"prompt": prompt, "response": response}])) == [(read, targets)]


def test_predict_gives_a_pair_the_librarys_prompt_without_columns_that_training_did_not_read():
    data = corpus("chatml", [{"prompt": "Hi", "context": "unread", "response": "Yo"}])
    _, tokenizer = open_pretrained("tiny")
    expected = tokenizer.apply_chat_template(turns("Hi"), add_generation_prompt=True, return_dict=False)
    assert predicted_prompts(data) == [expected]
    assert data.datasets["train"][0][0].tolist()[:-2] == expected


def test_a_pair_that_is_cut_keeps_its_start_token():
    data = corpus("gemma", [{"prompt": "0123456789" * 3, "response": "Yo"}], sequence_length=10)
    assert samples(data) == [("<bos>789<eot>a:\nYo", "Yo<eot>")]


@pytest.mark.parametrize(("template", "form"), [("gemma", "<bos>u:\n{}<eot>a:\nA"), ("none", "<bos>{}\nA")])
def test_alpacas_input_is_in_the_prompt_in_training_and_in_predict(template, form):
    rows = [{"instruction": "Capital?", "input": country, "output": "A"} for country in ("France", "")]
    data = corpus(template, rows, prompt_column="instruction", response_column="output")
    assert [read for read, _ in samples(data)] == [form.format("Capital?\nFrance"), form.format("Capital?")]
    for (tokens, _), prompt in zip(data.datasets["train"], predicted_prompts(data), strict=True):
        assert tokens.tolist()[: -1 if template == "gemma" else -2] == prompt


def test_a_separator_is_refused_where_the_template_would_replace_it():
    save_model("tiny", "gemma")
    write_rows("rows.jsonl", [{"prompt": "Hi", "response": "Yo"}])
    assert "'data.prompt_separator' would do nothing" in refused("check", *GPT, "data.prompt_separator=' A: '")


def test_each_document_has_one_start_and_one_end_and_is_cut_only_if_it_is_too_long():
    rows = [{"text": text} for text in ("ab", "<bos>cd<eos>\n", "efgh", "0123456789")]
    assert samples(corpus("gemma", rows, sequence_length=8)) == [
        ("<bos>ab<bos>cd", "ab<eos>cd<eos>"),
        ("<bos>efgh<bos>01", "efgh<eos>012"),
        ("23456789", "3456789<eos>"),
    ]


def test_each_text_file_has_one_start_and_one_end():
    save_model("tiny", "gemma")
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("ab\n")
    Path("texts/b.txt").write_text("cd<eos>\n")
    data = text_corpus("texts", tokenizer="./tiny", val_fraction=0)
    data.setup(0)
    assert samples(data) == [("<bos>ab\n<bos>cd", "ab\n<eos>cd<eos>")]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "bloom", "mamba"])
def test_packed_documents_give_the_loss_and_the_update_of_each_alone(kind):
    save_model("tiny", "none", kind)
    write_rows("rows.jsonl", [{"text": text} for text in DOCUMENTS])
    one_step = [*SGD, "optimizer.weight_decay=0", "grad_clip.threshold=1e9", "max_duration=1ba", "batch_size=2"]
    cli("fit", *GPT, *one_step, "data.val=rows.jsonl", "data.sequence_length=32", "output_dir=run")

    model, tokenizer = open_pretrained("tiny")
    bare = [text.removeprefix("<bos>").removesuffix("<eos>\n") for text in DOCUMENTS]
    documents = [torch.tensor([tokenizer(f"{text}<eos>").input_ids]) for text in bare]

    def mean_loss():
        total = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in documents)
        return total / sum(ids.shape[1] - 1 for ids in documents)

    before = mean_loss()
    before.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert runs.column("run", "train/loss")[1] == pytest.approx(before.item(), abs=1e-5)
    assert json.loads(cli("eval", "run", "--json").out)["val/loss"] == pytest.approx(mean_loss().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"instruction": "Hi", "input": "I", "response": "Yo<eos>"}], ("<bos>Hi\nYo<eos>", "Yo<eos><eos>")),
        ([{"text": "ab"}, {"text": "cd"}], ("ab<eos>cd", "b<eos>cd<eos>")),
    ],
    ids=["pairs", "documents"],
)
@pytest.mark.parametrize("use", ["resume", "eval"])
def test_a_run_whose_tokenizer_was_stored_without_start_tokens_keeps_its_format(rows, expected, use):
    options = {"prompt_column": "instruction"} if "instruction" in rows[0] else {}
    info = corpus("gemma", rows, **options).info
    keys = ("name", "pad_id", "end_id", "vocab_size", "definition", "separator")
    tokenizer = {key: info.preprocessing["tokenizer"][key] for key in keys}
    stored = replace(info, preprocessing=info.preprocessing | {"tokenizer": tokenizer})
    data = text_corpus("rows.jsonl", tokenizer="./tiny", val_fraction=0, **options)
    data.resumed = stored if use == "resume" else None
    data.setup(0, stored if use == "eval" else None)
    assert samples(data) == [expected]
    assert len(data.datasets["train"][0]) == 2  # no positions that would keep the documents apart


def test_a_short_document_is_on_one_side_of_the_hold_out():
    data = corpus("none", [{"text": f"document {number}"} for number in range(10)], val_fraction=0.15)
    starts = [int((tokens == 1).sum()) for split in ("train", "val") for tokens, *_ in data.datasets[split]]
    assert sum(starts) == 10
    assert data.datasets["val"][0][0][0] == 1
