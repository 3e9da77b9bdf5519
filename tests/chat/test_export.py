"""A chat model's exports, opened by the libraries that they are for."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trainctl
from tests.chat.support import (
    COMMON,
    DPO,
    SFT,
    TEMPLATES,
    WHOLE_STEPS,
    dialogues,
    open_pretrained,
    save_model,
    turns,
    write_files,
    write_rows,
)
from tests.support.commands import cli, refused
from trainctl.inference.export.hugging_face import round_stochastically

peft = pytest.importorskip("peft", reason="needs the finetune extra")
transformers = pytest.importorskip("transformers")

STEP = [*WHOLE_STEPS, "task.generation.max_new_tokens=12", "output_dir=run"]
QUESTIONS = [turns("Name the cat"), turns("Name the dog", "the dog", "Again")]
TOKENS = torch.arange(5, 45)[None]


@pytest.fixture(autouse=True)
def files(project):
    write_files()


def pipeline_replies(folder):
    generate = transformers.pipeline("text-generation", folder, device="cpu")
    return [generate(messages, max_new_tokens=12)[0]["generated_text"][-1]["content"] for messages in QUESTIONS]


def predicted_replies():
    return [row["prediction"] for row in trainctl.load("run").predict(QUESTIONS)]


def run_logits():
    return trainctl.load("run")(TOKENS).logits


def assert_ordinary_modes(folder):
    Path("ordinary").touch()
    assert {path.stat().st_mode for path in Path(folder).iterdir()} == {Path("ordinary").stat().st_mode}


@pytest.mark.parametrize(("template", "rank"), [("chatml", 8), ("gemma", "null"), ("none", 8)])
def test_the_pipeline_answers_as_predict_does(template, rank):
    save_model("tiny", template)
    cli("fit", *SFT, *STEP, f"model.lora.rank={rank}")

    cli("export", "run", "--format", "hf", "--output", "out")

    assert pipeline_replies("out") == predicted_replies()
    model, tokenizer = open_pretrained("out")
    assert tokenizer.special_tokens_map == open_pretrained("tiny")[1].special_tokens_map
    if TEMPLATES[template]:
        assert tokenizer.chat_template == TEMPLATES[template]
        assert model.generation_config.eos_token_id == [2, 3]
    assert_ordinary_modes("out")


def test_a_model_published_in_bf16_keeps_that_dtype_and_what_it_has_learnt():
    save_model("tiny", dtype=torch.bfloat16)
    cli("fit", *SFT, *STEP, "optimizer.lr=1e-4")

    result = cli("export", "run", "--format", "hf", "--output", "small")
    cli("export", "run", "--format", "hf", "--output", "again")
    cli("export", "run", "--format", "hf", "--output", "exact", "--dtype", "float32")

    opened = transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(opened("exact")(TOKENS).logits, run_logits(), atol=1e-5, rtol=0)
    assert opened("small").dtype is torch.bfloat16
    assert "--dtype float32" in result.err
    assert Path("small/model.safetensors").read_bytes() == Path("again/model.safetensors").read_bytes()
    start, small, exact = (
        torch.cat([value.float().flatten() for value in load_file(f"{folder}/model.safetensors").values()])
        for folder in ("tiny", "small", "exact")
    )
    update = exact - start

    def kept(weights):
        return float((weights - start) @ update / (update @ update))

    assert kept(exact.bfloat16().float()) < 0.6
    assert kept(small) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_takes_a_neighbour_and_is_right_on_average(dtype):
    step = torch.finfo(dtype).eps
    values = torch.tensor([0, 1, 1 + step / 8, -1 - step / 8, 1 + 7 * step / 8]).expand(20_000, -1)

    rounded = round_stochastically(values, dtype, torch.Generator().manual_seed(0)).double()

    neighbours = [[0], [1], [1, 1 + step], [-1 - step, -1], [1, 1 + step]]
    assert [column.unique().tolist() for column in rounded.T] == neighbours
    torch.testing.assert_close(rounded.mean(0), values[0].double(), atol=step / 100, rtol=0)


def test_plain_text_stops_at_any_stop_token_and_its_export_keeps_the_models_settings():
    save_model("tiny", "gemma")
    settings = {"eos_token_id": [2, 3], "do_sample": True, "temperature": 0.6, "top_p": 0.9}
    transformers.GenerationConfig(**settings).save_pretrained("tiny")
    write_rows("texts.jsonl", [{"text": "u:hi<eot>a:ok<eot>u:bye<eot>"}] * 20)
    job = ["+recipe=gpt2_text", "model.name=./tiny", "data.train=texts.jsonl", "data.sequence_length=24", *COMMON]
    cli("fit", *job, "max_duration=40ba", "optimizer.lr=1e-2", "eval_interval=null", "output_dir=run")

    result = cli("predict", "run", "--text", "u:hi<eot>a:", "task.generation.temperature=0", "--format", "jsonl")
    cli("export", "run", "--format", "hf", "--output", "out")

    assert json.loads(result.out)["prediction"] == "ok"
    model, tokenizer = open_pretrained("out")
    assert {name: getattr(model.generation_config, name) for name in settings} == settings
    assert (tokenizer.bos_token, tokenizer.chat_template) == ("<bos>", TEMPLATES["gemma"])
    assert tokenizer("hi").input_ids == open_pretrained("tiny")[1]("hi").input_ids
    assert_ordinary_modes("out")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_peft_opens_the_adapters_of_dpo_after_sft(kind):
    save_model("tiny", kind=kind)
    cli("fit", *SFT, *STEP, "model.lora.alpha=5", "output_dir=sft")
    cli("fit", *DPO, *STEP, "load_weights=sft")

    folder = cli("export", "run", "--format", "peft").out.strip()

    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(model(TOKENS).logits, run_logits(), atol=1e-5, rtol=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    _, original = open_pretrained("tiny")
    assert tokenizer.apply_chat_template(dialogues()[1]) == original.apply_chat_template(dialogues()[1])
    assert_ordinary_modes(folder)


def test_peft_is_refused_where_adapters_are_not_all_that_was_trained():
    save_model("tiny")
    cli("fit", *SFT, *STEP, "model.lora.rank=null", "output_dir=whole")
    cli("fit", *DPO, *STEP, "load_weights=whole")

    assert "needs a run with model.lora.rank" in refused("export", "whole", "--format", "peft")
    assert "adapters are not enough" in refused("export", "run", "--format", "peft")
    assert "only to --format hf" in refused("export", "run", "--format", "peft", "--dtype", "float16")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "pt2", "torchscript", "safetensors"])
def test_the_other_formats_are_written(form):
    save_model("tiny")
    cli("fit", *DPO, *STEP, "model.name=./tiny")

    path = cli("export", "run", "--format", form).out.strip()

    assert json.loads(Path(f"{path}.json").read_text())["preprocessing"]["tokenizer"]["chat_template"]
