"""Tokens that the pretrained model lacks."""

import pytest
import torch

import trainctl
from tests.chat.support import COMMON, SFT, WHOLE_STEPS, mean_loss, open_pretrained, save_model, turns, write_rows
from tests.support.commands import cli, refused, sabotage
from tests.support.runs import assert_same_ending, column

peft = pytest.importorskip("peft", reason="needs the finetune extra")

CHATS = [turns(f"<ask>{number}", f"<say>{number}") for number in range(12)]
JOB = [*SFT, *WHOLE_STEPS, "data.val=chats.jsonl", "data.added_tokens=['<ask>','<say>']"]


@pytest.fixture(autouse=True)
def files(project):
    write_rows("chats.jsonl", [{"messages": messages} for messages in CHATS])


def embeddings(model):
    return [model.get_input_embeddings().weight, model.get_output_embeddings().weight]


@pytest.mark.parametrize("kind", ["llama", "qwen2"], ids=["tied", "untied"])
def test_only_the_new_rows_train_under_lora_and_both_exports_have_them(kind):
    save_model("tiny", kind=kind)
    cli("fit", *JOB, "output_dir=run")
    cli("export", "run", "--format", "hf", "--output", "merged")
    cli("export", "run", "--format", "peft", "--output", "adapters")

    merged, tokenizer = open_pretrained("merged")
    start, _ = open_pretrained("tiny")
    rows = start.config.vocab_size
    assert tokenizer("<ask><say>", add_special_tokens=False).input_ids == [rows, rows + 1]
    start.resize_token_embeddings(rows + 2, mean_resizing=False)
    for weight in embeddings(start):
        weight.data[rows:] = weight.data[:rows].mean(0)
    loss = mean_loss(start, tokenizer, CHATS)
    loss.backward()
    assert column("run", "train/loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    for before, after in zip(embeddings(start), embeddings(merged), strict=True):
        assert torch.equal(after[:rows], before[:rows])
        torch.testing.assert_close(after[rows:], (before - 0.5 * before.grad)[rows:])

    for model in (merged, peft.AutoPeftModelForCausalLM.from_pretrained("adapters")):
        assert mean_loss(model, tokenizer, CHATS).item() == pytest.approx(column("run", "val/loss")[1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rank"), [("qwen2", 8), ("llama", "null")])
def test_they_survive_a_resume(kind, rank):
    save_model("tiny", kind=kind)
    job = [*JOB, f"model.lora.rank={rank}", "optimizer.momentum=0.9", "max_duration=2ba"]
    job += sabotage("raise", 1, hook="on_step_start")
    with pytest.raises(ZeroDivisionError):
        cli("fit", *job, "output_dir=run")

    cli("resume", "run")

    cli("fit", *job, "output_dir=whole")
    assert_same_ending("run", "whole")


@pytest.mark.parametrize("kind", ["llama", "qwen2"], ids=["tied", "untied"])
def test_adapters_start_from_the_rows_of_a_run_that_trained_the_whole_model(kind):
    save_model("tiny", kind=kind)
    cli("fit", *JOB, "model.lora.rank=null", "data.added_tokens=['<say>']", "output_dir=whole")

    cli("fit", *JOB, "load_weights=whole", "optimizer.lr=1e-12", "output_dir=run")

    rows = []
    for run in ("whole", "run"):
        cli("export", run, "--format", "hf", "--output", f"{run}-hf")
        model, tokenizer = open_pretrained(f"{run}-hf")
        rows.append([weight[tokenizer.convert_tokens_to_ids(["a", "<say>"])] for weight in embeddings(model)])
    torch.testing.assert_close(*rows)


def test_adapters_with_other_added_tokens_are_refused():
    save_model("tiny")
    cli("fit", *JOB, "output_dir=first")

    message = refused("fit", *JOB, "load_weights=first", "data.added_tokens=['<say>','<ask>']", "output_dir=run")

    assert "added tokens" in message


def test_a_tokenizer_with_one_more_token_grows_a_model_on_plain_pairs():
    save_model("tiny")
    start, tokenizer = open_pretrained("tiny")
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    tokenizer.save_pretrained("plus")
    write_rows("pairs.jsonl", [{"prompt": f"Use {number}", "response": "<tool>"} for number in range(12)])
    job = ["+recipe=gpt2_text", "model.name=./tiny", "data.tokenizer=./plus", "data.train=pairs.jsonl", *COMMON]

    cli("fit", *job, "max_duration=1ba", "output_dir=run")

    for weight, before in zip(embeddings(trainctl.load("run").model), embeddings(start), strict=True):
        assert len(weight) == len(before) + 1
        assert not torch.allclose(weight[-1], before.mean(0))
