"""`trainctl predict`: every kind of input, and output that is whole and safe to open."""

import io
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.inference.samples import fit, labels, parsed, photo, photos, predicted, reviews, scores, snapshot, table
from tests.support import runs, toys
from tests.support.commands import cli, job, refused
from tests.support.processes import Process
from trainctl.inference.predict.reader import Item
from trainctl.inference.predict.rows import write_rows
from trainctl.runner.restore import load


def test_folders_are_searched_to_any_depth_and_other_files_are_counted(photo_run):
    made = {
        photo("new/a.JPG", "red"): "red",
        photo("new/deep/er/b.png", "blue"): "blue",
        photo("c.png", "green"): "green",
    }
    for name in ("notes.txt", "deep/clip.mov", ".DS_Store", "._a.JPG"):
        Path("new", name).write_text("x")
    result = cli("predict", photo_run, "new/", "c.png", "--output", "out/labels.csv", "--batch-size", "2")
    rows = parsed(Path("out/labels.csv").read_text())
    assert [(row["input"], row["prediction"]) for row in rows] == list(made.items())
    assert list(rows[0]) == ["input", "prediction", "confidence"]
    assert result.out == "" and "Skipped 2 other files" in result.err and "3 rows" in result.err


def test_confidences_give_the_loss_that_eval_reports(photo_run):
    made = photos("other", 3, seed=40)
    rows = [
        json.loads(line) for line in cli("predict", photo_run, "other", "--top-k=9", "--format=jsonl").out.splitlines()
    ]
    chances = [{row[f"prediction{k}"]: row[f"confidence{k}"] for k in ("", "_2", "_3")} for row in rows]
    assert all(list(each.values()) == sorted(each.values(), reverse=True) and len(each) == 3 for each in chances)
    loss = -np.mean([np.log(each[made[row["input"]]]) for row, each in zip(rows, chances, strict=True)])
    assert loss == pytest.approx(
        json.loads(cli("eval", photo_run, "data.root=other", "--json").out)["val/loss"], abs=1e-5
    )


def test_the_keys_that_act_on_a_prediction_can_be_set(photo_run, pair_run):
    photos("new", 1, seed=70)
    plain, mirrored = (predicted(photo_run, "new", *keys) for keys in ((), ["task.tta=mirror"]))
    loss = -np.log([float(row["confidence"]) for row in mirrored]).mean()
    assert plain != mirrored
    assert loss == pytest.approx(scores(photo_run, "data.root=new", "task.tta=mirror")["val/loss"], abs=1e-6)
    assert "mirror_shift" in refused("predict", photo_run, "new", "task.tta=flip")
    assert labels(pair_run, "new/red/0.png", "--text=warm", "task.threshold=0")[0].count("|") == 4


def test_image_paths_are_relative_to_their_table_or_list(photo_run, monkeypatch):
    photo("set/img/a.png", "red"), photo("set/img/b.png", "blue")
    table("set/t.csv", [("id", "Image"), (1, "img/a.png"), (2, "img\\b.png")], delimiter=";")
    Path("set/list.txt").write_text("img/b.png\n\nimg/a.png\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("set/img/a.png\n"))
    assert labels(photo_run, "set/t.csv", "set/list.txt", "-") == ["red", "blue", "blue", "red", "red"]
    assert labels(photo_run, table("ids.csv", [("image",), ("b",)]), "data.root=set/img") == ["blue"]


def test_a_damaged_image_is_named_and_the_earlier_output_is_kept(photo_run):
    photos("new", 2)
    Path("new/red/1.png").write_bytes(Path("new/red/1.png").read_bytes()[:200])
    Path("labels.csv").write_text("earlier")
    before = snapshot(".")
    message = refused("predict", photo_run, "new", "--output", "labels.csv", "--batch-size=2")
    assert "new/red/1.png" in message and "--skip-damaged" in message
    refused("predict", photo_run, "new", "--output", "made/for/it.csv")
    assert snapshot(".") == before
    result = cli("predict", photo_run, "new", "--skip-damaged")
    assert len(parsed(result.out)) == 5 and "new/red/1.png" in result.err and "Skipped 1 of 6" in result.err
    assert "None of the 1" in refused("predict", photo_run, "new/red/1.png", "--skip-damaged")


def test_a_missing_image_is_named_with_its_row(photo_run):
    table("t.csv", [("image",), (photo("a.png", "red"),), ("gone.png",)])
    assert "t.csv, line 3" in (message := refused("predict", photo_run, "t.csv")) and "gone.png" in message


def test_literal_text(text_run):
    texts = ["warm and funny", "dull/slow", "", "-awful- dull", "great " * 2000, "see http://x.org/warm.txt funny"]
    rows = predicted(text_run, *texts, "--text", "awful.csv")
    assert [row["input"].lstrip("'") for row in rows] == [*texts, "awful.csv"]
    assert [row["prediction"] for row in rows if row["input"]] == ["good", "bad", "bad", "good", "good", "bad"]


@pytest.mark.parametrize("typo", ["reviws.csv", "my reviews.TSV", "data/new", "./nothing", "/no/such", "new/"])
def test_a_mistyped_path_is_not_taken_for_text(text_run, typo):
    Path("data").mkdir(), Path("reviews.csv").touch()
    result = cli("predict", text_run, "fine", typo, status=2)
    assert typo in result.err and "--text" in result.err and result.out == ""
    assert typo != "reviws.csv" or "Did you mean 'reviews.csv'" in result.err


def test_unlabelled_tables_in_every_form_keep_their_rows(text_run):
    import pyarrow as arrow
    from pyarrow import parquet

    texts = ["warm, funny", "NA", 'dull\n"slow"', "", "great café"]
    wanted = predicted(text_run, *texts)
    table("a.csv", [("id", "Review"), *enumerate(texts)], delimiter=";", encoding="utf-16")
    table("b.tsv", [("text", "label"), *((text, "unknown") for text in texts)], delimiter="\t")
    table("c.csv", [("id", "body"), *enumerate(texts)])
    table("d.csv", list(enumerate(texts)))
    Path("e.jsonl").write_text("".join(json.dumps({"review": text}) + "\n" for text in texts))
    parquet.write_table(arrow.table({"review": texts}), "f.parquet")
    for arguments in (
        "a.csv",
        "b.tsv",
        "c.csv data.text_column=body",
        "d.csv data.text_column=1",
        "e.jsonl",
        "f.parquet",
    ):
        assert predicted(text_run, *arguments.split()) == wanted, arguments
    assert "1 of the 5 rows have an empty text" in cli("predict", text_run, "e.jsonl").err
    assert "no column 'review'" in (message := refused("predict", text_run, "c.csv")) and "data.text_column" in message


def test_a_table_with_a_header_is_read_by_name_even_if_training_had_none():
    table("train.tsv", [(label, text) for text, label in reviews(32)], delimiter="\t")
    fit("data=text_table", "data.train=train.tsv", "data.text_column=1", "data.label_column=0", "model=small_text")
    (
        table("named.csv", [("text", "id"), ("warm great", "dull")]),
        table("bare.tsv", [("?", "dull slow")] * 2, delimiter="\t"),
    )
    assert labels("run", "named.csv", "bare.tsv") == ["good", "bad", "bad"]


def test_a_txt_file_has_a_text_a_line_and_a_folder_a_text_a_file(text_run):
    Path("docs").mkdir()
    Path("docs/a.txt").write_text("warm, funny\r\n\r\ngreat, review, warm\r\n", encoding="utf-8-sig")
    Path("headed.txt").write_text("id\treview\n1\tdull\n")
    assert [row["input"] for row in predicted(text_run, "docs/a.txt", "headed.txt")] == [
        "warm, funny",
        "great, review, warm",
        "dull",
    ]
    assert [(row["input"], row["prediction"]) for row in predicted(text_run, "docs")] == [("docs/a.txt", "good")]


def test_an_image_with_a_text_gets_several_labels(pair_run):
    table("t.csv", [("image", "text"), (photo("a.png", "red"), "warm funny"), (photo("b.png", "blue"), "dull slow")])
    rows = predicted(pair_run, "t.csv")
    assert [set(row["prediction"].split("|")) for row in rows] == [{"red", "good"}, {"blue", "bad"}]
    assert all(0.5 < float(each) <= 1 for each in rows[0]["confidence"].split("|"))
    row = json.loads(cli("predict", pair_run, "a.png", "--text", "warm funny", "--format", "jsonl").out)
    assert (row["input"], row["text"], set(row["prediction"])) == ("a.png", "warm funny", {"red", "good"})
    assert "--text" in refused("predict", pair_run, "a.png")


def test_regression_gives_a_column_of_numbers_for_each_target(number_run):
    good, bad = predicted(number_run, "the film is warm funny", "the film is dull slow")
    assert float(good["prediction_price"]) > 700 and float(bad["prediction_price"]) < 300
    assert float(bad["prediction_frost"]) == pytest.approx(-45, abs=12)


def test_arrays_match_the_model_run_by_hand():
    cli("fit", *job(), "output_dir=run")
    model, inputs = toys.mlp(), toys.points(5, 7).tensors[0]
    model.load_state_dict(runs.tensors("run", which="best"))
    np.save("many.npy", inputs[:4].numpy().astype(">f8")), np.save("one.npy", inputs[4].numpy())
    rows, wanted = predicted("run", "many.npy", "one.npy"), model(inputs).softmax(1).max(1)
    assert [row["input"] for row in rows] == [*(f"many.npy[{index}]" for index in range(4)), "one.npy"]
    assert [int(row["prediction"]) for row in rows] == wanted.indices.tolist()
    assert [float(row["confidence"]) for row in rows] == pytest.approx(wanted.values.tolist(), abs=1e-6)

    np.save("wide.npy", np.zeros((2, 7))), np.save("nan.npy", np.full((1, 6), np.nan))
    np.save("objects.npy", np.array([{}] * 6), allow_pickle=True)
    for name, words in (("wide", "[2, 7]"), ("nan", "NaN for nan.npy[0]"), ("objects", "numbers")):
        assert words in refused("predict", "run", f"{name}.npy")
    assert ".npy" in refused("predict", "run", photo("a.png", "red"))


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_a_nan_does_not_pass_for_an_empty_answer(task):
    Path("wide.py").write_text(
        "import toys, torch\ndef data():\n    x = toys.points().tensors[0]\n"
        "    return torch.utils.data.TensorDataset(x, (x[:, :3] > 0).float())"
    )
    cli("fit", *job(val=0), "data.train={_target_:wide.data}", f"task={task}", "output_dir=run")
    np.save("nan.npy", np.full((1, 6), np.nan))
    assert "NaN for nan.npy[0]" in refused("predict", "run", "nan.npy")


def test_a_model_that_cannot_take_channels_last_still_predicts():
    Path("flat.py").write_text(
        "import torch\n\nclass Net(torch.nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.conv = torch.nn.Conv2d(3, 3, 15)\n\n"
        "    def forward(self, x):\n        return self.conv(x).view(len(x), -1)[:, :3]\n"
    )
    cli("fit", *job("pictures", None), "model._target_=flat.Net", "output_dir=run")
    np.save("x.npy", torch.zeros(2, 3, 16, 16).numpy())
    assert len(predicted("run", "x.npy")) == 2


@pytest.mark.parametrize("cell", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "＝1"])
def test_a_formula_stays_text_in_csv_and_is_untouched_in_json(cell):
    rows = [{"input": cell, cell: cell, "prediction": "-1", "value": -0.5, "text": "a;=1"}]
    write_rows(rows, Path("a.csv"), "csv"), write_rows(rows, Path("a.jsonl"), "jsonl")
    guarded = f"'{cell}"
    assert parsed(Path("a.csv").read_text()) == [
        {"input": guarded, guarded: guarded, "prediction": "-1", "value": "-0.5", "text": "a;=1"}
    ]
    assert '"a;=1"' in Path("a.csv").read_text()
    assert [json.loads(Path("a.jsonl").read_text())] == rows


def test_a_file_name_that_is_not_utf8_is_written_readably():
    write_rows([{"input": os.fsdecode(b"caf\xe9.png")}], Path("a.jsonl"), "jsonl")
    assert os.fsencode(json.loads(Path("a.jsonl").read_text())["input"]) == b"caf\xe9.png"


def test_the_output_never_replaces_an_input_or_a_file_of_the_run(text_run):
    table("t.csv", [("review",), ("warm",)])
    Path("link.csv").symlink_to("t.csv")
    shutil.copytree(text_run, "run")
    before = snapshot(".")
    for output in ("t.csv", "./link.csv", "run/metrics.csv", f"run/{runs.summary('run')['best_checkpoint']}/x.csv"):
        assert "Choose another" in refused("predict", "run", "t.csv", "--output", output)
    assert snapshot(".") == before


def test_a_named_pipe_is_written_and_not_replaced(text_run):
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    cli("predict", text_run, "warm", "--output", "pipe")
    reader.join(30)
    assert parsed(received[0])[0]["prediction"] == "good" and Path("pipe").is_fifo()


def test_rows_come_before_the_inputs_end(text_run):
    taken = []
    endless = (taken.append(index) or Item({"input": 0}, {"text": "warm"}) for index in range(10**9))
    assert next(load(text_run).stream(endless, batch_size=4))["prediction"] == "good"
    assert len(taken) == 4


def test_a_stop_signal_leaves_no_partial_output(text_run):
    table("big.csv", [("review",), *[("warm funny",)] * 300_000])
    process = Process("predict", text_run, "big.csv", "--output", "out/labels.csv", "--batch-size=1")
    process.until(lambda: any(path.stat().st_size for path in Path().glob("out/.partial*/*")))
    process.send(signal.SIGTERM)
    process.wait(128 + signal.SIGTERM)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "INPUT"),
        ("a.png --top-k 0", "--top-k"),
        ("a.png --output x.xlsx", ".csv"),
        ("a.png --output .", "folder"),
        ("a.png --output a.png/x.csv", "Cannot write"),
        ("a.png --output a.png --format csv", "overwrite"),
        ("a.png --device tpu", "not a device"),
        ("a.png --device cuda:99", "no device"),
        ("a.png --text hello", "takes an image"),
        ("a.png batch_size=4", "does not take"),
        ("a.png data.encoding=klingon", "klingon"),
        ("a.pgn", "Did you mean 'a.png'"),
        ("empty", "no images"),
    ],
)
def test_mistakes_are_named(photo_run, arguments, words):
    photo("a.png", "red"), Path("empty").mkdir()
    assert words in refused("predict", photo_run, *arguments.split())
