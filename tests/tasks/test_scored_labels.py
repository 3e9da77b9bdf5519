"""Which labels count, and for how much."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import TensorDataset

import trainctl
from tests.support import runs
from tests.support.commands import cli
from trainctl.algorithms import CutMix, LabelSmoothing, MixUp
from trainctl.optim import ConstantSchedule
from trainctl.tasks import Classification, MultiLabel

QUIET = {"accelerator": "cpu", "display": "none", "loggers": []}


class Holder(nn.Module):
    def __init__(self, ignore_index):
        super().__init__()
        self.inner = nn.CrossEntropyLoss(ignore_index=ignore_index)

    def forward(self, logits, targets):
        return self.inner(logits, targets)


@pytest.mark.parametrize(
    ("ignored", "loss"),
    [
        (0, nn.CrossEntropyLoss(ignore_index=0)),
        (255, nn.CrossEntropyLoss(ignore_index=255)),
        (0, partial(F.cross_entropy, ignore_index=0)),
        (0, Holder(0)),
        (255, lambda logits, targets: F.cross_entropy(logits, targets, ignore_index=255)),
    ],
)
def test_a_perfect_model_scores_1_whatever_it_says_of_ignored_labels(ignored, loss):
    classes = torch.arange(40).view(10, 4) % 2 + 1
    targets = classes.masked_fill(torch.arange(4) < 2, ignored)
    metrics = {
        "f1": "f1",
        "plain": torchmetrics.Accuracy("multiclass", num_classes=3),
        "own_index": torchmetrics.Accuracy("multiclass", num_classes=3, ignore_index=ignored),
    }
    data = TensorDataset(F.one_hot(classes, 3).transpose(1, 2).float(), targets)
    scores = trainctl.Trainer(Classification(nn.Identity(), loss, metrics), eval_data=data, **QUIET).evaluate()
    assert [scores[f"val/{name}"] for name in ("accuracy", "f1", "plain", "own_index")] == [1, 1, 1, 1]


HALF_IGNORED = """
import torch

def data():
    labels = torch.arange(40) % 4
    return torch.utils.data.TensorDataset(9 * torch.eye(4)[labels.clamp(min=1)], labels)

def model():
    layer = torch.nn.Linear(4, 4, bias=False)
    torch.nn.init.eye_(layer.weight)
    return layer
"""


def test_the_confusion_matrix_leaves_ignored_labels_out(project):
    (project / "half.py").write_text(HALF_IGNORED)
    loss = ["+task.loss._target_=torch.nn.CrossEntropyLoss", "+task.loss.ignore_index=0"]
    data = ["data=torch_dataset", "data.train._target_=half.data", "data.val._target_=half.data"]
    cli("fit", *data, "model._target_=half.model", *loss, "max_duration=1ba", "output_dir=run")
    assert runs.summary("run")["metrics"]["val/accuracy"] == 1
    cli("eval", "run", "--output", "classes.jsonl")
    rows = [json.loads(line) for line in (project / "classes.jsonl").read_text().splitlines()]
    assert [row["samples"] for row in rows if row["samples"]] == [10, 10, 10]


def one_step(task, inputs, targets, algorithms):
    optimizer, options = partial(torch.optim.SGD, lr=1), {"max_duration": "1ba", "batch_size": len(inputs)}
    data, schedule = TensorDataset(inputs, targets), ConstantSchedule()
    trainer = trainctl.Trainer(task, data, optimizer=optimizer, scheduler=schedule, algorithms=algorithms, **QUIET)
    return trainer.fit(**options)["metrics"]["train/loss"]


def linear():
    torch.manual_seed(0)
    return nn.Linear(5, 3)


def test_smoothing_weighs_a_sample_by_its_own_class():
    inputs, labels, weights = torch.randn(12, 5), torch.tensor([0] * 9 + [1, 1, 2]), torch.tensor([0.5, 3.0, 40.0])
    each = F.cross_entropy(linear()(inputs), labels, label_smoothing=0.2, reduction="none") * weights[labels]
    task = Classification(linear(), class_weights=weights.tolist())
    assert one_step(task, inputs, labels, [LabelSmoothing(0.2)]) == pytest.approx(
        (each.sum() / weights[labels].sum()).item()
    )
    task = Classification(linear(), nn.CrossEntropyLoss(weights))
    assert one_step(task, inputs, labels, [LabelSmoothing(0.2)]) == pytest.approx(each.mean().item())


def test_smoothing_weighs_each_of_several_labels_by_its_own_answer():
    inputs, labels, weights = torch.randn(12, 5), (torch.rand(12, 3) < 0.3).float(), torch.tensor([2.0, 9.0, 40.0])
    each = F.binary_cross_entropy_with_logits(linear()(inputs), 0.8 * labels + 0.1, reduction="none")
    expected = (each * torch.where(labels > 0, weights, 1)).mean().item()
    task = MultiLabel(linear(), class_weights=weights.tolist())
    assert one_step(task, inputs, labels, [LabelSmoothing(0.2)]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "algorithms", [[LabelSmoothing()], [MixUp()], [CutMix()], [MixUp(), CutMix(), LabelSmoothing()]]
)
def test_balanced_weights_do_not_make_everything_the_rare_class(algorithms):
    labels = (torch.arange(1000) % 100 == 0).long()
    images = torch.randn(1000, 1, 4, 4, generator=torch.Generator().manual_seed(0)) / 4 + labels.view(-1, 1, 1, 1)
    torch.manual_seed(0)
    task = Classification(nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), class_weights="balanced")
    trainer = trainctl.Trainer(task, (images, labels), (images, labels), algorithms=algorithms, **QUIET)
    assert trainer.fit(max_duration="20ep", eval_interval=None)["metrics"]["val/accuracy"] > 0.9
