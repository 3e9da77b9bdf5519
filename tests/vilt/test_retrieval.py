"""False captions, the loss, and recall against brute force."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import trainctl
from tests.support import runs
from tests.support.commands import cli, refused
from tests.vilt.task_support import edit_json, job, karpathy, predicted, scores, table
from tests.vilt.vilt_support import read_csv, write_csv
from trainctl.data import Captions
from trainctl.models.vilt.backbone import Backbone
from trainctl.tasks.retrieval.recall import Recall

FILE = "captions/karpathy/dataset_coco.json"


def brute_force(matrix, owners, texts):
    """`matrix[image][caption]`. Each list is sorted with the wrong candidates first among equals."""
    recalls = {}
    for cutoff in (1, 5, 10):
        found = []
        for caption, owner in enumerate(owners):
            ranked = sorted(range(len(matrix)), key=lambda image: (-matrix[image][caption], image == owner))
            found.append(owner in ranked[:cutoff])
        recalls[f"ir{cutoff}"] = np.mean(found)
        found = []
        for image, row in enumerate(matrix):
            own = {text for text, owner in zip(texts, owners, strict=True) if owner == image}
            ranked = sorted(zip(row, texts, strict=True), key=lambda entry: (-entry[0], entry[1] in own))
            found.append(any(text in own for _, text in ranked[:cutoff]))
        recalls[f"tr{cutoff}"] = np.mean(found)
    return recalls | {"ir1_plus_tr1": recalls["ir1"] + recalls["tr1"]}


def recall_of(matrix, owners):
    metric = Recall()
    for image, row in enumerate(torch.tensor(matrix, dtype=torch.float32)):
        is_own = torch.tensor(owners) == image
        metric.update(row, is_own, ~is_own)
    return {name: float(value) for name, value in metric.compute().items()}


def set_up(**options):
    data = Captions(tokenizer=None, image_size=32, **options)
    data.setup(0)
    return data


@pytest.mark.parametrize(("images", "levels"), [(3, 1000), (25, 1000), (25, 6), (25, 1)])
def test_recall_is_that_of_sorting_with_ties_against_the_model(images, levels):
    rng = np.random.default_rng(levels)
    owners = [image for image in range(images) for _ in range(1 + image % 3)]
    matrix = rng.integers(levels, size=(images, len(owners)))
    matrix[owners, range(len(owners))] += levels // 3
    recalls = recall_of(matrix, owners)
    assert recalls == pytest.approx(brute_force(matrix.tolist(), owners, range(len(owners))))
    assert levels > 1 or not any(recalls.values())


def test_nan_earns_nothing():
    assert not any(recall_of(np.full((12, 12), np.nan), list(range(12))).values())


@pytest.mark.parametrize("recipe", ["vilt_irtr_coco", "vilt_irtr_f30k"])
def test_eval_ranks_all_as_brute_force_does_and_training_a_stated_part(hub, recipe):
    err = cli("fit", *job(hub, recipe), "data.val_images=4", "max_duration=2ba", "output_dir=run").err
    assert "val is 4 of its 13 images" in err
    assert runs.summary("run")["metrics"]["val/recall_ir5"] == 1 and "test/recall_tr1" in runs.summary("run")["metrics"]

    entries = [entry for entry in json.loads(Path(FILE).read_text())["images"] if entry["split"] == "val"]
    captions = [
        (image, text) for image, entry in enumerate(entries) for text in {each["raw"] for each in entry["sentences"]}
    ]
    owners, texts = zip(*captions, strict=True)
    model = trainctl.load("run")
    matrix = []
    for entry in entries:
        pairs = [{"image": f"captions/val2014/{entry['filename']}", "text": text} for text in sorted(set(texts))]
        by_text = {pair["text"]: row["prediction"] for pair, row in zip(pairs, model.predict(pairs), strict=True)}
        matrix.append([by_text[text] for text in texts])
    result = cli("eval", "run", "--json", "eval_batch_size=5")
    assert "Warning" not in result.err
    expected = {f"val/recall_{name}": value for name, value in brute_force(matrix, owners, texts).items()}
    assert {name: json.loads(result.out)[name] for name in expected} == pytest.approx(expected)
    assert 0 < expected["val/recall_ir5"] < 1


def test_each_image_meets_each_different_text_once_without_padding(hub, monkeypatch):
    cli("fit", *job(hub, "vilt_irtr_coco"), "max_duration=1ba", "output_dir=run")
    masks = []
    forward = Backbone.forward

    def watched(self, tokens, prompts, in_attention, first_only, padded):
        if not padded:
            masks.append(tokens.mask)
        return forward(self, tokens, prompts, in_attention, first_only, padded)

    monkeypatch.setattr(Backbone, "forward", watched)
    scores("run")
    entries = [entry for entry in json.loads(Path(FILE).read_text())["images"] if entry["split"] == "val"]
    texts = {sentence["raw"] for entry in entries for sentence in entry["sentences"]}
    assert sum(map(len, masks)) == 13 * len(texts) and all(mask.all() for mask in masks)


def test_the_loss_is_the_cross_entropy_of_pairs_scored_one_by_one(hub):
    cli("fit", *job(hub, "vilt_irtr_coco"), "max_duration=1ba", "output_dir=run")
    trained = trainctl.load("run")
    data = Captions(root="captions", false_captions=4)
    data.setup(0, trained.info)
    items = [data.datasets["val"][position] for position in (0, 4, 8)]
    preprocessor = trained.preprocessor
    losses = []
    for sample, (false_captions, _, _) in items:
        pairs = [preprocessor.collate([sample | {"text": text}]) for text in (sample["text"], *false_captions)]
        row = torch.cat([trained(**preprocessor.to_model(pair))[0] for pair in pairs])
        losses.append(row.logsumexp(0) - row[0])
    batch = data.transform(data.collate(items), None)
    total, count = trained.task.loss(trained.task(batch), batch)
    assert (total / count).item() == pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)


def test_false_captions_are_all_those_that_the_image_does_not_have():
    split = set_up(root=karpathy(), false_captions=200).datasets["val"]
    assert set_up(root=karpathy()).info.sizes == {"train": 18, "val": 39, "test": 9}
    tokens = [tuple(split[position][0]["text"]) for position in range(len(split))]
    np.random.seed(0)
    drawn = set(map(tuple, split[0][1][0]))
    assert len(split[0][1][0]) == 200 and drawn >= set(tokens) - set(tokens[:3])
    texts = [split.samples.text(position) for position in range(len(split))]
    assert not {texts[position] for position in split._draw_false_captions(0)} & set(texts[:3])


def test_an_image_with_every_caption_does_not_count(hub):
    path = table("vilt_irtr_coco")
    write_csv(path, [("image", "text"), ("0.png", "red"), ("0.png", "pie"), ("1.png", "pie")])
    data = set_up(train=path, val_fraction=0)
    assert data.collate([data.datasets["train"][n] for n in range(3)])[1]["has_false"].tolist() == [False, False, True]
    cli("fit", *job(hub, "vilt_irtr_coco", [f"data.train={path}", "data.val_fraction=0"]), "output_dir=run")
    assert all(np.isfinite(list(runs.column("run", "train/loss").values())))
    assert "only one image" in refused("fit", *job(hub, "vilt_irtr_coco", [f"data.train={path}"]))


def test_a_validation_image_that_is_trained_on_is_counted_whatever_its_caption(hub):
    path = table("vilt_irtr_coco")
    header, *rows = read_csv(path)
    write_csv(path, [header, *rows[:16]])
    write_csv("own/val.csv", [header, ("0.png", "soup cake"), *rows[16:]])
    overrides = job(hub, "vilt_irtr_coco", [f"data.train={path}", "data.val=own/val.csv"])
    assert "1 of the 9 val samples are copies" in cli("check", *overrides).out
    cli("fit", *overrides, "max_duration=1ba", "data.val_images=3", "output_dir=run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images: images[2].update(split="dev"), "row 3 of 'images': 'split' must be"),
        (lambda images: images[2].update(sentences=[{"tokens": []}]), "row 3 of 'images': 'sentences'"),
        (lambda images: images[2].pop("filename"), "row 3 of 'images', needs 'filename'"),
        (lambda images: images[2].update(filename="gone.jpg"), "row 3: val2014/gone.jpg"),
    ],
)
def test_a_faulty_record_is_named_with_its_file(change, message):
    root = karpathy()
    edit_json(FILE, lambda content: change(content["images"]))
    with pytest.raises(trainctl.InputError, match=message) as raised:
        set_up(root=root)
    assert FILE in str(raised.value)


def test_predict_ranks_a_folder_for_a_text_and_keeps_a_table_in_order(hub):
    path = table("vilt_irtr_coco")
    cli("fit", *job(hub, "vilt_irtr_coco"), "max_duration=1ba", "output_dir=run")
    pairs = [{"image": f"own/{number}.png", "text": "red pie"} for number in range(12)]
    scored = sorted(trainctl.load("run").predict(pairs), key=lambda row: -row["prediction"])
    rows = predicted("run", "own", "--text", "red pie")
    assert [(row["input"], int(row["rank"])) for row in rows] == [(row["input"], n) for n, row in enumerate(scored, 1)]
    rows = predicted("run", path)
    assert [[row["input"], row["text"]] for row in rows] == read_csv(path)[1:]
    for row in rows:
        rivals = [float(other["prediction"]) for other in rows if other["text"] == row["text"]]
        assert int(row["rank"]) == 1 + sum(score > float(row["prediction"]) for score in rivals)
