"""DPO, against TRL and against transformers and peft on one reply at a time."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.chat.support import (
    DPO,
    SFT,
    TEMPLATES,
    WHOLE_STEPS,
    add_adapters,
    descend,
    dialogues,
    mean_loss,
    open_pretrained,
    pair_log_probs,
    preferences,
    save_model,
    trainable,
    turns,
    write_files,
    write_rows,
)
from tests.support.commands import cli, refused
from tests.support.runs import assert_close, column, tensors

pytest.importorskip("peft", reason="needs the finetune extra")

STEP = [*DPO, *WHOLE_STEPS, "data.val=preferences.jsonl"]
FROM_TINY = [*STEP, "model.name=./tiny", "output_dir=run"]
SFT_STEP = [*SFT, *WHOLE_STEPS, "data.val=chats.jsonl", "output_dir=sft"]
NEW_PAIRS = [{"prompt": f"Count to {count}", "chosen": "1 2 3"[:count], "rejected": "no"} for count in (1, 3, 5)]


@pytest.fixture(autouse=True)
def files(project):
    save_model("tiny")
    write_files()
    write_rows("new.jsonl", NEW_PAIRS)


def exported(run):
    """The model of a run, or of a checkpoint, as `transformers` opens it."""
    folder = f"{Path(run).name}-hf"
    cli("export", run, "--format", "hf", "--output", folder)
    return open_pretrained(folder)


@torch.no_grad()
def expected_metrics(policy, reference, rows):
    rewards = 0.1 * (pair_log_probs(*policy, rows) - pair_log_probs(*reference, rows))
    margins = rewards[:, 0] - rewards[:, 1]
    means = {
        "loss": -F.logsigmoid(margins).mean(),
        "reward_accuracy": (margins > 0).float().mean(),
        "reward_margin": margins.mean(),
        "chosen_reward": rewards[:, 0].mean(),
        "rejected_reward": rewards[:, 1].mean(),
    }
    return pytest.approx({f"val/{name}": value.item() for name, value in means.items()}, abs=2e-5)


def evaluated(run, *overrides):
    return json.loads(cli("eval", run, "--json", *overrides).out)


@pytest.mark.parametrize(
    ("override", "settings"),
    [
        ("task.loss=sigmoid", {"loss_type": "sigmoid"}),
        ("task.loss=hinge", {"loss_type": "hinge"}),
        ("task.loss=ipo", {"loss_type": "ipo"}),
        # TRL's `sigmoid` takes no smoothing. On one pair at a time, `aot` is that loss with it.
        ("task.label_smoothing=0.2", {"loss_type": "aot", "label_smoothing": 0.2}),
    ],
)
def test_the_loss_and_the_rewards_are_those_of_trl(override, settings):
    trl = pytest.importorskip("trl", reason="needs the bench extra")
    from datasets import Dataset

    save_model("tiny", "gemma")  # TRL would also score the line break that follows a turn in chatml
    cli("fit", *FROM_TINY, "optimizer.lr=0.003", "task.beta=0.3", "eval_batch_size=5", override)

    rows = []
    for row in preferences():
        sides = {side: turns("", row[side])[1:] for side in ("chosen", "rejected")}
        rows.append({"prompt": turns(row["prompt"]), **sides})
    policy, tokenizer = exported("run")
    options = {"use_cpu": True, "bf16": False, "report_to": [], "per_device_eval_batch_size": 1, "beta": 0.3}
    trainer = trl.DPOTrainer(
        policy,
        open_pretrained("tiny")[0],
        args=trl.DPOConfig("trl", **options, **settings),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    trainer.evaluate()
    theirs = trainer.state.log_history[-1]
    names = {
        "loss": "loss",
        "reward_accuracy": "rewards/accuracies",
        "reward_margin": "rewards/margins",
        "chosen_reward": "rewards/chosen",
        "rejected_reward": "rewards/rejected",
    }
    assert theirs["eval_rewards/margins"] > 0.01
    for ours, their_name in names.items():
        assert column("run", f"val/{ours}")[1] == pytest.approx(theirs[f"eval_{their_name}"], abs=5e-5), ours


def test_two_updates_are_those_of_a_plain_loop():
    model, tokenizer = open_pretrained("tiny")
    save_file(trainable(add_adapters(model)), "start.safetensors")

    cli("fit", *FROM_TINY, "load_weights=start.safetensors", "max_duration=2ba", "microbatch_size=5")

    reference = pair_log_probs(model, tokenizer, preferences()).detach()
    for step in (1, 2):
        ratios = pair_log_probs(model, tokenizer, preferences()) - reference
        loss = -F.logsigmoid(0.1 * (ratios[:, 0] - ratios[:, 1])).mean()
        assert column("run", "train/loss")[step] == pytest.approx(loss.item(), abs=1e-5)
        weights = descend(model, loss)
    assert_close(tensors("run"), weights, 2e-5)


@pytest.mark.parametrize(
    "start",
    [
        "model.lora.rank=4 model.lora.alpha=2 model.lora.modules=[q_proj,up_proj] model.lora.dropout=0.5",
        "data.added_tokens=[please,the]",
        "model.lora.rank=null data.added_tokens=[please,the]",
    ],
)
def test_the_run_in_load_weights_gives_the_model_and_is_the_reference(start):
    cli("fit", *SFT_STEP, *start.split())

    cli("fit", *STEP, "load_weights=sft", "output_dir=run")

    assert column("run", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert evaluated("run", "data.val=new.jsonl") == expected_metrics(exported("run"), exported("sft"), NEW_PAIRS)


@pytest.mark.slow
def test_a_second_round_takes_the_first_as_its_reference():
    cli("fit", *SFT_STEP, "model.lora.rank=null")
    cli("fit", *STEP, "load_weights=sft", "model.lora.rank=2", "output_dir=first")
    shutil.rmtree("sft")

    cli("fit", *STEP, "load_weights=first", "output_dir=run")

    assert column("run", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert evaluated("run") == expected_metrics(exported("run"), exported("first"), preferences())


@pytest.mark.slow
def test_files_are_found_from_the_project_of_the_run_in_load_weights(monkeypatch):
    Path("own.jinja").write_text(TEMPLATES["gemma"])
    cli("fit", *SFT_STEP, "data.chat_template=own.jinja")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write_files()

    cli("fit", *STEP, "load_weights=../sft", "output_dir=run")

    assert exported("run")[1].chat_template == TEMPLATES["gemma"]


@pytest.mark.parametrize("change", ["model.lora.rank=2", "model.lora.rank=null"])
def test_adapters_that_cannot_all_be_loaded_are_refused(change):
    cli("fit", *SFT_STEP)

    assert "--format hf" in refused("fit", *STEP, "load_weights=sft", change, "output_dir=run")


@pytest.mark.slow
def test_adapters_for_another_base_are_refused():
    cli("fit", *SFT_STEP)
    save_model("other", initializer_range=0.2)

    assert "another base model" in refused("fit", *STEP, "load_weights=sft", "model.name=./other", "output_dir=run")


@pytest.mark.parametrize("rank", ["8", "null"])
@pytest.mark.slow
def test_a_run_that_is_made_longer_keeps_its_reference(rank):
    short = [*FROM_TINY, f"model.lora.rank={rank}", "batch_size=4", "optimizer.lr=0.02", "data.val=new.jsonl"]
    cli("fit", *short)
    cli("resume", "run", "max_duration=3ba")

    cli("fit", *short, "max_duration=3ba", "output_dir=whole")

    assert column("run", "train/loss") == pytest.approx(column("whole", "train/loss"), abs=1e-5)
    assert evaluated("run") == expected_metrics(exported("run"), open_pretrained("tiny"), NEW_PAIRS)


def test_new_pairs_are_refused_once_the_reference_is_gone():
    cli("fit", *FROM_TINY, "model.lora.rank=null")

    assert "3 pairs that the run's reference model has not scored" in refused("eval", "run", "data.val=new.jsonl")


def test_a_file_of_one_pair_is_evaluated():
    cli("fit", *FROM_TINY)
    write_rows("one.jsonl", NEW_PAIRS[:1])

    expected = expected_metrics(exported("run"), open_pretrained("tiny"), NEW_PAIRS[:1])
    assert evaluated("run", "data.val=one.jsonl") == expected


def test_the_models_own_dropout_is_off():
    save_model("tiny", kind="gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)

    cli("fit", *FROM_TINY)

    assert column("run", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)


def test_find_lr_starts_from_the_reference():
    from trainctl.config.compose import compose
    from trainctl.runner.find_lr import find_lr

    test = find_lr(compose(FROM_TINY).config, 1e-9, 1e-8, 2)

    assert test.losses == pytest.approx([math.log(2)] * 2, abs=1e-5)


def test_the_line_of_an_evaluation_has_the_losses_and_the_monitored_metric():
    result = cli("fit", *FROM_TINY, "monitor.metric=val/reward_margin", "monitor.mode=max")

    (line,) = [line for line in (result.out + result.err).splitlines() if line.endswith("(best)")]
    names = [word for word in line.split() if word.startswith(("train/", "val/"))]
    assert names[:3] == ["train/loss", "val/loss", "val/reward_margin"]
    assert "val/reward_accuracy" in names


def test_a_run_is_scored_on_dialogues():
    cli("fit", *FROM_TINY)
    assert "task=chat data=dialogues" in refused("eval", "run", "data.val=chats.jsonl")

    exact_match = ["task.exact_match_after=''", "task.generation.max_new_tokens=2"]
    scores = evaluated("run", "task=chat", "data=dialogues", "data.val=chats.jsonl", *exact_match)

    assert scores["val/loss"] == pytest.approx(mean_loss(*exported("run"), dialogues()).item(), abs=1e-4)
    assert scores["val/exact_match"] == 0


def test_loaded_adapters_give_the_same_model_under_another_alpha():
    cli("fit", *SFT_STEP)

    cli("fit", *STEP, "load_weights=sft", "model.lora.alpha=64", "optimizer.lr=0", "output_dir=other")

    before, after = (exported(run)[0].state_dict() for run in ("sft", "other"))
    torch.testing.assert_close(after, before, atol=1e-6, rtol=0)


def test_a_resume_with_another_beta_is_refused():
    cli("fit", *FROM_TINY)

    assert "ranked by the old loss" in refused("resume", "run", "max_duration=2ba", "task.beta=0.01")
