"""A frozen base in 16 or 4 bits, against peft on a model whose weights were rounded in the same way."""

import sys

import pytest
import torch
from safetensors.torch import save_file

import trainctl
from tests.chat.support import (
    SFT,
    WHOLE_STEPS,
    add_adapters,
    descend,
    dialogues,
    greedy_reply,
    mean_loss,
    open_pretrained,
    save_model,
    trainable,
    turns,
    write_files,
)
from tests.support.commands import cli, refused, sabotage
from tests.support.runs import assert_close, assert_same_ending, column, tensors

pytest.importorskip("peft", reason="needs the finetune extra")
bitsandbytes = pytest.importorskip("bitsandbytes", reason="needs the finetune extra")

JOB = [*SFT, *WHOLE_STEPS, "data.val=chats.jsonl", "task.generation.max_new_tokens=8"]


@pytest.fixture(autouse=True)
def files(project):
    save_model("tiny", dtype=torch.bfloat16)
    write_files()


def rounded(folder, base):
    model, tokenizer = open_pretrained(folder)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear) and base == "bf16":
            layer.weight.data = layer.weight.data.bfloat16().float()
        elif isinstance(layer, torch.nn.Linear):
            packed = bitsandbytes.functional.quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4")
            layer.weight.data = bitsandbytes.functional.dequantize_4bit(*packed)
    return model, tokenizer


@pytest.mark.parametrize("base", ["bf16", "4bit"])
def test_it_trains_predicts_and_exports_as_the_rounded_model(base):
    model, tokenizer = rounded("tiny", base)
    save_file(trainable(add_adapters(model)), "start.safetensors")

    cli("fit", *JOB, f"model.lora.base={base}", "load_weights=start.safetensors", "output_dir=run")

    assert_close(tensors("run"), descend(model, mean_loss(model, tokenizer, dialogues())), 1e-5)
    trained = trainctl.load("run")
    held = trained.model.model.layers[0].mlp.up_proj.base_layer.weight
    assert held.nbytes == 32 * 64 * {"bf16": 2, "4bit": 0.5}[base]
    assert trained.predict("Hello")[0]["prediction"] == greedy_reply(model, tokenizer, turns("Hello"), 8)
    cli("export", "run", "--format", "hf", "--dtype", "float32", "--output", "out")
    loss = mean_loss(*open_pretrained("out"), dialogues()).item()
    assert loss == pytest.approx(column("run", "val/loss")[1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["bf16", "4bit"])
def test_a_resume_is_exact(base):
    job = [*JOB, f"model.lora.base={base}", "optimizer.momentum=0.9", "max_duration=2ba"]
    job += sabotage("raise", 1, hook="on_step_start")
    with pytest.raises(ZeroDivisionError):
        cli("fit", *job, "output_dir=run")

    cli("resume", "run")

    cli("fit", *job, "output_dir=whole")
    assert_same_ending("run", "whole")


def test_the_weights_of_a_run_that_trained_the_whole_model_are_quantized():
    cli("fit", *JOB, "model.lora.rank=null", "output_dir=whole")
    cli("export", "whole", "--format", "hf", "--dtype", "float32", "--output", "out")

    cli("fit", *JOB, "model.lora.base=4bit", "load_weights=whole", "output_dir=run")

    loss = mean_loss(*rounded("out", "4bit"), dialogues()).item()
    assert column("run", "train/loss")[1] == pytest.approx(loss, abs=1e-5)
    assert f"{column('run', 'val/loss')[1]:.4f}" in cli("eval", "run").out


def test_four_bits_without_the_library_name_the_extra(monkeypatch):
    save_model("tiny")
    write_files()
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)

    assert "[finetune]" in refused("fit", *SFT, "model.lora.base=4bit")
