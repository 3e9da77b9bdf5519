"""Each sample once an epoch, in an order that is well mixed and needs only a window of the data."""

import numpy as np

from tests.shards.support import epochs, load, write_shards
from trainctl.data.shards.order import windowed_order


def test_each_sample_comes_once_an_epoch_whatever_the_workers_and_ranks():
    write_shards()
    data = load()
    first, second = epochs(data, 2)
    in_order = [(number, str(number % 3)) for number in range(120)]
    assert sorted(first) == sorted(second) == in_order and in_order != first != second
    assert epochs(data, 2, num_workers=2) == [first, second]
    parts = np.array([[number for number, _ in epochs(data, rank=rank, ranks=3)[0]] for rank in range(3)])
    assert parts.reshape(3, 10, 4).transpose(1, 0, 2).ravel().tolist() == [number for number, _ in first]
    assert epochs(data, shuffle=False) == [in_order]


def sorted_by_class(classes=100, units_per_class=36, samples_per_unit=36):
    """The units of a tenth of ImageNet, and its order in a window of a 36th of that."""
    units = np.repeat(np.arange(classes * units_per_class), samples_per_unit)
    unit_classes = np.repeat(np.arange(classes), units_per_class)
    order = windowed_order(units, np.ones(len(unit_classes)), unit_classes, classes, np.random.default_rng(0))
    assert np.array_equal(np.sort(order), np.arange(len(units)))
    return units[order], unit_classes[units[order]]


def test_no_more_than_a_window_is_needed_at_once():
    units, _ = sorted_by_class()
    first = np.unique(units, return_index=True)[1]
    last = len(units) - np.unique(units[::-1], return_index=True)[1]
    needed = np.cumsum(np.bincount(first, minlength=len(units) + 1) - np.bincount(last))
    assert 90 < needed.max() <= 101


def test_batches_of_data_sorted_by_class_have_nearly_as_many_classes_as_under_a_full_shuffle():
    def classes_per_batch(classes):
        return np.array([len(set(batch)) for batch in classes.reshape(-1, 32).tolist()])

    _, classes = sorted_by_class()
    ours = classes_per_batch(classes)
    fully_shuffled = classes_per_batch(np.random.default_rng(0).permutation(classes)).mean()
    assert ours.mean() > 0.94 * fully_shuffled
    assert min(ours[:5].mean(), ours[-5:].mean()) > 0.8 * fully_shuffled


def test_shards_of_one_class_each_are_mixed_by_a_window_smaller_than_one():
    write_shards([40] * 4, label=lambda number: number // 40)
    (seen,) = epochs(load("shards"))
    classes = [len({name for _, name in seen[start : start + 16]}) for start in range(0, 160, 16)]
    assert min(classes) >= 3


def test_the_copies_of_an_oversampled_class_are_spread_over_the_epoch():
    write_shards([180, 4], label=lambda number: int(number >= 180))
    drawn = np.concatenate([np.arange(0, 180, 2), np.repeat(np.arange(180, 184), 23)])
    order = load("shards").datasets["train"].shuffled(drawn, np.random.default_rng(0))
    assert np.array_equal(np.sort(order), drawn)
    assert all(0.25 < np.mean(quarter >= 180) < 0.75 for quarter in np.array_split(order, 4))
