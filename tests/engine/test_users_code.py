"""Habits of ordinary PyTorch code that the engine's defaults must not trip over."""

import pytest
import torch

from tests.support import runs, toys
from tests.support.commands import callback, cli, job
from trainctl.config.targets import check

MINE = """
import os, time, torch, torchmetrics, toys, trainctl
from torch import nn

class Lazy(torch.utils.data.Dataset):
    '''Opens its file at the first read, so that each worker gets its own.'''
    def __init__(self, size, seed=0):
        self.size, self.file = size, None
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        if self.file is None:
            self.file, self.opener = open("toys.py", "rb"), os.getpid()
        assert self.opener == os.getpid(), "a file of the parent's"
        return torch.full((6,), float(index)), index % 3

class StopsOnLog(trainctl.Callback):
    def on_log(self, state, metrics):
        state.request_stop("enough")

class Squares(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("items", [], dist_reduce_fx=None)
    def update(self, scores, labels):
        self.items.append(labels.float().square())
    def compute(self):
        return torch.cat(self.items).sum()

class Measured(toys.Tokens):
    def metrics(self):
        accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        collection = torchmetrics.MetricCollection({"squares": Squares()})
        return {"wrapped": torchmetrics.MinMaxMetric(accuracy), "all": collection}
    def measure(self, outputs, batch, metrics):
        for metric in metrics.values():
            metric.update(outputs, batch[1])

class Dice(trainctl.Task):
    def forward(self, batch):
        return self.model(batch[0])
    def loss(self, outputs, batch):
        return trainctl.Loss(outputs.sigmoid().view(-1).sum(), len(outputs))

class Rooted(toys.Tokens):
    def loss(self, outputs, batch):
        return trainctl.Loss((outputs * 0).sqrt().sum(), len(outputs))

class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.spare = toys.mlp(), nn.Linear(3, 3)
    def forward(self, inputs):
        return self.net(inputs) if len(inputs) == 3 else self.spare(self.net(inputs))

def named(architecture="wide", source: str | os.PathLike = "."):
    assert architecture == "wide"
    return toys.mlp()
"""


@pytest.fixture(autouse=True)
def mine(project, monkeypatch):
    (project / "mine.py").write_text(MINE)
    monkeypatch.syspath_prepend(project)


def test_a_file_that_a_dataset_opens_lazily_is_not_inherited_by_workers():
    cli("fit", *job(val=0), "data.train._target_=mine.Lazy", "loader.num_workers=2", "output_dir=run")
    assert runs.summary("run")["step"] == 6


def test_a_stop_from_on_log_still_ends_in_an_evaluation():
    cli("fit", *job(), *callback("stop", "mine.StopsOnLog"), "output_dir=run")
    assert (runs.summary("run")["stop_reason"], runs.summary("run")["best"]["step"]) == ("enough", 2)


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_wrapped_collected_and_listed_metrics(devices):
    cli("fit", *job(val=9), "task._target_=mine.Measured", "eval_batch_size=4", f"devices={devices}", "output_dir=run")
    model, (inputs, labels), metrics = toys.mlp(), toys.points(9, seed=1).tensors, runs.summary("run")["metrics"]
    model.load_state_dict(runs.tensors("run"))
    assert metrics["val/all_squares"] == labels.square().sum()
    assert metrics["val/wrapped_raw"] == pytest.approx((model(inputs).argmax(1) == labels).float().mean().item())


def test_a_loss_that_calls_view_runs_without_channels_last():
    conv = ["model._target_=torch.nn.Conv2d", "model.out_channels=2", "model.kernel_size=3"]
    assert (
        "without the faster channels-last" in cli("fit", *job("pictures", None), *conv, "task._target_=mine.Dice").err
    )


def test_fp16_does_not_skip_for_ever():
    rooted = [*job(), "task._target_=mine.Rooted", "precision=amp_fp16", "max_duration=50ba"]
    assert "not finite at any loss scale" in cli("fit", *rooted, status=1).err


@pytest.mark.slow
def test_a_parameter_that_only_the_last_microbatch_leaves_out_is_named():
    branching = [
        *job(model=None),
        "model._target_=mine.Branching",
        "microbatch_size=5",
        "devices=2",
        "max_duration=1ba",
    ]
    assert "spare.weight got no gradient" in cli("fit", *branching, status=1).err


def test_a_models_own_arguments_are_left_alone(project):
    cli("fit", *job(model=None), "model._target_=mine.named", "output_dir=run")
    assert isinstance(runs.tensors("run")["0.weight"], torch.Tensor)
    for given, stored in (("bert-base-uncased", "bert-base-uncased"), ("toys.py", str(project / "toys.py"))):
        check(node := {"_target_": "mine.named", "source": given}, "model")
        assert node["source"] == stored
