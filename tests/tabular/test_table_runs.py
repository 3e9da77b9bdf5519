"""Runs on a table, from `fit` to an exported file."""

import json
import shutil
import signal
import tarfile
from datetime import date
from pathlib import Path

import numpy as np
import pytest

import trainctl
from tests.inference.samples import QUIET, predicted, scores, table
from tests.support import runs
from tests.support.commands import cli, refused, sabotage
from tests.tabular.samples import JOB, SHORT, customer_rows, customers, fit_table, write
from trainctl.utils.errors import InputError


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory):
    return tmp_path_factory.mktemp("table") / "run"


@pytest.fixture
def run(trained_once):
    """A classifier in `run`, and new customers in `new.csv`, which it returns. The training table is gone."""
    if not trained_once.exists():
        customers(count=400)
        fit_table("max_duration=200ba", "eval_interval=1dur", f"output_dir={trained_once}")
        Path("customers.csv").unlink()
    shutil.copytree(trained_once, "run")
    return customers("new.csv", 60, seed=1)


def confidences(rows):
    return [float(row["confidence"]) for row in rows]


def test_it_learns_and_predict_agrees_with_eval(run):
    rows = predicted("run", "new.csv")
    accuracy = np.mean([row["prediction"] == new["left"] for row, new in zip(rows, run, strict=True)])
    assert accuracy > 0.9
    assert scores("run", "data.val=new.csv")["val/accuracy"] == pytest.approx(accuracy)
    assert list(rows[0].items())[:2] == [("input", "new.csv, line 2"), ("customer_id", "C10000")]
    of_split = predicted("run", "--split", "test", "data.test=new.csv")
    assert [row["customer_id"] for row in of_split] == [row["customer_id"] for row in rows]
    assert confidences(of_split) == pytest.approx(confidences(rows), abs=1e-5)


def test_predict_matches_columns_by_name_and_takes_rows_from_python(run):
    expected = pytest.approx(confidences(predicted("run", "new.csv")), abs=1e-5)
    shuffled = [{"note": "x"} | {name.upper(): row[name] for name in ("spend", "plan", "age", "joined")} for row in run]
    write("other.txt", [row | {"SPEND": row["SPEND"].replace(".", ",")} for row in shuffled], delimiter=";")
    assert confidences(predicted("run", "other.txt")) == expected
    table("bare.csv", [list(row.values())[:-1] for row in run])
    assert "set data.header=false" in refused("predict", "run", "bare.csv")
    assert confidences(predicted("run", "bare.csv", "data.header=false")) == expected

    model = trainctl.load("run")
    typed = [row | {"age": np.int64(row["age"]), "joined": date.fromisoformat(row["joined"])} for row in run]
    for inputs in ("new.csv", shuffled, typed):
        assert confidences(model.predict(inputs)) == expected
    assert len(model.predict(typed[0])) == 1
    pandas = pytest.importorskip("pandas")
    frame = pandas.read_csv("new.csv", parse_dates=["joined"])
    assert confidences(model.predict(frame)) == expected
    gaps = [
        {"age": gap, "plan": gap, "joined": gap, "spend": gap} for gap in (None, np.nan, pandas.NA, pandas.NaT, "?")
    ]
    assert np.ptp(confidences(model.predict(gaps))) < 1e-6


def test_unseen_categories_are_named_and_bad_cells_can_be_skipped(run):
    write("new.csv", [run[0] | {"plan": "gold"}, run[0] | {"plan": "silver"}, run[0] | {"age": "old"}, run[0]])
    assert "new.csv, line 4: 'old' in the column 'age' is not a number" in refused("predict", "run", "new.csv")
    result = cli("predict", "run", "new.csv", "--skip-damaged", "--format", "jsonl")
    gold, silver, known = (json.loads(line)["confidence"] for line in result.out.splitlines())
    assert gold == silver != known
    assert result.err.count("categories that the model has not learned, such as 'gold'") == 1

    assert "takes the rows of a table" in refused("predict", "run", ".")
    model = trainctl.load("run")
    with pytest.raises(InputError, match="lacks columns that the model takes: 'joined', 'spend'"):
        model.predict({"age": 30, "plan": "basic"})
    with pytest.raises(InputError, match="may have a decimal mark or a thousands separator"):
        model.predict(run[0] | {"spend": "1,234"})
    with pytest.raises(InputError, match="has the sign %"):
        model.predict(run[0] | {"spend": "12%"})


def test_a_row_is_shown_as_it_was_written(run):
    preprocessor = trainctl.load("run").preprocessor
    row = {"age": "31", "plan": "plus", "joined": "2022-05-17", "spend": "412.25"}
    shown = preprocessor.decode(preprocessor.collate([preprocessor.encode(row)]))["text"]
    assert shown == "age: 31; plan: plus; joined: 2022-05-17; spend: 412.25"


def test_regression_predicts_in_the_labels_units():
    customers(count=300)
    rows = customers("new.csv", 40, seed=1)
    fit_table("task=regression", "data.label_column=spend", "max_duration=200ba", "eval_interval=1dur")
    values = [float(row["prediction"]) for row in predicted("run", "new.csv")]
    errors = np.abs(values - np.array([float(row["spend"]) for row in rows]))
    assert errors.mean() < 60  # always saying the median is off by about 300
    assert scores("run", "data.val=new.csv")["val/mae"] == pytest.approx(errors.mean(), rel=1e-4)
    assert scores("run")["val/mae"] == pytest.approx(runs.summary("run")["best"]["value"], rel=1e-5)


@pytest.mark.parametrize("ignored", ["[plan]", "[age,joined,spend]"])
def test_a_table_of_one_kind_of_column_with_several_labels(ignored):
    write("customers.csv", [row | {"old": int(int(row["age"]) > 60)} for row in customer_rows(60)])
    fit_table("task=multilabel", "data.label_column=[left,old]", f"data.ignore_columns={ignored}", "max_duration=4ba")
    assert trainctl.load("run").classes == ["left", "old"]
    assert len(predicted("run", "customers.csv")) == 60


def test_it_resumes_bit_for_bit_but_not_on_changed_rows():
    rows = customers()
    job = [*JOB, *SHORT, "logger=[csv,tensorboard]", "model.frequency_scale=1", "data.unseen_rate=0.2"]
    cli("fit", *job, "output_dir=whole")
    cli("fit", *job, *sabotage("SIGTERM", 13), "output_dir=parts", status=128 + signal.SIGTERM)
    write("customers.csv", [row | {"age": "33"} for row in rows[:5]] + rows[5:])
    assert "The data has changed" in refused("resume", "parts")
    write("customers.csv", rows)
    cli("resume", "parts")
    runs.assert_same_ending("parts", "whole")


def test_microbatches_hide_the_same_categories():
    customers()
    exact = ["model.dropout=0", "model.frequency_scale=1", "data.unseen_rate=0.3", "optimizer=sgd", "max_duration=8ba"]
    fit_table(*exact, "output_dir=whole")
    fit_table(*exact, "microbatch_size=5", "output_dir=parts")
    fit_table(*exact, "data.unseen_rate=0", "output_dir=plain")
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"), 1e-5)
    unseen = [runs.tensors(run)["embedding.weight"][0] for run in ("whole", "plain")]
    assert not unseen[0].allclose(unseen[1])


def test_starting_weights_are_matched_by_category(run):
    write("customers.csv", [row | {"plan": "gold"} if n % 2 else row for n, row in enumerate(customer_rows())])
    fit_table("load_weights=run", "optimizer.lr=0", "max_duration=1ba", "output_dir=next")

    def embedding(run, plan):
        model = trainctl.load(run)
        return model.model.embedding.weight[model.preprocessor.index_of("plan", plan)]

    assert all(embedding("run", plan).equal(embedding("next", plan)) for plan in ("basic", "plus", "premium"))


def test_a_model_of_another_kind_is_refused():
    customers()
    assert "Add model=table_mlp" in refused("fit", *JOB, "model=small_cnn")
    assert "needs data=table" in refused("fit", "model=table_mlp")


@pytest.mark.slow
def test_the_onnx_file_and_its_description_are_enough_to_predict():
    runtime = pytest.importorskip("onnxruntime", reason="needs the deploy extra")
    rows = customers()[:7]
    fit_table("model.frequency_scale=1", "data.ignore_columns=joined")
    cli("export", "run", "--format", "onnx", "--output", "model.onnx")
    (description,) = Path().glob("model*.json")
    age, plan, spend = json.loads(description.read_text())["preprocessing"]["features"]
    numbers = [
        [3 * np.arcsinh((float(row[each["name"]]) - each["centre"]) / each["spread"] / 3) for each in (age, spend)]
        for row in rows
    ]
    categories = [[1 + plan["categories"].index(row["plan"])] for row in rows]
    inputs = {"numbers": np.float32(numbers), "categories": np.int64(categories)}
    (logits,) = runtime.InferenceSession("model.onnx").run(None, inputs)
    expected = np.exp(logits).max(1) / np.exp(logits).sum(1)
    assert confidences(trainctl.load("run").predict(rows)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_short_run_on_adult_as_it_is_published_learns(shared):
    with tarfile.open(shared / "data" / "tables.tar.xz") as archive:
        archive.extractall(filter="data")
    files = ["data.train=adult/adult-train.csv", "data.test=adult/adult-test.csv", "data.label_column=14"]
    cli("fit", "+recipe=table", *files, "max_duration=500ba", "eval_interval=1dur", *QUIET, "output_dir=run")
    assert trainctl.load("run").info.sizes == {"train": 29_305, "val": 3_256, "test": 16_281}
    assert runs.summary("run")["metrics"]["test/accuracy"] > 0.85  # always saying <=50K gets 76.4%
