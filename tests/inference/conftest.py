"""Runs that are trained once. Tests must not change them."""

from contextlib import chdir

import pytest

from tests.inference.samples import COLOURS, fit, photo, photos, reviews, table


@pytest.fixture(scope="session")
def photo_run(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("photo")):
        photos("photos", 10)
        fit("data=image_folder", "data.root=photos", "data.image_size=16", "data.val_fraction=0.2")
    return folder / "run"


@pytest.fixture(scope="session")
def text_run(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("text")):
        for name, count in (("train", 32), ("val", 6)):
            table(f"{name}.csv", [("review", "label"), *reviews(count, count)])
        fit(
            "data=text_table", "data.train=train.csv", "data.val=val.csv", "data.text_column=review", "model=small_text"
        )
    return folder / "run"


@pytest.fixture(scope="session")
def pair_run(tmp_path_factory):
    """Multi-label: the colour of an image, and the verdict of a text."""
    with chdir(folder := tmp_path_factory.mktemp("pair")):
        rows = [
            (photo(f"{index}.png", colour := list(COLOURS)[index % 3], index), text, f"{colour}|{verdict}")
            for index, (text, verdict) in enumerate(reviews(36))
        ]
        table("train.csv", [("image", "text", "label"), *rows])
        data = ("data=image_text_table", "data.train=train.csv", "data.val=train.csv", "data.image_size=16")
        fit(
            *data,
            "model=small_text",
            "task=multilabel",
        )
    return folder / "run"


@pytest.fixture(scope="session")
def number_run(tmp_path_factory):
    """Regression on two targets, one of them negative."""
    with chdir(folder := tmp_path_factory.mktemp("number")):
        values = {"good": (900, -5), "bad": (100, -45)}
        table("train.csv", [("text", "price", "frost"), *((text, *values[label]) for text, label in reviews(32))])
        fit(
            "data=text_table",
            "data.train=train.csv",
            "data.label_column=[price,frost]",
            "model=small_text",
            "task=regression",
        )
    return folder / "run"
