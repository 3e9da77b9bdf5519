from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.data.making import class_folders, labels_in, names_in, ready, table
from tests.support.commands import refused
from trainctl.data import ImageFolder, TextTable
from trainctl.data.splits.holdout import assign_folds, hold_out
from trainctl.utils.errors import InputError

SUBJECT = r"/(s\d+)_"


def subjects(data, split):
    return {Path(name).name.partition("_")[0] for name in names_in(data, split)}


def test_stratified_folds_cover_each_sample_once_whatever_the_seed():
    root = class_folders("photos", 10)
    folds = [ready(ImageFolder(root=root, fold=fold)) for fold in range(5)]
    for data in folds:
        assert Counter(labels_in(data, "val")) == {"blue": 2, "green": 2, "red": 2}
        assert len({*names_in(data, "train"), *names_in(data, "val")}) == sum(data.info.sizes.values()) == 30
    assert len({name for data in folds for name in names_in(data, "val")}) == 30
    assert names_in(ready(ImageFolder(root=root, fold=3), seed=7), "val") == names_in(folds[3], "val")
    assert names_in(ready(ImageFolder(root=root, fold=3), trained=folds[3].info), "val") == names_in(folds[3], "val")


@pytest.mark.parametrize(("folds", "names"), [(2, ["0", "1"]), ("groups", ["s0", "s1", "s2", "s3", "s4"])])
def test_no_group_is_on_both_sides(folds, names):
    options = {"root": class_folders("photos", 10), "folds": folds, "group_pattern": SUBJECT}
    assert ImageFolder(**options, fold="all").fold_names() == names
    held = []
    for fold in range(len(names)):
        data = ready(ImageFolder(**options, fold=fold))
        assert not subjects(data, "val") & subjects(data, "train")
        held += sorted(subjects(data, "val"))
    assert sorted(held) == ["s0", "s1", "s2", "s3", "s4"]
    assert folds != "groups" or held == names


def test_the_plain_hold_out_keeps_groups_whole_too(capsys):
    class_folders("photos/train", 10)
    class_folders("photos/test", 1)
    data = ready(ImageFolder(root="photos", group_pattern=SUBJECT))
    assert len(subjects(data, "val")) == 1 and not subjects(data, "val") & subjects(data, "train")
    assert "in both the train and the test split: s0" in capsys.readouterr().err


def test_groups_from_a_column():
    rows = [("text", "label", "Patient"), *((f"t{i}", "ab"[i % 2], f"p{(10, 2, 1)[i % 3]}") for i in range(12))]
    options = {"train": table("t.csv", rows), "group_column": "patient", "folds": "groups"}
    assert TextTable(**options).fold_names() == ["p1", "p2", "p10"]
    assert TextTable(**options, group_pattern=r"p\d").fold_names() == ["p1", "p2"]
    data = ready(TextTable(**options, fold=2, val=options["train"]))
    assert data.datasets["val"].indices.tolist() == [0, 3, 6, 9]
    assert data.info.sizes == {"train": 8, "val": 4, "val_given": 12}


def test_fold_names_decode_nothing():
    for name in ("a/s1_.png", "a/s2_.png", "b/s1_.png"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).touch()
    assert ImageFolder(root="photos", folds="groups", group_pattern=SUBJECT).fold_names() == ["s1", "s2"]


def test_group_folds_are_even_in_size_and_class():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), rng.integers(3, 12, 60))
    strata = (groups % 4 == 0).astype(int)
    folds = assign_folds(groups.astype(np.uint64), strata, 5, 0)
    for stratum in (0, 1):
        counts = np.bincount(folds[strata == stratum])
        assert len(counts) == 5 and counts.max() - counts.min() <= 2 * np.bincount(groups).max()
    for fraction in (0.1, 0.25, 0.8):
        assert hold_out(groups.astype(np.uint64), strata, fraction, 1).mean() == pytest.approx(fraction, abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold": "all"}, "is a sweep"),
        ({"fold": 0, "folds": 6, "group_pattern": SUBJECT}, "has only 5 groups"),
        ({"fold": 5, "folds": "groups", "group_pattern": SUBJECT}, "from 0 to 4"),
        ({"group_pattern": "patient"}, "s0_0.png: 'data.group_pattern' finds nothing"),
        ({"group_pattern": "png"}, "in the group 'png'"),
    ],
)
def test_impossible_folds_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ready(ImageFolder(root=class_folders("photos", 5), **options))


@pytest.mark.parametrize(
    ("override", "message"),
    [("data.fold=5", "from 0 to 4"), ("data.folds=groups", "group_pattern"), ("data.group_pattern='('", "regular")],
)
def test_mistakes_show_before_any_file_is_read(override, message):
    assert message in refused("fit", "data=image_folder", "data.root=absent", "data.fold=0", override)
