"""The three layouts, tables of pairs, and what is missing from them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.commands import cli, refused
from tests.vilt.vilt_support import COLOURS, films, food, memes, pairs, read_csv, write_csv
from trainctl.core.draws import Draws, seed_cpu
from trainctl.data import HatefulMemes, ImageTextTable, MMIMDb, UPMCFood101
from trainctl.data.image.options import PhotoAugment
from trainctl.data.image_text.missing import Missing, SplitMissing
from trainctl.data.image_text.preprocessor import fitted
from trainctl.utils.errors import InputError


class Model(torch.nn.Module):
    preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3}  # noqa: RUF012

    def forward(self, input_ids, attention_mask, pixel_values, pixel_mask, missing):
        raise NotImplementedError


def ready(kind, seed=0, **options):
    data = kind(**{"tokenizer": None, "image_size": 64, "val_fraction": 0, **options})
    data.setup(seed)
    data.adapt(Model())
    return data


def whole(data, split="train", draws=None):
    return data.transform(data.collate([data.datasets[split][i] for i in range(len(data.datasets[split]))]), draws)


def drawn(missing, count=1000, split="train", seed=0):
    return missing.draw(split, seed, np.zeros(count, dtype=np.int8), np.arange(count))


@pytest.mark.parametrize(
    ("missing", "count", "expected"),
    [
        (Missing(0.7), 1000, [300, 350, 350]),
        (Missing(0.7), 90, [27, 32, 31]),
        (Missing(0.7, "text"), 15, [5, 10, 0]),
        (Missing(1.0, "image"), 15, [0, 0, 15]),
        (Missing(0.5, image_share=0.2), 100, [50, 40, 10]),
        (Missing(0.5, train=SplitMissing(0.1, "image"), test=SplitMissing(0.9)), 100, [90, 0, 10]),
    ],
)
def test_the_counts_are_exact(missing, count, expected):
    assert np.bincount(drawn(missing, count), minlength=3).tolist() == expected


def test_the_draw_follows_the_seed_and_the_split_and_grows_with_the_ratio():
    codes = drawn(Missing(0.7))
    assert (codes == drawn(Missing(0.7))).all()
    assert (codes != drawn(Missing(0.7), seed=1)).any() and (codes != drawn(Missing(0.7), split="test")).any()
    assert codes[drawn(Missing(0.3)) > 0].all()


def test_what_is_really_missing_stays_so_and_counts():
    given = np.array([2] * 10 + [0] * 90, dtype=np.int8)
    codes = Missing(0.3, "text").draw("val", 0, given, np.arange(100))
    assert (codes[:10] == 2).all() and np.bincount(codes).tolist() == [70, 20, 10]
    assert (Missing(0.05).draw("val", 0, given, np.arange(100)) == given).all()


@pytest.mark.parametrize(
    ("size", "expected"),
    [((480, 640), (384, 512)), ((1000, 300), (608, 192)), ((9, 9), (384, 384)), ((1, 5000), (32, 608))],
)
def test_images_are_scaled_as_published(size, expected):
    assert fitted(*size, 384) == expected


def test_pixels_equal_those_of_vilts_own_processor():
    transformers = pytest.importorskip("transformers")
    data = ready(HatefulMemes, root=memes())
    data.adapt(type("Bicubic", (Model,), {"preprocessing": Model.preprocessing | {"interpolation": "bicubic"}})())
    images = [Image.open(f"memes/img/{number:05}.png") for number in range(20)]
    expected = transformers.ViltImageProcessorPil(size={"shortest_edge": 64})(images, return_tensors="pt")
    got = whole(data)[0]
    assert torch.equal(got["pixel_mask"], expected["pixel_mask"].bool())
    torch.testing.assert_close(got["pixel_values"], expected["pixel_values"], atol=1e-5, rtol=0)


def test_a_missing_image_is_white_at_its_own_size_and_a_missing_text_is_cls_sep(hub):
    full, lacking = (
        whole(ready(UPMCFood101, root=food(), tokenizer=str(hub / "bert"), missing=Missing(r)))[0] for r in (0, 0.7)
    )
    assert lacking["missing"].bincount().tolist() == [8, 8, 8]
    assert torch.equal(full["pixel_mask"], lacking["pixel_mask"])
    for row, code in enumerate(lacking["missing"]):
        white = full["pixel_mask"][row].float().expand(3, -1, -1)
        assert torch.equal(lacking["pixel_values"][row], white if code == 2 else full["pixel_values"][row])
        ours, own = (each["input_ids"][row][each["attention_mask"][row] == 1].tolist() for each in (lacking, full))
        assert ours == ([2, 3] if code == 1 else own)


def test_simulation_varies_only_complete_training_samples():
    data, seen = ready(UPMCFood101, root=food(), missing=Missing(0.5, "text", simulate=True)), []
    for seed in range(20):
        seed_cpu(seed)
        seen.append(whole(data)[0]["missing"])
    complete = torch.from_numpy(data.datasets["train"].codes == 0)
    assert (torch.stack(seen)[:, ~complete] == 1).all()
    assert all(55 < count < 105 for count in torch.stack(seen)[:, complete].flatten().bincount())
    assert whole(data, "test")[0]["missing"].bincount().tolist() == [6, 6]


def test_a_flip_leaves_the_padding_on_the_right():
    data = ready(UPMCFood101, root=food(), augment=PhotoAugment(flip=True))
    plain, flipped = whole(data)[0], whole(data, draws=Draws((0,), 0, 24, 24))[0]
    turned = 0
    for before, after, width in zip(
        plain["pixel_values"], flipped["pixel_values"], plain["pixel_mask"][:, 0].sum(1), strict=True
    ):
        turned += (mirrored := torch.equal(before[..., :width].flip(2), after[..., :width]))
        assert (mirrored or torch.equal(before, after)) and not after[..., width:].any()
    assert 4 < turned < 20


def test_food_honours_its_json_files():
    root = food()
    names = {
        split: [f"{name}_{n}.jpg" for name in COLOURS for n in numbers]
        for split, numbers in (("train", range(5)), ("val", (6, 7)), ("test", (8,)))
    }
    (root / "split.json").write_text(json.dumps(names | {"test": [*names["test"], "untitled_1.jpg"]}))
    (root / "class_idx.json").write_text(json.dumps({"blue_cake": 2, "red_pie": 0, "green_soup": 1}))
    data = ready(UPMCFood101, root=root, val_fraction=0.5)
    assert data.info.classes == list(COLOURS) and data.info.sizes == {"train": 15, "val": 6, "test": 3}
    assert whole(data, "val")[1].tolist() == [0, 0, 1, 1, 2, 2]
    assert pickle.loads(pickle.dumps(data.datasets["val"]))[0][1] == 0  # as a spawned worker gets it


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("class_idx.json", {"red_pie": 0, "green_soup": 1}, "line 17: .* has no class 'blue_cake'"),
        ("class_idx.json", {"red_pie": 1, "green_soup": 2, "blue_cake": 3}, "from 0 and without gaps"),
        ("split.json", {"train": ["red_pie_1.jpg"], "val": ["red_pie_1.jpg"]}, "both train and val"),
        ("split.json", {"train": ["red_pie_1"]}, "The first is 'red_pie_1'"),
        ("split.json", {"training": []}, "the split 'training'"),
        ("split.json", [], "must hold a JSON object"),
    ],
)
def test_faults_in_those_files_are_named(file, content, message):
    (food() / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        ready(UPMCFood101, root="food")


def test_an_empty_cell_is_missing_but_an_absent_file_is_a_mistake():
    table = food() / "texts" / "train_titles.csv"
    rows = read_csv(table)
    rows[0][0], rows[1][1], rows[2][0] = "", "", "red_pie_typo.jpg"
    write_csv(table, rows)
    with pytest.raises(InputError, match=r"1 of 23 images(.|\n)*line 3: train/red_pie/red_pie_typo\.jpg"):
        ready(UPMCFood101, root="food")
    assert whole(ready(UPMCFood101, root="food", allow_absent_images=True))[0]["missing"][:4].tolist() == [2, 1, 2, 0]
    assert whole(ready(UPMCFood101, root="food", skip_damaged=True))[0]["missing"][:4].tolist() == [2, 1, 0, 0]
    job = ["+recipe=vilt_food101", "data.tokenizer=null", "data.image_size=32", "data.allow_absent_images=true"]
    assert "3 of them so in the files" in cli("check", *job, "data.root=food", "data.val_fraction=0").err
    assert "has no texts" in refused("check", *job, "data.root=food/images")


def test_all_of_the_real_titles_parse(shared):
    rows, root = read_csv(shared / "data" / "upmc_test_titles.csv"), Path("upmc")
    (root / "texts").mkdir(parents=True)
    (root / "texts" / "train_titles.csv").write_bytes((shared / "data" / "upmc_test_titles.csv").read_bytes())
    (root / "images" / "train" / rows[0][2]).mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(root / "images" / "train" / rows[0][2] / rows[0][0])
    data = ready(UPMCFood101, root=root, allow_absent_images=True)
    split = data.datasets["train"]
    assert len(split) == len(rows) == 22_716 and len(data.info.classes) == 101
    got = [(split.text(index), data.info.classes[split.encoded[index]]) for index in range(len(split))]
    assert got == [(title.strip(), name) for _, title, name in rows]


def test_each_plot_is_a_sample_and_a_film_has_one_code():
    data = ready(MMIMDb, root=films(), missing=Missing(0.5))
    assert data.info.sizes == {"train": 18, "val": 9, "test": 9}
    inputs, targets = whole(data)
    assert targets.shape == (18, 23) and [row.nonzero().flatten().tolist() for row in targets[:4]] == [
        [0],
        [1, 22],
        [1, 22],
        [0, 1],
    ]
    codes = inputs["missing"].view(6, 3)  # a film of one plot, then one of two
    assert torch.equal(codes[:, 1], codes[:, 2]) and codes[:, :2].flatten().bincount().tolist() == [6, 3, 3]


def test_films_in_one_folder_and_a_film_without_its_file():
    root = films()
    for path in list((root / "labels").iterdir()):
        path.rename(root / "images" / path.name)
    (root / "labels").rmdir()
    (root / "images").rename(root / "dataset")
    assert ready(MMIMDb, root=root).info.sizes["train"] == 18
    (root / "dataset" / "0000003.json").unlink()
    with pytest.raises(InputError, match=r"Cannot read .*0000003\.json"):
        ready(MMIMDb, root=root)


@pytest.mark.parametrize("tables", ["", "data"])
def test_memes_are_tested_only_where_there_are_labels(tables):
    folder = memes(tables=tables) / tables
    data = ready(HatefulMemes, root="memes")
    assert data.info.sizes == {"train": 20, "val": 10} and data.info.classes == ["not_hateful", "hateful"]
    assert whole(data, "val")[1].tolist() == [0, 1] * 5
    (folder / "test_seen.jsonl").write_text((folder / "dev.jsonl").read_text())
    assert ready(HatefulMemes, root="memes").info.sizes["test"] == 10
    (folder / "dev.jsonl").write_text((folder / "dev.jsonl").read_text().replace('"label": 1', '"label": 2'))
    with pytest.raises(InputError, match="line 2: the label must be 0 or 1, not '2'"):
        ready(HatefulMemes, root="memes")


def test_a_table_tells_empty_cells_from_mistyped_paths():
    table = pairs(labels=True)
    rows = read_csv(table)
    rows[1][0], rows[2][1] = "", ""
    write_csv(table, rows)
    assert whole(ready(ImageTextTable, train=table))[0]["missing"][:3].tolist() == [2, 1, 0]
    for row, message in (
        (["nope.png", "a", "red_pie"], r"line 29: nope\.png"),
        (["", "", "red_pie"], "line 29 has neither"),
    ):
        write_csv(table, [*rows, row])
        with pytest.raises(InputError, match=message):
            ready(ImageTextTable, train=table)


def test_images_in_parquet_may_be_null():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    image = (pairs().parent / "0.png").read_bytes()
    columns = {"image": [None, image, None, image, None], "text": ["a"] * 5, "label": list("xyxyx")}
    parquet.write_table(arrow.table(columns), "t.parquet")
    data = ready(ImageTextTable, train="t.parquet")
    inputs = whole(data)[0]
    assert inputs["missing"].tolist() == [2, 0, 2, 0, 2]
    data.require_readable()
    assert torch.equal(inputs["pixel_values"][1], inputs["pixel_values"][3])
