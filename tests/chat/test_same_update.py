"""What must not change a chat model's training: how a step is split or computed, and being killed."""

import signal

import pytest

from tests.chat.support import DPO, SFT, save_model, write_files
from tests.support.commands import SGD, cli, sabotage
from tests.support.processes import spawn
from tests.support.runs import assert_close, assert_same_ending, column, tensors

pytest.importorskip("peft", reason="needs the finetune extra")

STEPS = [*SGD, "batch_size=5", "max_duration=3ba", "eval_interval=null"]
JOBS = {
    "sft": [*SFT, *STEPS, "data.val=chats.jsonl"],
    "dpo": [*DPO, *STEPS, "data.val=preferences.jsonl", "model.name=./tiny"],
}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def files(project):
    save_model("tiny")
    write_files()


def assert_same_training(first, second, tolerance=1e-5):
    assert_close(tensors(first), tensors(second), tolerance)
    for name in ("train/loss", "val/loss"):
        assert column(first, name) == pytest.approx(column(second, name), abs=tolerance)


@slow
@pytest.mark.parametrize("job", JOBS)
def test_microbatches_and_activation_checkpointing_change_nothing(job):
    cli("fit", *JOBS[job], "microbatch_size=null", "output_dir=whole")

    variants = ["microbatch_size=1", "microbatch_size=auto", "distributed.activation_checkpointing=true"]
    for number, variant in enumerate(variants):
        cli("fit", *JOBS[job], "microbatch_size=3", variant, f"output_dir=run{number}")
        assert_same_training(f"run{number}", "whole")


@slow
@pytest.mark.parametrize(
    ("job", "strategy", "extra"),
    [
        ("sft", "ddp", "data.added_tokens=[the]"),
        ("sft", "fsdp", "model.lora.rank=null"),
        ("dpo", "ddp", "model.lora.rank=8"),
        ("dpo", "fsdp", "model.lora.rank=8"),
    ],
)
def test_two_ranks_train_as_one(job, strategy, extra):
    overrides = [*JOBS[job], extra, "microbatch_size=2"]
    cli("fit", *overrides, "output_dir=one")

    cli("fit", *overrides, "devices=2", f"strategy={strategy}", "distributed.timeout=60s", "output_dir=two")

    assert_same_training("two", "one")


@slow
@pytest.mark.parametrize("job", JOBS)
def test_mixed_precision_stays_close(job):
    cli("fit", *JOBS[job], "output_dir=exact")

    cli("fit", *JOBS[job], "precision=amp_bf16", "output_dir=mixed")

    assert_same_training("mixed", "exact", 0.02)
    assert column("mixed", "val/loss") != column("exact", "val/loss")


@slow
@pytest.mark.parametrize("job", JOBS)
def test_a_killed_run_ends_as_if_it_had_not_been(job):
    cli("fit", *JOBS["sft"], "data.added_tokens=[the]", "output_dir=start")
    overrides = [*JOBS[job], "load_weights=start", "optimizer=adamw", "optimizer.lr=1e-3", "max_duration=5ba"]
    overrides += ["model.lora.dropout=0.1", "checkpoint.interval=2ba", *sabotage("SIGKILL", 4)]

    spawn("fit", *overrides, "output_dir=run", status=-signal.SIGKILL)
    cli("resume", "run")

    cli("fit", *overrides, "output_dir=whole")
    assert_same_ending("run", "whole")
