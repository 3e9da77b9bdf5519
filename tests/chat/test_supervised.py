"""Fine-tuning on dialogues, against transformers and peft on one reply at a time."""

import math

import pytest
from safetensors.torch import save_file

from tests.chat.support import (
    KINDS,
    SFT,
    WHOLE_STEPS,
    add_adapters,
    descend,
    dialogues,
    mean_loss,
    open_pretrained,
    save_model,
    trainable,
    turns,
    write_files,
    write_rows,
)
from tests.support.commands import cli
from tests.support.runs import assert_close, column, tensors

pytest.importorskip("peft", reason="needs the finetune extra")

ONE_STEP = [*SFT, *WHOLE_STEPS, "data.val=chats.jsonl", "output_dir=run"]


@pytest.fixture(autouse=True)
def files(project):
    write_files()


@pytest.mark.parametrize(
    ("template", "ending"),
    [("chatml", "{}<eot>"), ("gemma", "{}<eot>"), ("inst", " {} <eos>"), ("thinking", "{}<eot>")],
)
def test_the_loss_and_the_update_of_adapters_are_those_of_a_plain_loop(template, ending):
    save_model("tiny", template)
    chats = dialogues()
    chats[0] = turns("Why?", "<think>hm</think>So.", "Sure?", "<think>yes</think>Yes.")
    write_rows("chats.jsonl", [{"messages": messages} for messages in chats])
    model, tokenizer = open_pretrained("tiny")
    save_file(trainable(add_adapters(model)), "start.safetensors")

    cli("fit", *ONE_STEP, "load_weights=start.safetensors", "microbatch_size=5")

    loss = mean_loss(model, tokenizer, chats, ending)
    assert column("run", "train/loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    assert_close(tensors("run"), descend(model, loss), 1e-5)
    after = mean_loss(model, tokenizer, chats, ending).item()
    assert column("run", "val/loss")[1] == pytest.approx(after, abs=1e-5)
    assert column("run", "val/perplexity")[1] == pytest.approx(math.exp(after), rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_every_architecture_is_trained_whole_as_by_a_plain_loop(kind):
    save_model("tiny", kind=kind)
    write_rows("chats.jsonl", [{"messages": messages} for messages in dialogues()[:4]])

    cli("fit", *ONE_STEP, "batch_size=4", "model.lora.rank=null")

    model, tokenizer = open_pretrained("tiny")
    loss = mean_loss(model, tokenizer, dialogues()[:4])
    assert column("run", "train/loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    expected = descend(model, loss)
    trained = tensors("run")
    assert_close({name: trained[name] for name in expected}, expected, 2e-5)


@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "bloom", "mamba"])
def test_architectures_with_other_layers_take_adapters(kind):
    save_model("tiny", kind=kind)
    write_rows("chats.jsonl", [{"messages": messages} for messages in dialogues()[:4]])

    cli("fit", *ONE_STEP, "batch_size=4")
    cli("export", "run", "--format", "hf", "--output", "out")

    before = mean_loss(*open_pretrained("tiny"), dialogues()[:4]).item()
    after = mean_loss(*open_pretrained("out"), dialogues()[:4]).item()
    assert column("run", "train/loss")[1] == pytest.approx(before, abs=1e-5)
    assert column("run", "val/loss")[1] == pytest.approx(after, abs=1e-5)
    assert after < before


def test_a_run_goes_on_from_the_model_and_the_adapters_of_another():
    save_model("tiny")
    cli("fit", *ONE_STEP, "model.lora.rank=4", "model.lora.alpha=2", "output_dir=first")

    cli("fit", *[item for item in ONE_STEP if not item.startswith("model.name")], "load_weights=first")

    assert column("run", "train/loss")[1] == pytest.approx(column("first", "val/loss")[1], abs=1e-5)
