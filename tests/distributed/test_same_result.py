"""Real ranks on gloo against one process."""

from pathlib import Path

import pytest
import torch

from tests.support import runs, toys
from tests.support.commands import SGD, cli, job

slow = pytest.mark.slow
BLOCKS = [*job(model=None), "model._target_=rank_toys.blocks"]
JOBS = {
    # 34 samples in batches of 16 end on 2, which leaves the third rank none.
    "augmented": [*job("Noisy", None, train=34), "model._target_=rank_toys.blocks", "grad_clip.threshold=0.3"],
    "tokens": [*job("sequences", "Tagger", train=33), "task._target_=toys.Tokens", "max_duration=250tok"],
    "images": [
        *(
            "model._target_=torch.nn.Sequential",
            "+model._args_=[{_target_:torch.nn.Flatten},{_target_:torch.nn.Linear,in_features:784,out_features:10}]",
        ),
        *(
            "data.augment.crop=true",
            "data.augment.flip=true",
            "max_duration=4ba",
            "optimizer.lr=0.01",
            "log_interval=1ba",
        ),
    ],
}


def same_as_one(overrides, *layout, tolerance=1e-5):
    cli("fit", *SGD, "accelerator=cpu", *overrides, "output_dir=one")
    cli("fit", *SGD, "accelerator=cpu", *overrides, *layout, "output_dir=many")
    runs.assert_close(runs.tensors("many"), runs.tensors("one"), tolerance)
    assert runs.column("many", "lr") == runs.column("one", "lr")
    for name in ("train/loss", "val/loss"):
        assert runs.column("many", name) == pytest.approx(runs.column("one", name), abs=tolerance)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("augmented", "devices=3 microbatch_size=4"),
        ("augmented", "devices=3 microbatch_size=5 strategy=fsdp"),
        ("tokens", "devices=3"),
        ("images", "devices=2"),
        pytest.param("augmented", "devices=2 loader.num_workers=1", marks=slow),
        pytest.param("augmented", "devices=1 strategy=fsdp", marks=slow),
        pytest.param("tokens", "devices=2 strategy=fsdp microbatch_size=3", marks=slow),
    ],
)
def test_ranks_give_the_weights_of_one_process(kind, layout):
    same_as_one(JOBS[kind], *layout.split())


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=slow)])
def test_synchronised_batchnorm_equals_one_process_even_with_an_empty_rank(strategy):
    overrides = [*job("pictures", "convnet", train=34), "+model.batchnorm=true"]
    same_as_one(overrides, "devices=3", f"strategy={strategy}", "distributed.sync_batchnorm=true")


@pytest.mark.parametrize("layout", ["devices=1", pytest.param("devices=2 strategy=fsdp", marks=slow)])
def test_activation_checkpointing_changes_nothing(layout):
    overrides = [*BLOCKS, "+model.batchnorm=true", "+model.dropout=0.2", *layout.split()]
    same_as_one(overrides, "distributed.activation_checkpointing=true", tolerance=0)


NORMED = [*BLOCKS, "+model.batchnorm=true", "devices=2", "grad_clip.threshold=0.5", "optimizer.lr=0.02"]


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_bf16_stays_near_fp32(strategy):
    same_as_one([*NORMED, f"strategy={strategy}"], "precision=amp_bf16", tolerance=3e-2)
    assert not torch.equal(runs.tensors("one")["0.0.weight"], runs.tensors("many")["0.0.weight"])
    assert runs.tensors("many")["0.0.weight"].dtype == torch.float32


@slow
def test_an_fp16_overflow_is_skipped_on_every_shard():
    same_as_one([*NORMED, "precision=amp_fp16"], "strategy=fsdp", tolerance=1e-3)
    assert runs.summary("many")["skipped_steps"] == runs.summary("one")["skipped_steps"] > 0


@slow
@pytest.mark.parametrize("extra", ["grad_clip.type=value", "grad_clip.type=adaptive", "optimizer=decoupled_sgdw"])
def test_sharded_clipping_and_decay_equal_one_process(extra):
    same_as_one([*BLOCKS, "grad_clip.threshold=0.05", extra], "devices=2", "strategy=fsdp")


def test_gradients_are_exchanged_once_per_step_through_the_users_hook():
    same_as_one(job(), "devices=2", "microbatch_size=2", "distributed.comm_hook._target_=rank_toys.counting_hook")
    assert Path("exchanges").read_text().count("x") == runs.summary("many")["step"] == 6


def test_running_out_of_memory_on_one_rank_halves_the_microbatch_on_all():
    same_as_one([*job(model=None, train=34), "model._target_=rank_toys.Cramped"], "devices=3", "microbatch_size=auto")
    assert "repeating step 4 with microbatch_size=3" in Path("many/train.log").read_text()


def test_a_rank_that_runs_out_of_memory_during_the_exchange_finishes_it_and_all_repeat_the_step():
    overrides = [*job(model=None, train=34), "model._target_=rank_toys.CrampedInBackward", "optimizer.lr=0.01"]
    same_as_one(overrides, "devices=2", "microbatch_size=auto")
    assert "repeating step 4 with microbatch_size=4" in Path("many/train.log").read_text()


def test_microbatch_size_auto_exchanges_in_the_one_pass_of_a_step():
    watched = ["+callback.exchanges._target_=rank_toys.Exchanges", "max_duration=3ba"]
    cli("fit", *job(), *watched, "devices=2", "microbatch_size=auto")
    assert Path("passes").read_text().split() == ["True", "True"]


def test_an_unused_parameter_is_found_and_left_alone():
    overrides = [*job(model=None, train=34), "model._target_=rank_toys.SpareHead", "optimizer.weight_decay=0.1"]
    same_as_one(overrides, "devices=3")


def test_a_parameter_that_falls_out_of_use_is_named():
    overrides = [*job(model=None), "model._target_=rank_toys.SpareHead", "+model.from_pass=4", "devices=2"]
    assert "set distributed.find_unused_parameters=true" in cli("fit", *overrides, status=1).err


@slow
@pytest.mark.parametrize(
    ("samples", "layout"),
    [
        (101, "devices=3"),
        (2, "devices=3"),
        (101, "devices=2"),
        (101, "devices=1"),
        (2, "devices=3 strategy=fsdp"),
    ],
)
@pytest.mark.filterwarnings("ignore:No positive samples")
def test_evaluation_counts_every_sample_once(samples, layout):
    from torchmetrics.functional import auroc, f1_score

    cli(
        "fit",
        *job(val=samples),
        *SGD,
        "task.metrics=[f1,auroc]",
        "eval_batch_size=8",
        *layout.split(),
        "output_dir=run",
    )
    model, (inputs, labels) = toys.mlp(), toys.points(samples, seed=1).tensors
    model.load_state_dict(runs.tensors("run"))
    scores, metrics = model(inputs).softmax(1), runs.summary("run")["metrics"]
    assert metrics["val/accuracy"] == (scores.argmax(1) == labels).sum().item() / samples
    assert metrics["val/f1"] == pytest.approx(f1_score(scores, labels, "multiclass", num_classes=3, average="macro"))
    assert metrics["val/auroc"] == pytest.approx(auroc(scores, labels, "multiclass", num_classes=3))


@pytest.mark.parametrize("samples", [101, pytest.param(2, marks=slow)])
def test_eval_on_three_ranks_prints_what_one_does(samples):
    cli("fit", *job(val=samples), "output_dir=run")
    assert "Confusion matrix" in (alone := cli("eval", "run").out)
    assert cli("eval", "run", "devices=3").out == alone


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_quickstart_trains(strategy):
    cli("fit", "devices=2", "accelerator=cpu", f"strategy={strategy}", "max_duration=1ep", "output_dir=run")
    assert runs.summary("run")["best"]["value"] > 0.7
