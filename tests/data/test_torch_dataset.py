from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch.utils.data import TensorDataset

from tests.data.making import QUICK, batch_of, class_folders, ready
from tests.support import runs
from tests.support.commands import cli, refused
from trainctl.data import TorchDataset
from trainctl.utils.errors import InputError


def tensors(labels):
    return TensorDataset(torch.arange(4.0 * len(labels)).view(-1, 4), torch.tensor(labels))


def test_a_torchvision_dataset_gives_its_classes_and_pixels():
    source = torchvision.datasets.ImageFolder(class_folders("photos", 2))
    data = ready(TorchDataset(source))
    assert (data.info.classes, data.info.input_shape, data.info.in_channels) == (source.classes, [3, 10, 12], 3)
    assert torch.equal(batch_of(data, "train")[0][0], torchvision.transforms.functional.to_tensor(source[0][0]))
    assert data.info.extra["class_counts"] == [2, 2, 2]
    with pytest.raises(InputError, match="labels would be shifted"):
        ready(TorchDataset(source, torchvision.datasets.ImageFolder(class_folders("reds", 1, ["red"]))))


def test_arrays_and_named_labels():
    data = ready(TorchDataset([(np.ones(2), "no"), (np.ones(2), "yes")], classes=["yes", "no"]))
    inputs, labels = batch_of(data, "train")
    assert (inputs.dtype, labels.tolist()) == (torch.float32, [1, 0])
    assert data.info.preprocessing == {"type": "tensor", "dtype": "float32"}
    with pytest.raises(InputError, match="'maybe', which is not a class"):
        data.collate([(np.ones(2), "maybe")])


def test_named_and_held_out_splits():
    assert list(ready(TorchDataset(tensors([0, 1]), {"a": tensors([0])}, tensors([1]))).datasets) == [
        *("train", "val_a", "test")
    ]
    data = ready(TorchDataset(tensors([0, 4] * 10), val_fraction=0.25))
    assert (data.info.sizes, data.count_classes()) == ({"train": 15, "val": 5}, 5)
    assert not set(data.datasets["train"].indices) & set(data.datasets["val"].indices)


@pytest.mark.parametrize(
    ("labels", "kind"),
    [([0, 1], None), ([0.0, 1.0], None), ([0.5, 2.0], "number"), ([[1.0, 1.0], [0, 1]], "multi"), ([[0.3, 0.7]], None)],
)
def test_labels_that_cannot_be_classes_are_recognised(labels, kind):
    assert ready(TorchDataset(tensors(labels))).info.extra.get("label_type") == kind


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": tensors([1, 2]), "classes": ["a", "b"]}, "has the label 2"),
        ({"train": tensors([])}, "is empty"),
        ({"train": "path"}, "needs the _target_"),
        ({"train": tensors([0, 1]), "label_type": "multi"}, "a 0 or a 1 for each class"),
    ],
)
def test_faults_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ready(TorchDataset(**arguments))


OWN_CODE = """
import torch

def labelled(task):
    inputs = torch.randn(32, 4)
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1) if task == "regression" else (inputs > 0).float())

def linear(num_classes):
    return torch.nn.Linear(4, num_classes)
"""


@pytest.mark.parametrize(("task", "outputs"), [("regression", 1), ("multilabel", 4)])
def test_the_labels_size_the_model_and_choose_the_task(task, outputs):
    Path("own.py").write_text(OWN_CODE)
    job = ["fit", "data=torch_dataset", "data.train._target_=own.labelled", f"data.train.task={task}", *QUICK]
    assert f"Use task={task}" in refused(*job, "model._target_=own.linear")
    cli(*job, "model._target_=own.linear", f"task={task}", "output_dir=run")
    assert runs.tensors("run")["weight"].shape == (outputs, 4)
