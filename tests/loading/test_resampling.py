"""Balanced classes and repeated augmentation."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.data.making import QUICK, class_folders, ready, table
from tests.imagenet.support import RECORDED, Recorder
from tests.support import runs, toys
from tests.support.commands import cli, job, refused, sabotage
from tests.vision import making
from trainctl.data import BoxFolder, TextTable
from trainctl.loading.orders import balanced_indices

BALANCED = "loader.balance_classes=true"
OWN_CODE = """
import numpy as np, toys, torch, trainctl.data
class Flow(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.size = size
    def __iter__(self):
        return iter(toys.points(self.size))
class InOrder(trainctl.data.TorchDataset):
    def order(self, epoch, rng):
        return np.arange(len(self.datasets["train"]))
def numbers(size):
    return torch.utils.data.TensorDataset(torch.randn(size, 6), torch.randn(size, 3))
"""


def test_classes_get_equal_shares_and_their_samples_too():
    classes = np.repeat([5, 0, -100, 2], [90, 7, 3, 1])
    extras = Counter()
    seen = set()
    for seed in range(60):
        indices = balanced_indices(classes, np.random.default_rng(seed))
        shares = Counter(classes[indices].tolist())
        assert shares.keys() == {0, 2, 5} and sorted(shares.values()) == [33, 34, 34]
        copies = np.bincount(indices, minlength=len(classes))
        assert all(np.ptp(copies[classes == name]) <= 1 for name in shares)
        extras[min(shares, key=shares.get)] += 1
        seen |= set(indices.tolist())
    assert len(seen) == 98 and min(extras[name] for name in (0, 2, 5)) > 10


def test_a_run_on_unequal_folders_sees_equal_classes():
    class_folders(Path("photos"), each=18, classes=["blue"])
    class_folders(Path("photos"), each=6, classes=["red"])
    cli("fit", "data=image_folder", "data.root=photos", "data.val_fraction=0.25", *QUICK, *RECORDED, BALANCED)
    labels = [label for _, batch in Recorder.last.batches for label in batch.tolist()]
    assert len(labels) < 48 and abs(labels.count(0) - labels.count(1)) <= 2


def test_a_sample_with_several_classes_counts_for_its_rarest():
    rows = [("text", "label"), ("one", "a"), ("two", "a|b"), ("three", "a"), ("four", "b"), ("five", "a|b|c")]
    data = ready(TextTable(train=table("rows.csv", rows), label_type="multi", val_fraction=0))
    one, two, three, four, five = data.training_classes()
    assert one == three and two == four and len({one, two, five}) == 3

    boxes = ready(BoxFolder(root=making.yolo()))
    names = [{name for name, _ in making.scene(number)[1]} for number in making.SPLITS["train"]]
    without_boxes = np.count_nonzero(boxes.training_classes() == len(boxes.info.classes))
    assert without_boxes == names.count(set()) > 0


def test_each_half_of_a_batch_has_a_copy_with_its_own_augmentation():
    cli("fit", *job("Noisy"), *RECORDED, "loader.repeats=2")
    indices, batches = Recorder.last.indices, Recorder.last.batches
    assert [len(batch) for batch in indices] == [16, 16, 8] * 2
    for batch, (inputs, labels) in zip(indices, batches, strict=True):
        half = len(batch) // 2
        assert batch[:half] == batch[half:] and labels.tolist() == toys.points().tensors[1][batch].tolist()
        assert (inputs[:half] != inputs[half:]).all()
    first, second = ({index for batch in epoch for index in batch} for epoch in (indices[:3], indices[3:]))
    assert len(first) == len(second) == 20 and first != second


def test_it_resumes_exactly_and_cannot_change_at_a_resume():
    command = ["fit", *job("Noisy"), BALANCED, "loader.repeats=3"]
    cli(*command, "output_dir=whole")
    cli(*command, *sabotage("SIGTERM", 4), "output_dir=parts", status=143)
    assert "the old order's" in refused("resume", "parts", "loader.repeats=1")
    cli("resume", "parts")
    runs.assert_same_ending("parts", "whole")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([BALANCED, "task.class_weights=balanced"], "Keep one of them"),
        ([BALANCED, "task=regression", "data.train._target_=own.numbers", "data.train.size=8"], "a class for each"),
        (["loader.repeats=2", "loader.shuffle=false"], "needs loader.shuffle=true"),
        (["loader.repeats=2", "data.train._target_=own.Flow", "data.train.size=8"], "not a stream"),
        (["loader.repeats=2", "data._target_=own.InOrder"], "sets its own order"),
    ],
)
def test_what_cannot_be_resampled_is_refused(project, overrides, words):
    (project / "own.py").write_text(OWN_CODE)
    assert words in refused("fit", *job(val=0), *overrides)


def test_weights_that_are_not_from_the_counts_go_with_it():
    assert cli("fit", *job(), BALANCED, "task.class_weights=[1,2,1]", "max_duration=1ba").status == 0
