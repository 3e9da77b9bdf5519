import json
from pathlib import Path

import pytest
import torch

from tests.data.making import COLOURS, QUICK, batch_of, class_folders, labels_in, ready, reviews, table
from tests.support import runs
from tests.support.commands import cli, refused
from tests.support.meta import meta_steps
from trainctl.data import ImageFolder, ImageTable, ImageTextTable, TextTable
from trainctl.data.preprocessors import bundled_preprocessor
from trainctl.data.text.tokenizer import words
from trainctl.models import SmallText
from trainctl.utils.errors import InputError

TEXT_JOB = ["fit", "data=text_table", "data.train=t.csv", "model=small_text", *QUICK, "output_dir=run"]


def texts(rows, header=("text", "label"), trained=None, **options):
    options.setdefault("val_fraction", 0)
    return ready(TextTable(train=table("t.csv", [header, *rows] if header else rows), **options), trained=trained)


def labelled(labels, **options):
    return texts([(f"text {index}", label) for index, label in enumerate(labels)], **options)


def image_rows(each=4):
    root = class_folders("set/photos", each)
    return [(f"photos/{name}/{path.name}", name) for name in COLOURS for path in sorted((root / name).iterdir())]


def test_an_image_table_equals_the_folder():
    rows = [(path.replace("/", "\\") if "red" in path else path.removesuffix(".png"), n) for path, n in image_rows()]
    listed = ready(ImageTable(train=table("set/t.csv", [("Image", "Label"), *rows])))
    runs.assert_close(batch_of(listed, "train"), batch_of(ready(ImageFolder(root="set/photos")), "train"))
    elsewhere = table("t.csv", [("image", "label"), *rows])
    assert ready(ImageTable(train=elsewhere, root="set")).info.sizes == listed.info.sizes
    with pytest.raises(InputError, match=r"12 of 12 images[\s\S]*Set data.root"):
        ready(ImageTable(train=elsewhere))


def test_a_mistyped_path_is_named_with_its_line():
    path = table("set/t.csv", [("image", "label"), *image_rows(), ("photos/typo.png", "red"), ("", "red")])
    with pytest.raises(InputError, match=r"t.csv, line 14: photos/typo.png\n.*line 15: \(empty\)"):
        ready(ImageTable(train=path))
    assert sum(ready(ImageTable(train=path, skip_damaged=True)).info.sizes.values()) == 12


def test_images_inside_parquet():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"image": {"bytes": Path("set", path).read_bytes(), "path": None}, "label": n} for path, n in image_rows()]
    parquet.write_table(arrow.Table.from_pylist(rows), "t.parquet")
    expected = batch_of(ready(ImageFolder(root="set/photos")), "train")
    runs.assert_close(batch_of(ready(ImageTable(train="t.parquet")), "train"), expected)


def test_labels_stay_text():
    data = labelled(["NA", "null", "007", "7", " NA "])
    assert data.info.classes == ["007", "7", "NA", "null"]
    assert labels_in(data, "train") == ["NA", "null", "007", "7", "NA"]
    assert labelled(["ice cream", "ice\xa0cream", "caf\xe9", "cafe\u0301"]).info.classes == ["café", "ice cream"]


def test_other_splits_keep_the_numbers_and_refuse_unknown_classes(capsys):
    val, test = table("v.csv", [("label", "text"), ("c", "x")]), table("u.csv", [("text",), ("no label",)])
    data = labelled("abcabc", val={"one": val, "two": val}, test=test)
    assert data.info.sizes == {"train": 6, "val_one": 1, "val_two": 1}
    assert batch_of(data, "val_two")[1].tolist() == [2]
    assert "the test split" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"v.csv, line 2: the training split has no class 'c'"):
        labelled("abab", val=val)


def test_a_lone_table_is_scored_whole_unless_it_is_the_runs_own():
    own = texts(reviews(), val_fraction=0.2)
    runs.assert_close(batch_of(texts(reviews(), val_fraction=0.2, trained=own.info), "val"), batch_of(own, "val"))
    other = table("other.csv", [("text", "label"), ("great unheard", "good")])
    scored = ready(TextTable(train=other), trained=own.info)
    inputs, targets = batch_of(scored, "val")
    vocabulary = own.info.preprocessing["tokenizer"]["vocabulary"]
    assert ([vocabulary[token] for token in inputs["input_ids"][0]], targets.tolist()) == (["great", "<unk>"], [1])
    assert ready(TextTable(train=None, test=other), trained=own.info).info.sizes == {"test": 1}


def test_an_unusual_header_over_numbered_columns_is_asked_about():
    numbered = {"text_column": 0, "label_column": 1}
    with pytest.raises(InputError, match="line 1 may be a header"):
        texts(reviews(), ("review", "verdict"), **numbered)
    assert texts(reviews(), None, **numbered).info.sizes == {"train": 60}


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["a|b", "c", "", "b | a | a"], {}),
        (["a;b", "c", "", "b;a;"], {}),
        (["a, b", "c", "", "b,a"], {}),
        (["['a', 'b']", '["c"]', "[]", "['b' 'a']"], {}),
        (["a b", "c", "", "b  a"], {"label_separator": " "}),
    ],
)
def test_several_labels_in_a_cell(labels, options):
    data = labelled(labels, label_type="multi", **options)
    assert data.info.classes == ["a", "b", "c"]
    assert batch_of(data, "train")[1].tolist() == [[1, 1, 0], [0, 0, 1], [0, 0, 0], [1, 1, 0]]


def test_several_labels_in_columns_or_lists():
    rows, expected = [("x", 1, "TRUE"), ("y", "", "no"), ("z", 0, "x")], [[1, 1], [0, 0], [0, 1]]
    data = texts(rows, ("text", "spam", "Rude"), label_type="multi", label_column=["spam", "rude"])
    assert (data.info.classes, batch_of(data, "train")[1].tolist()) == (["spam", "rude"], expected)
    for lists in (expected, [["p", "q"], [], ["q"]]):
        Path("t.jsonl").write_text("\n".join(json.dumps({"text": "x", "label": each}) for each in lists))
        data = ready(TextTable(train="t.jsonl", label_type="multi", val_fraction=0))
        assert batch_of(data, "train")[1].tolist() == expected


def test_numbers():
    data = texts([("x", "1,5", 10), ("y", "2,5", 30)], ("text", "a", "b"), label_type="number", label_column=["a", "b"])
    assert batch_of(data, "train")[1].tolist() == [[1.5, 10], [2.5, 30]]
    assert (data.info.classes, data.info.num_classes) == (None, 2)
    assert (data.info.extra["target_mean"], data.info.extra["target_std"]) == ([2, 20], [0.5, 10])


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("classification", [index / 7 for index in range(20)], "Use task=regression"),
        ("classification", ["a|b", "a", "b|c", "c"], "Use task=multilabel"),
        ("classification", [f"note {index}" for index in range(20)], "Is data.label_column right?"),
        ("classification", ["a", "b", "", "a"], "t.csv, line 4 has no label"),
        ("multilabel", ["a", "b", "a"], "Use task=classification"),
        ("regression", ["cat", "dog"], "For classes, use task=classification"),
        ("regression", [1, 2, "n/a"], "t.csv, line 4: the task is regression, but the label 'n/a' is not a number"),
    ],
)
def test_labels_that_do_not_fit_the_task_are_named(task, labels, message):
    table("t.csv", [("text", "label"), *(("some text", label) for label in labels)])
    assert message in refused(*TEXT_JOB, f"task={task}")


def test_class_names_may_hold_commas_and_fractions():
    assert len(labelled(["tench, Tinca tinca", "goldfish, Carassius"] * 3).info.classes) == 2
    assert labelled(["0.5", "1.5"] * 6).info.classes == ["0.5", "1.5"]
    assert len(labelled(["a|b", "a", "b"], label_type="single").info.classes) == 3


def test_the_vocabulary_comes_from_training_rows_only_and_travels():
    val = table("v.csv", [("text", "label"), ("secret secret great", "good"), ("", "bad"), ("Dull!", "bad")])
    data = texts(reviews(), val=val, max_length=2)
    assert "secret" not in data.info.preprocessing["tokenizer"]["vocabulary"]
    inputs = batch_of(data, "val")[0]
    assert inputs["attention_mask"].tolist() == [[1, 1], [0, 0], [1, 1]]
    rebuilt = bundled_preprocessor(json.loads(json.dumps(data.info.preprocessing)))
    samples = [rebuilt.encode(text=text) for text in ("secret secret great", "", "Dull!")]
    runs.assert_close(rebuilt.to_model(rebuilt.collate(samples)), inputs)
    assert [(field.name, field.column) for field in rebuilt.fields] == [("text", "text")]


def test_words_of_several_scripts():
    assert words("Crème's OK! 映画 नमस्ते") == ["crème", "'", "s", "ok", "!", "映", "画", "नमस्ते"]


@pytest.mark.slow
def test_a_hugging_face_tokenizer_travels_whole():
    transformers = pytest.importorskip("transformers")
    vocabulary = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "so", "film", "gre", "##at", ","]
    reference = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)})
    reference.save_pretrained("tokenizer")
    data = texts(reviews(6), tokenizer="tokenizer", max_length=9)
    expected = reference([text for text, _ in reviews(6)], padding=True, truncation=True, max_length=9)
    inputs = batch_of(data, "train")[0]
    assert {name: part.tolist() for name, part in inputs.items()} == {name: expected[name] for name in inputs}
    assert data.info.extra["vocab_size"] == 10
    Path("tokenizer").rename("gone")
    assert bundled_preprocessor(data.info.preprocessing).encode(text="great")["text"] == [1, 7, 8, 2]


def test_padding_does_not_change_the_logits():
    model, ids = SmallText(3, vocab_size=9).eval(), torch.tensor([[4, 5, 6]])
    padded = model(torch.tensor([[4, 5, 6, 8, 0]]), torch.tensor([[1, 1, 1, 0, 0]]))
    runs.assert_close(padded, model(ids), 1e-6)


def test_text_trains_for_a_number_of_tokens():
    table("t.csv", [("text", "label"), *reviews()])
    total = sum(len(words(text)) for text, _ in reviews())
    cli(*TEXT_JOB, "data.val=t.csv", f"max_duration={5 * total}tok")
    assert (runs.summary("run")["step"], runs.summary("run")["best"]["value"]) == (5 * 8, 1)


def test_a_model_for_the_other_kind_of_input_is_refused():
    table("t.csv", [("text", "label"), *reviews()])
    assert "model=small_text" in refused("fit", "data=text_table", "data.train=t.csv")
    assert "data=text_table" in refused("fit", "model=small_text")
    table("set/t.csv", [("image", "text", "label"), *((path, "x", name) for path, name in image_rows())])
    assert "model=small_text" in refused("fit", "data=image_text_table", "data.train=set/t.csv")


def test_pairs_need_both_the_image_and_the_text():
    rows = [(p, f"it is {size}", f"{size} {name}") for p, name in image_rows(6) for size in ("big", "small")]
    path = table("set/t.tsv", rows, delimiter="\t")
    columns = {"image_column": 0, "text_column": 1, "label_column": 2}
    inputs = batch_of(ready(ImageTextTable(train=path, **columns)), "val")[0]
    assert list(inputs) == ["pixel_values", "input_ids", "attention_mask"]
    job = ["data=image_text_table", f"data.train={path}", *(f"data.{key}={at}" for key, at in columns.items())]
    cli("fit", *job, "data.augment=true", "model=small_text", *QUICK, "max_duration=15ep", "output_dir=run")
    assert runs.summary("run")["best"]["value"] == 1


def test_multilabel_trains():
    rows = [(f"{a} and {b}", f"{a}|{b}") for a in ("cat", "dog", "owl") for b in ("red", "tan")] * 8
    table("t.csv", [("text", "label"), *rows])
    cli(*TEXT_JOB, "task=multilabel", "task.class_weights=balanced", "max_duration=8ep", "data.val=t.csv")
    assert (runs.summary("run")["best"]["metric"], runs.summary("run")["best"]["value"]) == ("val/f1", 1)


def test_regression_trains_on_large_numbers():
    prices = {"hut": 50_000, "flat": 200_000, "villa": 900_000}
    table("t.csv", [("text", "label"), *[(f"a {name}", price) for name, price in prices.items()] * 16])
    cli(*TEXT_JOB, "task=regression", "task.metrics=[r2]", "max_duration=8ep", "data.val=t.csv")
    assert runs.summary("run")["best"]["value"] < 60_000
    assert runs.summary("run")["metrics"]["val/r2"] > 0.95


@pytest.mark.parametrize(
    "options",
    [
        ["task.class_weights=balanced"],
        ["task=multilabel", "task.class_weights=balanced", "data.label_column=[label,other]"],
        ["task=regression"],
    ],
    ids=["classification", "multilabel", "regression"],
)
def test_a_step_keeps_to_its_device_and_never_waits(options):
    rows = [(path, name, int(name == "red"), 1) for path, name in image_rows()]
    table("set/t.csv", [("image", "text", "label", "other"), *rows])
    job = ["data=image_text_table", "data.train=set/t.csv", "data.augment=true", "model=small_text", *QUICK]
    assert meta_steps([*job, *options]).clock.step == 2
