"""A user's own datasets, data modules and tasks get `predict`, `export` and MixUp."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import trainctl
from tests.support import runs, toys
from tests.support.commands import SGD, cli, job, refused

CODE = """
import torch, torch.nn.functional as F, toys, trainctl
from torch import nn

def named(size=40, seed=0):
    return [({"left": x[:2], "right": x[2:]}, y) for x, y in toys.points(size, seed)]

def paired(size=40, seed=0):
    return [((x[:2], x[2:]), y) for x, y in toys.points(size, seed)]

def records(size=40, seed=0):
    return [{"x": x, "y": y, "id": f"row {index}"} for index, (x, y) in enumerate(toys.points(size, seed))]

def uneven(size=40, seed=0):
    return [(x.repeat(2 + index % 5, 1), y) for index, (x, y) in enumerate(toys.points(size, seed))]

def pad(samples, value=0.0):
    return nn.utils.rnn.pad_sequence([x for x, _ in samples], True, value), torch.stack([y for _, y in samples])

class Joined(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
    def forward(self, left, right=None):
        return super().forward(torch.cat(left if right is None else (left, right), 1))

class Pooled(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
    def forward(self, inputs):
        return super().forward(inputs.amax(1))

class Module(trainctl.DataModule):
    def setup(self, seed, trained=None):
        self.datasets = {"train": toys.points(), "val": toys.points(21, 1)}
        self.info = trainctl.DataInfo()

class TwoHeads(trainctl.Task):
    def forward(self, batch):
        logits = self.model(batch[0])
        return {"logits": logits, "size": logits.norm(dim=1)}
    def loss(self, outputs, batch):
        return trainctl.Loss(F.cross_entropy(outputs["logits"], batch[1], reduction="sum"), len(batch[1]))

class Records(trainctl.Task):
    def forward(self, batch):
        return self.model(batch["x"])
    def loss(self, outputs, batch):
        return trainctl.Loss(F.cross_entropy(outputs, batch["y"], reduction="sum"), len(outputs))

class Mixable(trainctl.Task):
    def forward(self, batch):
        return self.model(batch[0])
    def loss(self, outputs, batch):
        return trainctl.Loss(F.cross_entropy(outputs, batch[1], reduction="sum"), len(outputs))
    def soft_targets(self, targets):
        return targets if targets.ndim == 2 else F.one_hot(targets, 3).float()

class OnlyLoss(trainctl.Task):
    def forward(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1], reduction="sum")
    def loss(self, outputs, batch):
        return trainctl.Loss(outputs, len(batch[1]))

class Answers(OnlyLoss):
    def answer(self, inputs, top_k=1):
        return [{"prediction": f"class {index}"} for index in self.model(inputs).argmax(1).tolist()]
"""
JOBS = {
    "dict": ("named", ["model._target_=own.Joined"], ["left", "right"], ["logits"]),
    "tuple": ("paired", ["model._target_=own.Joined"], ["input_0", "input_1"], ["logits"]),
    "dict batch": ("records", ["task._target_=own.Records"], ["x"], ["output"]),
    "collate": ("uneven", ["model._target_=own.Pooled", "data.collate._target_=own.pad"], ["input"], ["logits"]),
    "dict outputs": (None, ["task._target_=own.TwoHeads"], ["input"], ["logits", "size"]),
    "data module": (None, ["data._target_=own.Module"], ["input"], ["logits"]),
}


@pytest.fixture(autouse=True)
def own(project):
    (project / "own.py").write_text(CODE)


def fit(dataset, extra):
    sources = [f"data.{split}._target_=own.{dataset}" for split in ("train", "val")] if dataset else []
    overrides = [each for each in job() if not (each.startswith("data") and "data._target_=own.Module" in extra)]
    return cli("fit", *overrides, *sources, *extra, "max_duration=1ep", "output_dir=run")


def predicted(*arguments):
    return [json.loads(line) for line in cli("predict", "run", *arguments, "--format", "jsonl").out.splitlines()]


@pytest.mark.parametrize("form", ["torchscript", pytest.param("onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", JOBS)
def test_it_exports_from_the_checkpoint_alone_with_its_names(name, form):
    dataset, extra, inputs, outputs = JOBS[name]
    if form == "onnx":
        onnxruntime = pytest.importorskip("onnxruntime")
    fit(dataset, extra)
    assert "Checked" in cli("export", "run", "--format", form, "--output", "model").err
    described = json.loads(Path("model.json").read_text())
    assert [each["name"] for each in described["inputs"]] == inputs
    assert [each["name"] for each in described["outputs"]] == outputs
    if name == "collate":
        assert described["inputs"][0]["shape"] == ["batch", "sequence", 6]
    if form == "onnx":
        session = onnxruntime.InferenceSession("model")
        assert [each.name for each in (*session.get_inputs(), *session.get_outputs())] == [*inputs, *outputs]


@pytest.mark.parametrize("name", JOBS)
def test_every_command_that_is_offered_works(name):
    dataset, extra, *_ = JOBS[name]
    offered = fit(dataset, extra).out
    assert "trainctl serve" not in offered and "trainctl eval run" in offered
    takes_arrays = name in ("dict outputs", "data module")
    assert ("predict run INPUT" in offered, "predict run --split val" in offered) == (takes_arrays, not takes_arrays)
    rows = predicted("--split", "val")
    assert [row["input"] for row in rows] == list(range(21))
    if takes_arrays:
        np.save("val.npy", toys.points(21, 1).tensors[0])
        assert [row | {"input": 0} for row in predicted("val.npy")] == [row | {"input": 0} for row in rows]


def test_a_splits_rows_are_the_models_outputs_under_their_own_names():
    fit(None, ["task._target_=own.TwoHeads"])
    logits = trainctl.load("run").model(toys.points(21, 1).tensors[0]).detach()
    rows = predicted("--split", "val", "--batch-size", 5)
    torch.testing.assert_close(torch.tensor([row["logits"] for row in rows]), logits)
    torch.testing.assert_close(torch.tensor([row["size"] for row in rows]), logits.norm(dim=1))
    assert "no split 'test'" in refused("predict", "run", "--split", "test")
    assert "no other inputs" in refused("predict", "run", "--split", "val", "own.py")


def test_nothing_is_offered_that_would_fail():
    offered = cli("fit", *job(), "task._target_=own.OnlyLoss", "max_duration=1ba").out
    assert "trainctl eval" in offered and "predict" not in offered
    assert "trainctl eval" not in cli("fit", *job(val=0), "max_duration=1ba").out


def test_a_checkpoint_holds_shapes_and_no_sample():
    fit(*JOBS["collate"][:2])
    spec = trainctl.load("run").info.batch_spec
    inputs, labels = {"dtype": "float32", "shape": ["batch", "sequence", 6]}, {"dtype": "int64", "shape": ["batch"]}
    assert spec["batch"] == {"tuple": [inputs, labels]}
    assert 2 <= spec["sizes"]["sequence"][0] < spec["sizes"]["sequence"][1] <= 6


def test_a_collate_function_gets_the_keys_beside_it_and_any_split_gives_the_same_update():
    padded = [*JOBS["collate"][1], *SGD, "+data.collate.value=-100"]
    fit("uneven", padded)
    Path("run").rename("whole")
    fit("uneven", [*padded, "microbatch_size=3"])
    runs.assert_close(runs.tensors("run"), runs.tensors("whole"), 1e-6)
    Path("run").rename("split")
    fit("uneven", [*JOBS["collate"][1], *SGD])
    assert runs.column("run", "train/loss") != runs.column("whole", "train/loss")


def test_a_convolutional_task_with_its_own_answer_predicts():
    for number in range(12):
        Path(f"photos/{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (20 * number, 0, 0)).save(f"photos/{number % 3}/{number}.png")
    photos = ["data=image_folder", "data.root=photos", "model._target_=toys.convnet", "max_duration=1ba"]
    cli("fit", *photos, "task._target_=own.Answers", "output_dir=run")
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", "photos/0").out)))
    assert len(rows) == 4 and all(row["prediction"].startswith("class ") for row in rows)


def test_a_task_with_soft_targets_trains_with_mixup_as_classification_does():
    mixed = [*job(), *SGD, "+algorithm=[mixup,label_smoothing]"]
    cli("fit", *mixed, "task._target_=own.Mixable", "output_dir=own")
    cli("fit", *mixed, "output_dir=bundled")
    runs.assert_close(runs.tensors("own"), runs.tensors("bundled"), 1e-6)
    assert "soft_targets()" in refused("fit", *mixed, "task._target_=own.TwoHeads")
