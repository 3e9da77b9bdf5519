"""Each task's loss, scores and predictions against NumPy and torch, with the split cut into uneven batches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import runs
from tests.support.commands import cli, job, refused
from trainctl.core.info import DataInfo
from trainctl.tasks import Classification, MultiLabel, Regression, Supervised
from trainctl.utils.errors import InputError

RNG = np.random.default_rng(0)
LOGITS = torch.tensor(RNG.normal(size=(23, 3)), dtype=torch.float32)
CLASSES = torch.tensor(RNG.choice(3, 23, p=[0.6, 0.25, 0.15]))
FLAGS = torch.tensor(RNG.random((23, 3)) < 0.4).float()
NAMES = ["a", "b", "c"]


def prepared(kind, info=None, inputs=LOGITS, **options):
    task = kind(nn.Identity(), **options)
    info = info or DataInfo(NAMES, 3)
    task.check_data(info)
    task.setup(info, task((inputs, None)))
    return task


def scored(task, targets, inputs=LOGITS):
    metrics = task.metrics()
    for batch in zip(inputs.split([2, 14, 7]), targets.split([2, 14, 7]), strict=True):
        task.log("loss", *task.loss(task(batch), batch))
        task.measure(task(batch), batch, metrics)
    task.averages.sync(lambda entries: [entries])
    return task.averages.take() | {name: float(metric.compute()) for name, metric in metrics.items()}


def by_hand(predicted, true, scores):
    """Scores by class, from boolean arrays of shape (samples, classes)."""
    hits = (predicted & true).sum(0)
    pairs = [np.mean(each[on][:, None] > each[~on]) for each, on in zip(scores.T, true.T, strict=True)]
    f1 = 2 * hits / (predicted.sum(0) + true.sum(0))
    return {"precision": hits / predicted.sum(0), "recall": hits / true.sum(0), "f1": f1, "auroc": np.array(pairs)}


def test_classification_scores_are_those_of_the_whole_split():
    predicted, true = (np.eye(3, dtype=bool)[each] for each in (LOGITS.argmax(1), CLASSES))
    expected = {name: values.mean() for name, values in by_hand(predicted, true, LOGITS.softmax(1).numpy()).items()}
    expected["balanced_accuracy"] = expected["recall"]
    task = prepared(Classification, metrics=list(expected))
    expected |= {"accuracy": (predicted & true).sum() / 23, "loss": F.cross_entropy(LOGITS, CLASSES).item()}
    assert scored(task, CLASSES) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("given", "weights"),
    [([1, 2, 5], [1, 2, 5]), ({"c": 4}, [1, 1, 4]), ("balanced", [10 / 18, 10 / 9, 10 / 3])],
)
def test_class_weights_give_torchs_weighted_mean(given, weights):
    task = prepared(Classification, DataInfo(NAMES, 3, extra={"class_counts": [6, 3, 1]}), class_weights=given)
    targets = torch.where(torch.arange(23) == 5, -100, CLASSES)
    expected = F.cross_entropy(LOGITS, targets, torch.tensor(weights).float()).item()
    assert scored(task, targets)["loss"] == pytest.approx(expected)
    assert scored(task, F.one_hot(CLASSES).float() * (targets >= 0)[:, None])["loss"] == pytest.approx(expected)
    assert not task.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weights": [1, 2]}, "2 weights, but there are 3"),
        ({"class_weights": {"d": 2}}, "'d', which is not a class"),
        ({"class_weights": "balanced"}, "Give a list"),
        ({"class_weights": [1, 1, 1], "loss": nn.NLLLoss()}, "task.loss"),
        ({"metrics": ["f2"]}, "no short name 'f2'"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        prepared(Classification, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_an_own_loss_of_any_reduction(reduction):
    task = prepared(Classification, loss=nn.CrossEntropyLoss(label_smoothing=0.2, reduction=reduction))
    assert scored(task, CLASSES)["loss"] == pytest.approx(F.cross_entropy(LOGITS, CLASSES, label_smoothing=0.2).item())
    plain = Supervised(nn.Identity(), nn.L1Loss())
    assert scored(plain, FLAGS) == pytest.approx({"loss": F.l1_loss(LOGITS, FLAGS).item()})


def test_classification_predicts_names():
    task, logits = prepared(Classification), torch.tensor([[0.2, 0.1, 0.7]]).log()
    expected = {"prediction": "c", "confidence": 0.7, "prediction_2": "a", "confidence_2": 0.2}
    assert task.predict(logits, 2) == [pytest.approx(expected)]
    assert task.predict(torch.stack([logits, -logits], 2))[0]["prediction"] == ["c", "b"]


def test_multilabel_scores_are_those_of_the_whole_split():
    scores, true = LOGITS.sigmoid().numpy(), FLAGS.bool().numpy()
    predicted = scores > 0.4
    each = by_hand(predicted, true, scores)
    expected = {name: values.mean() for name, values in each.items()}
    expected["f1_weighted"] = np.average(each["f1"], weights=true.sum(0))
    ranked = np.take_along_axis(true, np.argsort(-scores, 0), 0)
    expected["map"] = ((ranked.cumsum(0) / np.arange(1, 24)[:, None] * ranked).sum(0) / true.sum(0)).mean()
    info = DataInfo(NAMES, 3, extra={"class_counts": [5, 2, 1], "counted_samples": 10})
    task = prepared(MultiLabel, info, metrics=list(expected), threshold=0.4, class_weights="balanced")
    expected["f1_micro"] = 2 * (predicted & true).sum() / (predicted.sum() + true.sum())
    expected["exact_match"] = (predicted == true).all(1).mean()
    expected["loss"] = F.binary_cross_entropy_with_logits(LOGITS, FLAGS, pos_weight=torch.tensor([1.0, 4, 9])).item()
    assert scored(task, FLAGS) == pytest.approx(expected)


def test_multilabel_predicts_the_classes_above_the_threshold():
    task, logits = prepared(MultiLabel), torch.tensor([[0.6, 0.1, 0.9], [0.1, 0.3, 0.2]]).logit()
    assert [row["prediction"] for row in task.predict(logits)] == [["c", "a"], []]
    assert task.predict(logits, 2)[1] == {"prediction": ["b", "c"], "confidence": pytest.approx([0.3, 0.2])}


@pytest.mark.parametrize("width", [1, 2])
def test_regression_scores_and_predicts_in_the_labels_units(width):
    inputs, mean, std = LOGITS[:, :width], [500.0, 3.0][:width], [100.0, 2.0][:width]
    predicted = inputs.double().numpy() * std + mean
    true = predicted + np.random.default_rng(1).normal(size=predicted.shape) * std
    errors = predicted - true
    task = prepared(Regression, DataInfo(None, width), inputs, metrics=["r2"], target_mean=mean, target_std=std)
    expected = {"mae": abs(errors).mean(), "loss": ((errors / std) ** 2).mean()}
    expected["r2"] = (1 - (errors**2).mean(0) / true.var(0)).mean()
    assert scored(task, torch.tensor(true).squeeze(1), inputs) == pytest.approx(expected, rel=1e-4)
    rows = task.predict(task((inputs, None)))
    np.testing.assert_allclose([row["prediction"] for row in rows], predicted.squeeze(), rtol=1e-5, atol=1e-5)


def test_regression_takes_flat_outputs_and_never_broadcasts():
    flat, targets = LOGITS[:, 0], LOGITS[:, 1:2]
    task = prepared(Regression, DataInfo(), flat, metrics=["rmse", "pearson"])
    scores = scored(task, targets, flat)
    assert scores["rmse"] == pytest.approx(F.mse_loss(flat, targets[:, 0]).sqrt().item())
    assert scores["pearson"] == pytest.approx(np.corrcoef(flat, targets[:, 0])[0, 1], abs=1e-5)
    with pytest.raises(InputError, match="each label must be 1 numbers"):
        scored(task, LOGITS, flat)
    with pytest.raises(InputError, match="3 outputs, but a label has 1"):
        prepared(Regression, DataInfo(None, 1))


@pytest.mark.parametrize(
    ("kind", "labels", "advice"),
    [
        (Classification, "number", "regression"),
        (MultiLabel, "single", "classification"),
        (Regression, "multi", "multi"),
    ],
)
def test_a_task_refuses_anothers_labels(kind, labels, advice):
    with pytest.raises(InputError, match=f"Use task={advice}"):
        prepared(kind, DataInfo(NAMES, 3, extra={"label_type": labels}))


def test_published_classes_are_not_regressed_on():
    assert "Use task=classification" in refused("fit", "task=regression")


def test_weighted_steps_do_not_depend_on_microbatches():
    weighted = [*job(), "optimizer=sgd", "optimizer.lr=0.1", "task.class_weights={0: 0.3, 2: 4}"]
    cli("fit", *weighted, "output_dir=whole")
    cli("fit", *weighted, "microbatch_size=3", "output_dir=parts")
    runs.assert_close(runs.tensors("whole"), runs.tensors("parts"), 1e-6)
