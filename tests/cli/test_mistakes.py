"""A mistake ends with status 2 and a few lines, before any data is read."""

from pathlib import Path

import pytest

from tests.support.commands import cli, job, refused


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("max_duratoin=1ep", "Unknown key 'max_duratoin'. Did you mean 'max_duration'"),
        ("+max_duratoin=1ep", "Did you mean 'max_duration'"),
        ("++batchsize=3", "Did you mean 'batch_size'"),
        ("lr=0.1", "optimizer.lr=0.001"),
        ("betas=[0.9,0.9]", "Did you mean 'optimizer.betas'"),
        ("checkpoint.kep=1", "Unknown key 'checkpoint.kep'. Did you mean 'checkpoint.keep'"),
        ("+gradclip.threshold=1", "Did you mean 'grad_clip'"),
        ("optimizer.lrr=1", "'optimizer.lrr': torch.optim.AdamW does not take it. Did you mean 'optimizer.lr'"),
        ("+optimizer.momentum=0.9", "'optimizer.momentum': torch.optim.AdamW does not take it"),
        ("optimizer=sgd ++optimizer.momentun=0.9", "Did you mean 'optimizer.momentum'"),
        ("+model.widht=3", "Did you mean 'model.width'"),
        ("+data.augment.flp=true", "Did you mean 'data.augment.flip'"),
        ("+algorithm=[mixup] algorithm.mixup.alfa=1", "Did you mean 'algorithm.mixup.alpha'"),
        ("+algorithm=[mixup] algorithm.mixpu.alpha=1", "Did you mean 'algorithm.mixup'"),
        ("algorithm.mixup.alpha=1", "Add it with '+algorithm=[mixup]'"),
        ("~algorithm.mixup", "Cannot remove 'algorithm.mixup'"),
        ("batch_size.x=1", "single value"),
        ("batch_size=big", "'batch_size' must be a whole number, not 'big'"),
        ("batch_size=0", "'batch_size' must be at least 1"),
        ("batch_size=1.5", "'batch_size' must be a whole number"),
        ("batch_size=true", "'batch_size' must be a whole number"),
        ("seed=null", "'seed' must be a whole number, not null"),
        ("optimizer.lr=fast", "'optimizer.lr' must be a number, not 'fast'"),
        ("optimizer.lr=null", "'optimizer.lr' must be a number"),
        ("optimizer.lr=-1", "optimizer"),
        ("optimizer.betas=[0.9]", "'optimizer.betas' must have 2 items"),
        ("model.dropout=2", "'model.dropout' must be at least 0 and at most 1"),
        ("compile=ture", "Did you mean 'true'"),
        ("precision=bf16", "precision=amp_bf16"),
        ("microbatch_size=atuo", "Did you mean 'auto'"),
        ("max_duration=90", "'max_duration': '90' needs a unit. Did you mean '90ep'"),
        ("scheduler.warmup=100", "'scheduler.warmup': '100' needs a unit"),
        ("checkpoint.interval=0ba", "'checkpoint.interval' must be more than 0ba"),
        ("max_duration=1dur", "cannot be in dur"),
        ("min_duration=20ep", "longer than 'max_duration'"),
        ("optimizer=adamww", "Unknown optimizer 'adamww'. Did you mean 'adamw'"),
        ("+recipe=cifar10_resnet", "Did you mean 'cifar10_resnet50'"),
        ("+recipie=quickstart", "Did you mean 'recipe'"),
        ("+algorithm=[mixupp]", "Unknown algorithm 'mixupp'. Did you mean 'mixup'"),
        ("+algorithm=[mixup", "no closing bracket"),
        ("model=mobilenet_v3_smal", "Did you mean 'mobilenet_v3_small'"),
        ("model=torchvision model.name=resnet5", "Did you mean 'resnet50'"),
        ("scheduler=null", "scheduler=constant"),
        ("model._target_=toys.mpl", "Did you mean 'toys.mlp'"),
        ("model._target_=toy.mlp", "Did you mean 'toys'"),
        ("model._target_=mlp", "dotted name"),
        ("data=torch_dataset", "'data.train' is required"),
        ("data=torch_dataset data.train._target_=toys.points data.train.sze=1", "Did you mean 'data.train.size'"),
        ("seed=0,1", "Add -m"),
        ("quickstart", "not of the form key=value"),
        ("--multirn", "Did you mean '--multirun'"),
        ("--hidden-size=3", "hidden_size=VALUE"),
        ("hydra.run.dir=x", "Did you mean 'output_dir'"),
    ],
)
def test_mistakes(monkeypatch, typed, message):
    monkeypatch.setattr("trainctl.data.datasets.fashion_mnist._read_idx", lambda path: pytest.fail("data was read"))
    said = refused("fit", *typed.split())
    assert message in said
    assert said.count("\n") <= 3
    assert not list(Path().glob("runs/*/*"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_duratoin: 1ep", "Did you mean 'max_duration'"),
        ("optimizer:\n  weight_decey: 0", "Did you mean 'optimizer.weight_decay'"),
        ("loader:\n  workers: 2", "Did you mean 'loader.num_workers'"),
        ("eval_interval: 5", "needs a unit"),
        ("checkpoint: 5", "'checkpoint' must be a group of keys"),
    ],
)
def test_mistakes_in_a_file(project, text, message):
    (project / "recipes").mkdir()
    (project / "recipes/mine.yaml").write_text(text)
    assert message in refused("check", "+recipe=mine")


def test_a_target_with_kwargs_takes_a_new_key_only_with_a_plus(project):
    (project / "open.py").write_text("import toys\ndef net(**options):\n    return toys.mlp(**options)\n")
    assert "type +model.hidden" in refused("fit", *job(), "model._target_=open.net", "model.hidden=5")
    assert "53 parameters" in cli("fit", *job(), "model._target_=open.net", "+model.hidden=5").err


def test_the_users_own_errors_keep_their_traceback(project):
    (project / "broken.py").write_text("import not_installed_anywhere\n")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        cli("fit", "model._target_=broken.Net")


def test_an_unknown_command():
    assert "Did you mean 'resume'" in refused("resum")
    assert "trainctl fit" in refused("max_duration=1ep")
