"""Another trainer's key is refused with an example of ours, however it is typed, and that example works."""

import datetime
import functools
import re
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import torch
from torch import nn

import trainctl
from tests.support.commands import cli, job, refused
from trainctl.config.compose import compose
from trainctl.config.migration import command_line_hints, find_hint
from trainctl.config.migration_table import TABLES
from trainctl.config.validate import validate
from trainctl.core.settings import Settings
from trainctl.sweeps.plan import CachingLibrary


def suggestion(message):
    return re.search(r"for example: (.*)", message)[1]


def keywords(code):
    import trainctl.callbacks
    import trainctl.optim

    return eval(f"dict({code})", {"trainctl": trainctl, "torch": torch, "functools": functools})


def python_message(**given):
    with pytest.raises(trainctl.InputError) as raised:
        trainctl.Trainer(nn.Linear(2, 2), **given)
    return str(raised.value)


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("max_epochs=7", "max_duration=10ep"),
        ("+max_epochs=7", "max_duration=10ep"),
        ("++trainer.max_epochs=7", "max_duration=10ep"),
        ("max-epochs=7", "max_duration=10ep"),
        ("--max_epochs 7", "max_duration=10ep"),
        ("seed=1 --max-epochs=7 name=a", "max_duration=10ep"),
        ("--trainer.max_epochs 7", "max_duration=10ep"),
        ("--cfg job num_train_epochs=2.5", "max_duration=3ep"),
        ("gpus=0,1", "devices=2"),
        ("--gpus -1", "devices=2"),
        ("--fast_dev_run seed=1", "debug.fast_dev_run=true"),
        ("--batch-size 3", "batch_size=VALUE"),
        ("trainer.devices=2", "devices=VALUE"),
        ("trainer.gradient_clip_val=1", "grad_clip.threshold=1"),
        ("accumulate_grad_batches=4 batch_size=10", "batch_size=256 microbatch_size=64"),
        ("precision=16", "precision=amp_fp16"),
        ("--precision bf16-mixed", "precision=amp_bf16"),
        ("accelerator=gpu", "accelerator=cuda"),
        ("strategy=deepspeed_stage_3", "strategy=fsdp"),
        ("strategy=ddp_spawn", "strategy=ddp"),
        ("monitor=val_acc", "monitor.metric=val/loss"),
        ("max_time=00:02:00:00", "time_limit=2h"),
        ("time_limit=02:00:00", "time_limit=2h"),
        ("time_limit=7200", "time_limit=2h"),
        ("+callback=[Timer]", "time_limit=2h"),
        ("+callback=[timer]", "time_limit=2h"),
        ("+algorithm=[AugMix]", "'+algorithm=[augmix]'"),
        ("model.lr=0.1", "optimizer.lr=0.001"),
    ],
)
def test_the_message_gives_an_example_of_our_key(typed, ours):
    assert suggestion(refused("fit", *typed.split())) == ours
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("tpu_cores=8", "Unknown key 'tpu_cores'. Only CPUs, CUDA"),
        ("auto_lr_find=true", "It prints a rate, and"),
        ("precision=16", "'precision' does not take that value"),
        ("precision=64", "must be auto or amp_auto or fp32"),
        ("data.batch_size=32", "top-level key: batch_size="),
        ("trainer=gpu", "at the top level"),
        ("trainer.devics=2", "Did you mean 'devices'"),
    ],
)
def test_other_messages(typed, said):
    assert said in refused("fit", *typed.split())


def test_a_pasted_command_is_answered_at_once():
    said = refused(
        "fit", *shlex.split("--max_epochs 3 --gpus 2 --batch_size 8 --accumulate_grad_batches=4 --amp_level O2")
    )
    assert [line.partition("#")[0].split() for line in said.splitlines()[1:5]] == [
        ["--max_epochs", "->", "max_duration=10ep"],
        ["--gpus", "->", "devices=2"],
        ["--batch_size", "->", "batch_size=VALUE"],
        ["--accumulate_grad_batches", "->", "batch_size=256", "microbatch_size=64"],
    ]
    assert "--amp_level  ->  Mixed precision is torch's own" in said


@pytest.mark.parametrize("typed", ["save_folder=s3://me:hunter2@bucket", "--output_dir=s3://bucket?key=hunter2"])
def test_a_password_is_not_printed(typed):
    assert "hunter2" not in refused("fit", typed)


def test_in_a_recipe(project):
    (project / "mine.yaml").write_text("trainer:\n  _target_: lightning.Trainer\n  max_epochs: 3\n  gpus: [1, 2]\n")
    said = refused("check", "+recipe=mine.yaml")
    assert "trainer.max_epochs  ->  max_duration=10ep" in said
    assert "trainer.gpus  ->  devices=2" in said
    (project / "mine.yaml").write_text("grad_clip.threshold: 1\n")
    assert "under 'grad_clip:'" in refused("check", "+recipe=mine.yaml")


def test_the_users_own_names_are_left_alone(project):
    (project / "own.py").write_text("import toys\ndef net(lr, epochs):\n    return toys.mlp()\n")
    (project / "configs/gpus").mkdir(parents=True)
    (project / "configs/gpus/none.yaml").write_text("# @package _global_\naccelerator: cpu\n")
    cli("check", *job(), "model._target_=own.net", "model.lr=1", "model.epochs=2", "+gpus=none")
    (project / "configs/gpus/one.yaml").write_text("# @package _global_\ndevices: 1\n")
    assert "seed: 0" in cli("fit", "--cfg", "job", "+gpus=one").out
    assert "t-shirt: 2" in cli("fit", "--cfg", "job", "+task.class_weights.t-shirt=2").out
    assert "'seed' must be" in refused("fit", "-m", "+gpus=none,one", "seed=x")


def test_in_a_sweep():
    assert suggestion(refused("fit", "-m", "max_steps=range(10,30,10)")) == "max_duration=500ba"
    assert suggestion(refused("fit", "-m", "precision=fp32,16-mixed")) == "precision=amp_fp16"
    assert suggestion(refused("tune", "lr=interval(0.1,1.0)")) == "optimizer.lr=0.001"


def test_with_a_run():
    cli("fit", *job(), "max_duration=1ba", "output_dir=run", "logger=[]")
    for typed in (["max_epochs=3"], ["--max_epochs", "3"]):
        assert suggestion(refused("resume", "run", *typed)) == "max_duration=10ep"
    Path("run/config.yaml").write_text((stored := Path("run/config.yaml").read_text()) + "max_steps: 9\n")
    assert suggestion(refused("resume", "run")) == "max_duration=500ba"
    Path("run/config.yaml").write_text(stored)
    assert suggestion(refused("eval", "run", "per_device_eval_batch_size=5")) == "eval_batch_size=32"
    Path("run").rename("lr=0.1")
    cli("eval", "lr=0.1", "--output", "epochs=1.csv")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"max_epochs": 7}, "Unknown argument 'max_epochs'. In trainctl, use for example: max_duration=10ep"),
        ({"max_time": datetime.timedelta(minutes=90)}, "time_limit=2h"),
        ({"precision": "bf16-mixed"}, "precision=amp_bf16"),
        ({"profiler": object()}, "callback=[profiler]"),
        ({"train_dataloader": []}, "'train_data'"),
        ({"logger": False}, "Unknown argument 'logger'. Did you mean 'loggers'?"),
        ({"ckpt_path": "last.ckpt"}, "fit(resume_from=PATH)"),
    ],
)
def test_in_python(given, said):
    assert said in python_message(**given)


def test_python_gets_every_key_at_once_and_syntax_that_works():
    said = python_message(max_epochs=3, gradient_clip_val=0.5, ckpt_path="last.ckpt")
    assert all(f"  {key}  ->  " in said for key in ("max_epochs", "gradient_clip_val", "ckpt_path"))
    trainctl.Trainer(nn.Linear(2, 2), **keywords(said.partition("is an object:")[2]))


@pytest.mark.slow
def test_every_example_is_a_valid_job():
    examples = {hint.example for table in TABLES.values() for hint in table.values() if "=" in hint.example}
    library = CachingLibrary()
    for example in sorted(examples):
        arguments = shlex.split(example)
        assert command_line_hints(arguments, arguments) == {}
        composed = compose(arguments, library)
        if example == "data=torch_dataset":
            composed.config["data"]["train"] = {"_target_": "torch.utils.data.TensorDataset"}
        validate(composed.config, composed.invented)
    assert len(examples) > 60


def test_a_row_for_one_of_our_keys_matches_no_valid_value():
    hints = typing.get_type_hints(Settings)
    for key in ("accelerator", "precision", "strategy"):
        assert [value for value in typing.get_args(hints[key]) if find_hint(key, value)] == []


@pytest.mark.slow
def test_the_answer_needs_no_torch():
    code = "import sys, trainctl.cli as c; c.main(['fit', 'gpus=2']); c.main(['fit', '--lr=1']); print(*sys.modules)"
    assert "torch" not in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_translated_job_gives_lightnings_weights():
    lightning = pytest.importorskip("lightning")
    generator = torch.Generator().manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(48, 5, generator=generator), torch.arange(48) % 3)
    theirs, ours = nn.Linear(5, 3), nn.Linear(5, 3)
    ours.load_state_dict(theirs.state_dict())
    sgd = functools.partial(torch.optim.SGD, lr=0.5, momentum=0.9)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self.parameters())

    module, given = Module(), {"max_steps": 9, "accumulate_grad_batches": 3, "gradient_clip_val": 0.2}
    module.net = theirs
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, **given)
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=4))

    options = {"max_duration": "9ba", "batch_size": 12, "microbatch_size": 4, "grad_clip": {"threshold": 0.2}}
    options |= {"optimizer": sgd, "scheduler": trainctl.optim.ConstantSchedule(), "loader": {"shuffle": False}}
    trainctl.Trainer(ours, data, accelerator="cpu", **options).fit()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
