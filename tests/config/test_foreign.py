"""Another trainer's key is refused with our spelling of it, however it is typed, and that spelling works."""

import ast
import datetime
import functools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import trainctl
from tests.support.commands import cli, job, refused
from trainctl.config.compose import compose
from trainctl.config.foreign.table import KEYS
from trainctl.config.foreign.translate import advise
from trainctl.config.foreign.wording import spelled
from trainctl.config.validate import validate
from trainctl.sweeps.axes import grid
from trainctl.sweeps.plan import RememberingLibrary, read_request

ODD = [
    *(True, False, 0, 1, -1, -7, 0.5, 1.0, 2.5, 1e-9, 1e30, 10**400, float("nan"), float("inf")),
    *("", "auto", "inf", "0,1", "1ep", "1.10", "null", "a b,'c'\"d\"=é", "00:00:00:00", "x:y:z:w", "${seed}", "\\"),
    *([], [0, 0], [1, 3], [[1]], {}, {"mode": 3}, {"hours": "x"}, {"days": 10**12}),
]


def suggestion(message):
    return re.search(r"(?:that is|An example): (.*)", message)[1]


def keywords(code):
    import trainctl.algorithms
    import trainctl.callbacks
    import trainctl.loggers
    import trainctl.optim

    return eval(f"dict({code})", {"trainctl": trainctl, "torch": torch, "functools": functools})


def python_message(**given):
    with pytest.raises(trainctl.InputError) as raised:
        trainctl.Trainer(nn.Linear(2, 2), **given)
    return str(raised.value)


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("max_epochs=7", "max_duration=7ep"),
        ("+max_epochs=7", "max_duration=7ep"),
        ("++trainer.max_epochs=7", "max_duration=7ep"),
        ("max-epochs=7", "max_duration=7ep"),
        ("--max_epochs 7", "max_duration=7ep"),
        ("seed=1 --max-epochs=7 name=a", "max_duration=7ep"),
        ("--trainer.max_epochs 7", "max_duration=7ep"),
        ("--cfg job num_train_epochs=2.5", "max_duration=2.5ep"),
        ("max_time=01:02:30:00", "max_duration=26h30min"),
        ("gpus=2", "devices=2"),
        ("gpus=0,1", "'devices=[0,1]'"),
        ("--gpus -1", "devices=auto"),
        ("--fast_dev_run seed=1", "debug.fast_dev_run=true"),
        ("--batch-size 3", "batch_size=3"),
        ("trainer.devices=2", "devices=2"),
        ("gradient_clip_val=0", "grad_clip.threshold=null"),
        ("val_check_interval=1", "eval_interval=1ba"),
        ("val_check_interval=1.0", "eval_interval=1ep"),
        ("warmup_steps=0.1", "scheduler.warmup=0.1dur"),
        ("accumulate_grad_batches=4 batch_size=10 devices=3 num_nodes=2", "batch_size=240 microbatch_size=10"),
        ("accumulate_grad_batches=2 +recipe=finetune_images", "batch_size=64 microbatch_size=32"),
        ("precision=16", "precision=amp_fp16"),
        ("accelerator=gpu", "accelerator=cuda"),
        ("strategy=deepspeed_stage_3", "strategy=fsdp"),
        ("monitor=val_acc", "monitor.metric=val/accuracy"),
        ("data.batch_size=32", "batch_size=32"),
        ("model.lr=0.1", "optimizer.lr=0.1"),
    ],
)
def test_the_users_value_is_carried_over(typed, ours):
    assert suggestion(refused("fit", *typed.split())) == ours
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("tpu_cores=8", "Only CPUs, CUDA"),
        ("max_steps=-1", "Leave it out"),
        ("max_epochs=-1", "That value has no counterpart"),
        ("precision=64", "must be auto or fp32"),
        ("--max_duration 3", "'3' needs a unit"),
        ("trainer=gpu", "at the top level"),
        ("trainer.devics=2", "Did you mean 'devices'"),
    ],
)
def test_what_cannot_be_carried_over_is_said(typed, said):
    assert said in refused("fit", *typed.split())


def test_a_pasted_command_is_answered_at_once():
    said = refused(
        "fit", *shlex.split("--max_epochs 3 --gpus 2 --batch_size 8 --accumulate_grad_batches=4 --amp_level O2")
    )
    assert [line.partition("#")[0].split() for line in said.splitlines()[1:4]] == [
        ["--max_epochs", "->", "max_duration=3ep"],
        ["--gpus", "->", "devices=2"],
        ["--batch_size,", "--accumulate_grad_batches", "->", "batch_size=64", "microbatch_size=8"],
    ]
    assert "--amp_level  ->  Mixed precision is torch's own" in said


@pytest.mark.parametrize("typed", ["save_folder=s3://me:hunter2@bucket", "--output_dir=s3://bucket?key=hunter2"])
def test_a_password_is_not_printed(typed):
    assert "hunter2" not in refused("fit", typed)


def test_in_a_recipe(project):
    (project / "mine.yaml").write_text("trainer:\n  _target_: lightning.Trainer\n  max_epochs: 3\n  gpus: [1, 2]\n")
    said = refused("check", "+recipe=mine.yaml")
    assert "trainer.max_epochs  ->  max_duration=3ep" in said
    assert "trainer.gpus  ->  'devices=[1,2]'" in said
    (project / "mine.yaml").write_text("grad_clip.threshold: 1\n")
    assert "under 'grad_clip:'" in refused("check", "+recipe=mine.yaml")


def test_the_users_own_names_are_left_alone(project):
    (project / "own.py").write_text("import toys\ndef net(lr, epochs):\n    return toys.mlp()\n")
    (project / "configs/gpus").mkdir(parents=True)
    (project / "configs/gpus/none.yaml").write_text("# @package _global_\naccelerator: cpu\n")
    cli("check", *job(), "model._target_=own.net", "model.lr=1", "model.epochs=2", "+gpus=none")
    (project / "configs/gpus/one.yaml").write_text("# @package _global_\ndevices: 1\n")
    assert "seed: 0" in cli("fit", "--cfg", "job", "+gpus=one").out
    assert "'seed' must be" in refused("fit", "-m", "+gpus=none,one", "seed=x")


def test_in_a_sweep():
    ours = shlex.split(suggestion(refused("fit", "-m", "accumulate_grad_batches=1,2,4", "batch_size=8")))
    request = read_request(ours)
    trials = [request.plan.trial(point).config for point in grid(request.plan.axes, request.settings["paired"])]
    assert [(each["batch_size"], each["microbatch_size"]) for each in trials] == [(8, None), (16, 8), (32, 8)]

    assert suggestion(refused("fit", "-m", "max_steps=range(10,30,10)")) == "max_duration=10ba,20ba"
    assert suggestion(refused("tune", "lr=interval(0.1,1.0)")) == "'optimizer.lr=interval(0.1,1.0)'"


def test_with_a_run():
    cli("fit", *job(), "max_duration=1ba", "output_dir=run", "logger=[]")
    for typed in (["max_epochs=3"], ["--max_epochs", "3"]):
        assert suggestion(refused("resume", "run", *typed)) == "max_duration=3ep"
    Path("run/config.yaml").write_text((stored := Path("run/config.yaml").read_text()) + "max_steps: 9\n")
    assert suggestion(refused("resume", "run")) == "max_duration=9ba"
    Path("run/config.yaml").write_text(stored)
    assert suggestion(refused("resume", "run", "accumulate_grad_batches=2")) == "batch_size=32 microbatch_size=16"
    assert suggestion(refused("eval", "run", "per_device_eval_batch_size=5")) == "eval_batch_size=5"
    Path("run").rename("lr=0.1")
    cli("eval", "lr=0.1", "--output", "epochs=1.csv")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"max_epochs": 7}, 'max_duration="7ep"'),
        ({"max_time": datetime.timedelta(minutes=90)}, 'max_duration="1h30min"'),
        ({"gradient_clip_val": 0.5}, 'grad_clip={"threshold": 0.5}'),
        ({"gpus": (0, 1)}, "devices=[0, 1]"),
        ({"precision": "bf16-mixed"}, 'precision="amp_bf16"'),
        ({"warmup_steps": 9}, 'scheduler=trainctl.optim.CosineSchedule(warmup="9ba")'),
        ({"profiler": object()}, "callbacks=[trainctl.callbacks.Profiler()]"),
        ({"train_dataloader": []}, "'train_data'"),
        ({"ckpt_path": "last.ckpt"}, "fit(resume_from=PATH)"),
    ],
)
def test_in_python(given, said):
    assert said in python_message(**given)


@pytest.mark.parametrize("values", [[], pytest.param(ODD, marks=pytest.mark.slow)], ids=["examples", "odd values"])
def test_every_suggestion_is_a_valid_job(values):
    found = [advise(key, value, {key: value}) for key, rule in KEYS.items() for value in values or [rule.example]]
    assert values or all(advice.carried for advice in found)
    library, suggested = RememberingLibrary(), {spelled(advice.ours) for advice in found if advice.ours}
    for line in suggested:
        composed = compose(["max_duration=1hr", "grad_clip.threshold=1", *shlex.split(line)], library)
        validate(composed.config, composed.invented)
    assert len(suggested) > 60


def test_every_suggestion_works_in_python():
    suggested = [advise(key, rule.example, {}).ours for key, rule in KEYS.items()]
    for code in {spelled(ours, python=True) for ours in suggested if ours}:
        assert not any(keyword.arg in KEYS for keyword in ast.parse(f"f({code})").body[0].value.keywords)
        trainctl.Trainer(nn.Linear(2, 2), **keywords(code))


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

    lines = python_message(batch_size=4, **given).splitlines()[1:]
    options = keywords(", ".join(line.partition("->")[2].partition("#")[0] for line in lines))
    options |= {"optimizer": sgd, "scheduler": trainctl.optim.ConstantSchedule(), "loader": {"shuffle": False}}
    trainctl.Trainer(ours, data, accelerator="cpu", **options).fit()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
