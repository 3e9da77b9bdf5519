"""The `debug` keys, by the batches that training and evaluation really get."""

import json
from pathlib import Path

import pytest

from tests.callbacks.monitor_support import fit
from tests.support import runs, toys
from tests.support.commands import SGD, callback, job, refused, sabotage

NOTED = [
    *job(train=160, val=80),
    *("data.test._target_=toys.points", "data.test.size=64", "data.test.seed=2", "logger=[csv]"),
    *("+algorithm.noted._target_=watched.Batches", *callback("noted", "watched.Scored")),
]


def batches(split):
    """Each with the steps done by then, and its samples' first features."""
    lines = map(json.loads, Path("batches.jsonl").read_text().splitlines())
    return [(step, samples) for name, step, samples in lines if name == split]


def counts():
    return [len(batches(split)) for split in ("train", "val", "test")]


def test_a_fast_dev_run_takes_one_batch_of_each_split_and_saves():
    fit(*NOTED, "debug.fast_dev_run=true", "max_duration=100ep", "min_duration=5ep")
    assert counts() == [1, 1, 1]
    assert runs.checkpoints("run") == ["step-000001"]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [((3, 2, 1), [6, 4, 1]), ((0.5, 0.4, 0.5), [10, 4, 2]), ((1.0, 0.01, 0), [20, 2, 0]), ((1, 0, 99), [2, 0, 4])],
)
def test_limits_by_count_or_fraction(limits, expected):
    fit(*NOTED, *map("debug.limit_{}_batches={}".format, ("train", "val", "test"), limits))
    assert counts() == expected


@pytest.mark.parametrize("limit", ["train_batches=0", "val_batches=1.5", "test_batches=-1"])
def test_a_limit_out_of_range(limit):
    assert f"debug.limit_{limit.partition('=')[0]}" in refused("fit", *job(), f"debug.limit_{limit}")


def test_overfitting_trains_and_validates_on_the_same_first_batches():
    fit(*NOTED, "debug.overfit_batches=2", "max_duration=3ep")
    first = [part.tolist() for part in toys.points(160).tensors[0][:32, 0].split(16)]
    assert [samples for _, samples in batches("train")] == [samples for _, samples in batches("val")] == first * 3
    assert not batches("test")


def test_sanity_batches_come_first_and_never_count_as_best():
    worsening = [*NOTED, *SGD, "+optimizer.maximize=true", "monitor.metric=val/loss", "+callback=[early_stopping]"]
    fit(*worsening, "debug.sanity_batches=2", "callback.early_stopping.patience=1", "max_duration=5ep")
    assert [step for step, _ in batches("val")][:3] == [0, 0, 10]
    losses, summary = runs.column("run", "val/loss"), runs.summary("run")
    assert list(losses) == [10, 20]  # an untrained model's loss, about 1.1, would have beaten both
    assert 2 < losses[10] < losses[20]
    assert (summary["best"]["step"], summary["best_checkpoint"]) == (10, "checkpoints/step-000010")


def test_sanity_batches_find_a_fault_before_any_training():
    with pytest.raises(ZeroDivisionError):
        fit(*NOTED, "debug.sanity_batches=1", *sabotage("raise", 0, hook="on_val_batch"))
    assert counts() == [0, 1, 0]


def test_anomaly_detection_names_the_operation_and_its_line():
    rooted = [*job(model=None), "model._target_=watched.Rooted"]
    assert "Sqrt" not in fit(*rooted, status=1, run="blind").err
    with pytest.warns(UserWarning, match=r"torch\.sqrt\(outputs \* 0\)"), pytest.raises(RuntimeError, match="Sqrt"):
        fit(*rooted, "debug.detect_anomaly=true")
    assert "SqrtBackward0" in runs.summary("run")["error"]
