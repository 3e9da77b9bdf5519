"""The hold-out and the folds follow from the samples' contents."""

import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from tests.data.making import class_folders, names_in, picture, ready, table
from tests.support import runs, toys
from tests.support.commands import cli, job, refused
from trainctl.data import ImageFolder, TextTable, TorchDataset
from trainctl.data.io import file_hashes
from trainctl.data.splits.holdout import assign_folds, hold_out, hold_out_by_class

TEXT = ["data=text_table", "model=small_text", "max_duration=2ba", "accelerator=cpu"]


def rows(count, start=0):
    return [(f"text {index}", "abc"[index % 7 % 3], f"g{index // 4}", index % 13) for index in range(start, count)]


def texts(data, split):
    dataset = data.datasets[split]
    return [dataset.samples.texts[index] for index in dataset.indices]


def divided(listed, seed=0, **options):
    data = ready(TextTable(train=table("t.csv", [("text", "label", "group", "price"), *listed]), **options), seed=seed)
    return set(texts(data, "train")), set(texts(data, "val"))


WAYS = [
    {},
    {"fold": 2},
    {"group_column": "group"},
    {"group_column": "group", "fold": 4},
    {"label_column": "price", "label_type": "number"},
]


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_seed_and_order_change_nothing_and_new_samples_little(options):
    _, held = divided(rows(2000), **options)
    assert len(held) == pytest.approx(400 if "fold" in options else 200, abs=8)
    assert divided(random.Random(0).sample(rows(2000), 2000), seed=5, **options)[1] == held
    assert len(divided(rows(2060), **options)[1] & held) >= 0.9 * len(held)
    assert len(divided(rows(2000), split_seed=1, **options)[1] & held) < 0.4 * len(held)


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_copies_of_an_input_stay_on_one_side_whatever_their_labels_and_groups(options):
    copies = [(text, "a", f"other {index // 3}", 5) for index, (text, *_) in enumerate(rows(150))]
    train, held = divided([*rows(300), *copies], **options)
    assert held and not train & held


@pytest.mark.parametrize("seed", range(20))
def test_any_units_are_kept_whole_and_every_fold_has_some(seed):
    rng = np.random.default_rng(seed)
    keys = np.concatenate([np.arange(6), rng.zipf(1.5, rng.integers(0, 300)) % 50]).astype(np.uint64)
    strata, fraction = rng.integers(3, size=len(keys)), rng.uniform(0.05, 0.9)
    folds = assign_folds(keys, strata, 6, seed)
    assert set(folds) == set(range(6)) and all(len(set(folds[keys == key])) == 1 for key in keys)
    for held in (hold_out(keys, strata, fraction, seed), hold_out_by_class(keys, strata, fraction, seed)):
        assert 0 < held.sum() < len(keys) and not set(keys[held]) & set(keys[~held])


def test_photos_go_by_their_bytes_and_not_their_names():
    class_folders("photos", 20)
    held = {Path("photos", name).read_bytes() for name in names_in(ready(ImageFolder(root="photos")), "val")}
    for number, path in enumerate(sorted(Path("photos").rglob("*.png"))):
        shutil.copy(path, path.with_name(f"copy_{-number}.png"))
    data = ready(ImageFolder(root="photos"))
    assert {Path("photos", name).read_bytes() for name in names_in(data, "val")} == held
    assert data.info.sizes["val"] == 2 * len(held)


def test_a_file_is_hashed_once_until_it_changes(monkeypatch):
    class_folders("photos", 4)
    before, read, hash_file = ready(ImageFolder(root="photos")).info.fingerprints, [], file_hashes._hash_file
    monkeypatch.setattr(file_hashes, "_hash_file", lambda path: read.append(path) or hash_file(path))
    assert ready(ImageFolder(root="photos")).info.fingerprints == before and not read
    picture("photos/red/s0_0.png", seed=99)
    assert ready(ImageFolder(root="photos")).info.fingerprints != before and read == ["photos/red/s0_0.png"]


@pytest.mark.parametrize("kind", [TensorDataset, lambda *tensors: list(zip(*tensors, strict=True))])
def test_a_dataset_of_ones_own_too(kind):
    def held(order, seed):
        inputs, labels = (tensor.repeat(2, *[1] * (tensor.ndim - 1))[order] for tensor in toys.points(100).tensors)
        data = ready(TorchDataset(kind(inputs, labels), val_fraction=0.2), seed=seed)
        return [{tuple(inputs[index].tolist()) for index in data.datasets[split].indices} for split in ("train", "val")]

    train, val = held(torch.arange(200), 0)
    assert len(val) == 20 and not train & val and held(torch.randperm(200), 1)[1] == val


def test_the_run_lists_its_hold_out_as_text():
    listed = [(f"={text}", label) for text, label, _, _ in rows(50)]
    cli("fit", *TEXT, f"data.train={table('t.csv', [('text', 'label'), *listed])}", "output_dir=run")
    with Path("run/holdout.csv").open(newline="") as file:
        found = [row["input"] for row in csv.DictReader(file)]
    assert found == [f"'{text}" for text in texts(ready(TextTable(train="t.csv")), "val")]


def test_eval_refuses_another_hold_out():
    header = ("text", "label", "group", "price")
    cli("fit", *TEXT, f"data.train={table('t.csv', [header, *rows(200)])}", "data.group_column=group", "output_dir=run")
    score = cli("eval", "run", "--json").out
    assert "are not known" in refused("eval", "run", "data.split_seed=1")
    table("t.csv", [header, *reversed(rows(200))])
    assert json.loads(cli("eval", "run", "--json").out) == pytest.approx(json.loads(score))
    table("t.csv", [header, *((text, label, f"h{price}", price) for text, label, _, price in rows(200))])
    assert "its groups or the hold-out's settings have changed" in refused("eval", "run")


def test_copies_in_given_splits_are_counted_and_scored_apart():
    def saved(name, listed):
        return table(name, [("text", "label"), *(row[:2] for row in listed)])

    command = [*TEXT, f"data.train={saved('train.csv', rows(60))}", f"data.val={saved('val.csv', rows(80, 50))}"]
    command.append(f"data.test={saved('test.csv', rows(9))}")
    assert "10 of the 30 val samples are copies" in cli("check", *command).out
    result = cli("fit", *command, "output_dir=run")
    assert "All 9 test samples are copies" in result.err and "scores are on training samples" in result.out
    unseen = json.loads(cli("eval", "run", f"data.val={saved('unseen.csv', rows(80, 60))}", "--json").out)
    assert runs.summary("run")["copies"]["val"]["scores"] == pytest.approx(unseen)
    assert f"and {unseen['val/accuracy']:.4f} without copies" in result.out
    assert "10 of the 30 val samples are copies" in cli("eval", "run").err


def test_a_split_that_is_all_copies_trains_and_is_marked():
    assert "at step 3, on training samples" in cli("fit", *job(val=40), "data.val.seed=0", "max_duration=1ep").out
