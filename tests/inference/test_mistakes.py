"""`eval --samples` and `eval --report`, against the model's own outputs and in a browser."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import trainctl
from tests.inference.samples import fit, parsed, photo, photos, predicted, table
from tests.serving.conftest import tab  # noqa: F401
from tests.support.commands import cli, job, refused
from tests.support.tiny_recipes import RECIPES, tiny
from trainctl.inference.mistakes.tallies import Calibration, ClassCounts
from trainctl.utils.intervals import jackknife, wilson

MARKUP = "=1+<img src=x onerror=alert(1)>"
SWAPPED = {"blue/7.png": "red", "green/3.png": "blue", "red/5.png": "green"}
AUGMENTING = """
import torch

class Noisy(torch.utils.data.Dataset):
    def __init__(self, noise):
        self.transform = lambda x: x + noise * torch.randn(2)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.transform(torch.tensor([index / 6 - 1, 0.5])), int(index > 5)
"""


def listed(*arguments):
    cli("eval", *arguments, "--samples", "samples.jsonl")
    return [json.loads(line) for line in Path("samples.jsonl").read_text().splitlines()]


@pytest.fixture
def mislabelled():
    """A run on photos of which three lie in a wrong class's folder, and their names."""
    photos("photos", 12)
    photos("val", 3, seed=50)
    names = []
    for path, wrong in SWAPPED.items():
        names.append(f"{wrong}/was-{path.replace('/', '-')}")
        shutil.move(f"photos/{path}", f"photos/{names[-1]}")
    fit("data=image_folder", "data.root=photos", "data.val=val", "data.image_size=16", "data.augment.crop=true")
    return names


def test_wrong_training_labels_come_first_with_the_losses_of_plain_images(mislabelled):
    rows = listed("run", "--split", "train")
    assert {row["input"] for row in rows[:3]} == set(mislabelled) and len(rows) == 36
    assert [row["loss"] for row in rows] == sorted((row["loss"] for row in rows), reverse=True)
    model = trainctl.load("run")
    for row in rows:
        plain = model.predict(f"photos/{row['input']}", top_k=3)[0]
        chances = {plain[f"prediction{end}"]: plain[f"confidence{end}"] for end in ("", "_2", "_3")}
        assert list(row) == ["input", "label", "prediction", "confidence", "loss"]
        assert (row["label"], row["prediction"]) == (row["input"].split("/")[0], plain["prediction"])
        assert row["loss"] == pytest.approx(-math.log(chances[row["label"]]), abs=1e-4)
    scores = json.loads(cli("eval", "run", "--split", "train", "--json").out)
    assert scores["train/loss"] == pytest.approx(sum(row["loss"] for row in rows) / 36, abs=1e-5)

    shutil.move(f"photos/{mislabelled[0]}", "photos/blue/7.png")
    assert {row["input"] for row in listed("run", "--split", "train")[:2]} == set(mislabelled[1:])


def test_the_training_split_leaves_out_the_hold_out(photo_run):
    held = {row["input"] for row in parsed((photo_run / "holdout.csv").read_text())}
    train = {row["input"] for row in listed(photo_run, "--split", "train")}
    assert {row["input"] for row in listed(photo_run)} == held and len(train) == 24 and not train & held
    assert {row["input"] for row in predicted(photo_run, "--split", "train")} == train


def test_several_labels_and_numbers_are_listed(pair_run, number_run):
    truth = {row["image"]: set(row["label"].split("|")) for row in parsed((pair_run.parent / "train.csv").read_text())}
    assert {row["input"]: set(row["label"]) for row in listed(pair_run, "--report", "r.html")} == truth
    assert "Calibration" in Path("r.html").read_text()
    for row in listed(number_run):
        assert row["label"] in ([900, -5], [100, -45]) and len(row["prediction"]) == 2


def test_a_dataset_of_ones_own_is_listed_by_index_and_never_augmented():
    cli("fit", *job(), "output_dir=run")
    rows = listed("run", "eval_batch_size=4")
    assert sorted(row["input"] for row in rows) == list(range(21))
    assert sum(row["loss"] for row in rows) / 21 == pytest.approx(
        json.loads(cli("eval", "run", "--json").out)["val/loss"], abs=1e-5
    )

    Path("noisy.py").write_text(AUGMENTING)
    model = ["model._target_=torch.nn.Linear", "+model.in_features=2", "+model.out_features=2"]
    train = ["data=torch_dataset", "data.train._target_=noisy.Noisy", "+data.train.noise=1"]
    val = ["data.val._target_=noisy.Noisy", "+data.val.noise=0"]
    cli("fit", *train, *val, *model, "max_duration=1ep", "output_dir=noisy")
    inputs = torch.tensor([[index / 6 - 1, 0.5] for index in range(12)])
    expected = F.cross_entropy(trainctl.load("noisy")(inputs), (torch.arange(12) > 5).long(), reduction="none")
    losses = {row["input"]: row["loss"] for row in listed("noisy", "--split", "train")}
    assert [losses[index] for index in range(12)] == pytest.approx(expected.tolist(), abs=1e-5)
    assert "augments its samples" in refused("eval", "noisy", "--split", "train", "data.val=null")


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        name
        for name in RECIPES
        if not name.startswith(("cifar10_", "gan", "vilt_irtr_f", "vilt_hate", "finetune", "imagenet"))
    ],
)
def test_every_kind_of_task_lists_and_shows_its_samples(recipe):
    cli("fit", *tiny(recipe), "max_duration=1ba", "eval_interval=1dur", "accelerator=cpu", "output_dir=run")
    limits = ["debug.limit_val_batches=2"]
    for split in ["val"] if recipe == "quickstart" else ["val", "train"]:
        rows = listed("run", "--split", split, "--report", "report.html", *limits[: split == "val"])
        losses = [row["loss"] for row in rows if row["loss"] is not None]
        assert losses and losses == sorted(losses, reverse=True)
        page = Path("report.html").read_text()
        assert page.split("cards worst")[1].count('<article class="card">') == min(len(rows), 60)
        assert ("annotated</figcaption>" in page) == (recipe in ("segmentation", "detection"))


def test_users_text_stays_text(text_run):
    table("odd.csv", [("review", "label"), (MARKUP, "good"), ("awful", "good"), ("great", "good")])
    cli("eval", text_run, "data.val=odd.csv", "--samples", "samples.csv", "--report", "report.html")
    assert f"'{MARKUP}" in [row["input"] for row in parsed(Path("samples.csv").read_text())]
    page = Path("report.html").read_text()
    assert "&lt;img src=x" in page and "<img" not in page and "<script" not in page


def test_many_classes_get_a_list_of_mistakes():
    rows = [(f"word{number} {'ab'[copy]}", f"class{number}") for number in range(40) for copy in range(2)]
    table("train.csv", [("text", "label"), *rows])
    fit("data=text_table", "data.train=train.csv", "data.val=train.csv", "model=small_text", "max_duration=1ba")
    wrong = [row for row in listed("run", "--report", "report.html") if row["label"] != row["prediction"]]
    page = Path("report.html").read_text()
    assert "Confusion matrix" not in page
    assert sum(map(int, re.findall(r'href="#s0-cell\d+">(\d+)<', page))) == len(wrong) > 0


@pytest.mark.slow
def test_a_browser_opens_the_samples_of_a_cell(mislabelled, tab):  # noqa: F811
    from playwright.sync_api import expect

    photo(f"photos/red/{MARKUP}.png", "red", 99)
    cli("eval", "run", "--split", "train", "--report", "report.html")
    tab.set_viewport_size({"width": 380, "height": 700})
    tab.goto(Path("report.html").absolute().as_uri())
    for card in range(3):
        expect(tab.locator(".worst .card").nth(card)).to_contain_text("was-")
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    expect(tab.locator(".worst")).to_contain_text(MARKUP)
    expect(tab.locator(".cell:visible")).to_have_count(0)
    tab.locator(".matrix tbody tr").nth(2).locator("td").first.locator("a").click()
    expect(tab.locator(".cell:visible")).to_contain_text("Labelled red, predicted blue: 1 sample")
    expect(tab.locator(".cell:visible .card")).to_contain_text("red/was-blue-7.png")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--samples", "rows.xlsx"], "Give --samples a name in .csv"),
        (["--report", "page.csv"], "a name in .html"),
        (["--samples", "a.csv", "--output", "a.csv"], "a file each"),
        (["--samples", "a.csv", "devices=2"], "one device"),
    ],
)
def test_mistakes_in_the_arguments_are_named(text_run, arguments, message):
    assert message in refused("eval", text_run, *arguments)


def test_the_data_is_never_overwritten(text_run):
    assert "would overwrite" in refused("eval", text_run, "--samples", text_run.parent / "train.csv")


def test_intervals_have_their_published_values():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    values = torch.arange(20.0, dtype=torch.float64) ** 2
    left_out = ((values.sum() - values) / 19).tolist()
    radius = 2.093 * values.std().item() / math.sqrt(20)
    assert jackknife(123.5, left_out) == pytest.approx((123.5 - radius, 123.5 + radius))


def test_scores_and_calibration_are_those_of_torchmetrics():
    from torchmetrics.functional import classification

    generator = torch.Generator().manual_seed(0)
    probabilities = (2 * torch.randn(300, 3, generator=generator)).softmax(1)
    labels = torch.multinomial(probabilities.sqrt(), 1, generator=generator)[:, 0]
    counts, calibration = ClassCounts(), Calibration()
    for row, label in zip(probabilities, labels.tolist(), strict=True):
        counts.add([str(label)], [str(int(row.argmax()))])
        calibration.add(row.max().item(), label == int(row.argmax()))
    for name, metric in (("precision", "precision"), ("recall", "recall"), ("f1", "f1_score")):
        expected = getattr(classification, f"multiclass_{metric}")(probabilities, labels, 3, average=None)
        estimates = [row[name] for row in counts.rows(["0", "1", "2"])]
        assert [estimate.value for estimate in estimates] == pytest.approx(expected.tolist())
        assert all(low < value < high for value, (low, high) in estimates)
    expected = classification.multiclass_calibration_error(probabilities, labels, 3, n_bins=10)
    assert calibration.expected_error() == pytest.approx(expected.item(), abs=1e-5)
