"""How a table's cells and columns are read."""

import json
import math
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.inference.samples import table
from tests.support.commands import cli, refused
from tests.tabular.samples import JOB, customer_rows, customers, kinds, loaded, write
from trainctl.data.tabular.cells import GAPS, AmbiguousCell, BadCell, Gaps, Notation, to_value
from trainctl.utils.errors import InputError

KINDS = {"age": "number", "plan": "category", "joined": "date", "spend": "number"}


def changed(column, change, count=200):
    """Write the customers with one column replaced by `change(number, row)`."""
    rows = [row | {column: change(number, row)} for number, row in enumerate(customer_rows(count))]
    write("customers.csv", rows)
    return rows


def assert_same_data(first, second):
    assert first.datasets.keys() == second.datasets.keys()
    for split, dataset in first.datasets.items():
        torch.testing.assert_close(dataset.tensors, second.datasets[split].tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("text", "notation", "number"),
    [
        ("1,5", Notation("."), 1.5),
        ("1.234,5", Notation(), 1234.5),
        ("1 234,5 €", Notation(), 1234.5),
        ("1.234", Notation(), 1.234),
        ("1.234", Notation(",", thousands=True), 1234),
        ("1,234", Notation(","), 1.234),
        ("1,234", Notation(".", thousands=True), 1234),
        ("($1,234.50)", Notation(), -1234.5),
        ("-12%", Notation(), -12),
        ("1e-3", Notation(), 0.001),
    ],
)
def test_a_number(text, notation, number):
    assert to_value(text, "number", notation, Gaps(GAPS)) == number


@pytest.mark.parametrize(
    ("text", "day_first", "moment"),
    [
        ("2024-02-01", False, datetime(2024, 2, 1)),
        ("2024-02-01T12:00:00+02:00", None, datetime(2024, 2, 1, 10)),
        ("2024/2/1 6:30", None, datetime(2024, 2, 1, 6, 30)),
        ("2024-02", None, datetime(2024, 2, 1)),
        ("01.02.2024", None, datetime(2024, 2, 1)),
        ("01/02/24", True, datetime(2024, 2, 1)),
        ("01/02/2024 12:15 AM", False, datetime(2024, 1, 2, 0, 15)),
        ("1/13/1999", True, datetime(1999, 1, 13)),
        ("1-Feb-24", None, datetime(2024, 2, 1)),
        ("February 1, 2024", None, datetime(2024, 2, 1)),
    ],
)
def test_a_date(text, day_first, moment):
    days = to_value(text, "date", Notation(day_first=day_first), Gaps(GAPS))
    assert days == pytest.approx((moment - datetime(1970, 1, 1)) / timedelta(1), abs=1e-9)


@pytest.mark.parametrize(
    ("text", "kind", "notation", "error"),
    [
        ("1,234", "number", Notation(), AmbiguousCell),
        ("1,234", "number", Notation("."), AmbiguousCell),
        ("1.234", "number", Notation(","), AmbiguousCell),
        ("01/02/2024", "date", Notation(), AmbiguousCell),
        ("1e39", "number", Notation(), BadCell),
        ("inf", "number", Notation(), BadCell),
        ("2023-02-29", "date", Notation(), BadCell),
    ],
)
def test_a_cell_is_never_guessed(text, kind, notation, error):
    with pytest.raises(BadCell) as raised:
        to_value(text, kind, notation, Gaps(GAPS))
    assert raised.type is error


def test_scales_and_categories_are_those_of_the_training_rows_alone():
    rows = changed("age", lambda number, row: "" if number % 10 == 0 else row["age"])
    data = loaded(ignore_columns=["joined", "spend"], val_fraction=0.3)
    held = {row["customer_id"] for row in data.holdout_rows()}
    trained_on = [row for row in rows if row["customer_id"] not in held]
    ages = np.array([float(row["age"] or "nan") for row in trained_on])
    low, middle, high = np.nanpercentile(ages, [25, 50, 75])
    scaled = [0 if math.isnan(age) else 3 * math.asinh((age - middle) / ((high - low) / 1.349) / 3) for age in ages]
    numbers, categories, targets = data.datasets["train"].tensors
    np.testing.assert_allclose(numbers, np.column_stack([scaled, np.isnan(ages)]), atol=1e-6)
    learned = data.info.preprocessing["features"][1]["categories"]
    assert [learned[index - 1] for index in categories[:, 0]] == [row["plan"] for row in trained_on]
    assert [data.info.classes[index] for index in targets] == [row["left"] for row in trained_on]


def test_a_date_has_the_same_phase_a_week_later():
    customers()
    data = loaded(ignore_columns=["age", "spend", "plan"])
    rows = data.build_preprocessor(data.info.preprocessing)
    days = [date(2022, 3, 1), date(2022, 3, 8), date(2022, 3, 9)]
    numbers = rows.collate([rows.encode({"joined": day}) for day in days])["numbers"]
    assert numbers[0, 0] < numbers[1, 0] < numbers[2, 0]
    assert numbers[0, 3:].equal(numbers[1, 3:])
    assert not numbers[0, 3:].allclose(numbers[2, 3:])


def german(row):
    day = date.fromisoformat(row["joined"])
    spend = f"{float(row['spend']):,.2f} €".translate(str.maketrans(",.", ".,"))
    return row | {"joined": f"{day:%d.%m.%Y}", "spend": spend}


def american(row):
    day = date.fromisoformat(row["joined"])
    return row | {"joined": f"{day.month}/{day.day}/{day:%y}", "spend": f"${float(row['spend']):,.2f}"}


def test_a_table_reads_alike_however_it_was_saved():
    rows = customers()
    write("german.csv", list(map(german, rows)), delimiter=";", encoding="utf-8-sig")
    write("american.tsv", [american(row) | {"plan": row["plan"].upper() + "."} for row in rows], delimiter="\t")
    header, *lines = Path("customers.csv").read_text().splitlines()
    total = "Total,,,,12345,57"
    messy = ["Customers of 2024,,,,,", "", header.upper(), *lines[:50], ",,,,,", header.upper(), *lines[50:], total]
    Path("messy.csv").write_text("\r\n".join(messy), encoding="utf-16")
    typed = [row | {"age": int(row["age"]), "spend": float(row["spend"])} for row in rows]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, typed)))
    clean = loaded()
    assert kinds(clean) == KINDS
    for name in ("german.csv", "american.tsv", "messy.csv", "rows.jsonl"):
        assert_same_data(loaded(name), clean)
    assert_same_data(loaded(label_column=-1), clean)
    numbers = {"label_column": "spend", "label_type": "number"}
    assert_same_data(loaded("german.csv", **numbers), loaded(**numbers))


def test_parquet_with_its_own_types_reads_like_csv():
    arrow = pytest.importorskip("pyarrow", reason="needs the data extra")
    parquet = pytest.importorskip("pyarrow.parquet")
    rows = changed("age", lambda number, row: "" if number == 3 else row["age"])
    typed = [row | {"age": float(row["age"] or "nan"), "joined": date.fromisoformat(row["joined"])} for row in rows]
    parquet.write_table(arrow.Table.from_pylist(typed), "rows.parquet")
    assert_same_data(loaded("rows.parquet"), loaded())


def test_files_in_the_style_of_adult_read_like_clean_ones():
    rows = changed("plan", lambda number, row: "" if number % 9 == 0 else row["plan"])
    test_rows = customers("test.csv", 20, seed=1)
    Path("adult.data").write_text("".join(", ".join(cell or "?" for cell in row.values()) + "\n" for row in rows))
    Path("adult.test").write_text("|1x3 Cross validator\n" + "".join(", ".join(r.values()) + ".\n" for r in test_rows))
    clean = loaded(test="test.csv")
    assert_same_data(loaded("adult.data", test="adult.test", label_column=5), clean)
    named = loaded("adult.data", test="adult.test", column_names=list(rows[0]))
    assert_same_data(named, clean)
    assert kinds(named) == KINDS


def test_a_further_table_is_matched_by_name_and_has_its_own_notation():
    customers()
    rows = customers("test.csv", 30, seed=1)
    write("other.csv", [{name.title(): cell for name, cell in reversed(german(row).items())} for row in rows])
    assert_same_data(loaded(test="other.csv", label_column=5), loaded(test="test.csv"))
    write("unlabelled.csv", [{name: cell for name, cell in row.items() if name != "left"} for row in rows])
    assert "test" not in loaded(test="unlabelled.csv").datasets


@pytest.mark.parametrize(
    ("name", "cell", "taken_as"),
    [
        ("row", lambda number, row: number + 1, "is an identifier"),
        ("phone", lambda number, row: 4915100000000 + number**3, "is an identifier"),
        ("userId", lambda number, row: number // 2 * 77, "is an identifier"),
        ("note", lambda number, row: f"called on day {number} about the bill", "is free text"),
        ("country", lambda number, row: "DE", "has one value"),
        ("churned", lambda number, row: int(row["left"] == "yes"), "gives the label away, as a copy of it"),
        ("status", lambda number, row: {"yes": "gone", "no": "here"}[row["left"]], "gives the label away, as a copy"),
        ("shop_id", lambda number, row: number % 7, "category"),
        ("area", lambda number, row: f"0{1000 + number % 12}", "category"),
        ("rooms", lambda number, row: ["1", "2", "3", "4+"][number % 4], "category"),
        ("paid", lambda number, row: number * 7919 % 10007, "number"),
        ("score", lambda number, row: "-" if number % 2 else number / 8, "number"),
    ],
)
def test_what_a_column_is_taken_for(name, cell, taken_as):
    changed(name, cell)
    data = loaded()
    assert (kinds(data) | data.info.preprocessing["table"]["left_out"])[name].startswith(taken_as)
    assert kinds(loaded(category_columns=name))[name] == "category"


@pytest.mark.parametrize(
    "cell",
    [
        lambda number, row: str(date(2024, 1, 1) + timedelta(number)) if row["left"] == "yes" else "",
        lambda number, row: number % 50 + (100.5 if row["left"] == "yes" else 0),
        lambda number, row: f"{row['left']} {number % 4}",
    ],
    ids=["its gaps", "a threshold", "its categories"],
)
def test_a_column_that_predicts_the_label_is_named(cell):
    changed("closed", cell)
    result = cli("check", *JOB)
    assert "The column 'closed' gives the label away" in result.err
    assert result.out.count("gives the label away") == 1


def test_a_table_sorted_by_its_label_has_no_leak_but_a_number_in_another_unit_is_one():
    rows = [row | {"cents": round(float(row["spend"]) * 100)} for row in customer_rows()]
    write("customers.csv", sorted(rows, key=lambda row: row["left"]))
    assert loaded().info.preprocessing["table"]["predictors"] == []
    left_out = loaded(label_column="spend", label_type="number").info.preprocessing["table"]["left_out"]
    assert left_out.keys() == {"customer_id", "cents"}


def test_check_prints_each_column():
    changed("age", lambda number, row: "N/A" if number < 2 else str(20 + number % 50))
    lines = [line.split() for line in cli("check", *JOB, "data.val_fraction=0").out.splitlines()]
    assert ["customer_id", "left", "out", "it", "is", "an", "identifier"] in lines
    assert ["age", "number", "2", "20", "to", "69"] in lines
    assert ["plan", "category", "0", "basic,", "plus,", "premium"] in lines


def test_a_row_entered_twice_stays_on_one_side_even_with_another_id():
    rows = customer_rows(100)
    write("customers.csv", rows + [row | {"customer_id": "X" + row["customer_id"]} for row in rows])
    held = [row["customer_id"].removeprefix("X") for row in loaded(val_fraction=0.3).holdout_rows()]
    assert len(held) == 2 * len(set(held)) == 60


def test_rows_that_are_equal_by_chance_are_divided_like_any_others():
    rng = np.random.default_rng(0)
    rows = zip(*(rng.choice(list(values), 300) for values in ("abc", "xy", "01")), strict=True)
    table("customers.csv", [("deck", "sex", "left"), *rows])
    data = loaded(val_fraction=0.3)
    assert data.info.sizes["val"] == pytest.approx(90, abs=1)
    assert [len(data.datasets[split].tensors[0].unique(dim=0)) for split in ("train", "val")] == [6, 6]
    assert not data.copies


def test_folds_keep_groups_together_and_the_group_is_no_input():
    rows = changed("town", lambda number, row: f"t{number % 10}")
    town_of = {row["customer_id"]: row["town"] for row in rows}
    folds = [loaded(group_column="town", fold=fold) for fold in range(5)]
    towns = [{town_of[row["customer_id"]] for row in data.holdout_rows()} for data in folds]
    assert sorted(town for fold in towns for town in fold) == sorted(set(town_of.values()))
    assert kinds(folds[0]) == KINDS


def test_a_row_without_a_label_is_left_out_unless_the_marker_is_a_class():
    changed("left", lambda number, row: "NA" if number % 4 == 0 else row["left"])
    assert "Leaving out 50 rows without a label" in cli("check", *JOB).err
    assert loaded().info.classes == ["no", "yes"]
    assert loaded(gaps=[]).info.classes == ["NA", "no", "yes"]


def test_average_is_a_category_where_it_is_no_summary():
    rows = [{"grade": ["Good", "Average"][number % 2]} | row for number, row in enumerate(customer_rows())]
    write("customers.csv", rows)
    assert loaded(label_column="spend", label_type="number", val_fraction=0).info.sizes == {"train": 200}


def test_an_ambiguous_column_is_read_as_its_key_says():
    changed("joined", lambda number, row: f"{1 + number % 12:02}/{1 + number % 11:02}/2024")
    with pytest.raises(InputError, match=r"line 13: '12/01/2024' in the column 'joined'.*Set data.day_first"):
        loaded()
    days = [loaded(day_first=order).datasets["train"].samples.numbers["joined"][12] for order in (False, True)]
    assert days[1] - days[0] == 30
    changed("spend", lambda number, row: f"{1 + number % 9},{number:03}")
    with pytest.raises(InputError, match=r"Set data\.decimal=point or comma"):
        loaded()
    assert loaded(decimal="comma").datasets["train"].samples.numbers["spend"][1] == 2.001


@pytest.mark.parametrize(
    ("column", "cell", "overrides", "words"),
    [
        ("age", "unknown", [], "customers.csv, line 7: the column 'age' holds numbers, but 'unknown' is none"),
        ("joined", "2023-02-30", [], "line 7: the column 'joined' holds dates, but '2023-02-30' is none"),
        ("age", "1", ["data.number_columns=plan"], "line 2: 'basic' in the column 'plan' is not a number"),
        ("age", "1", ["data.label_column=lft"], "has no column 'lft'. Did you mean 'left'?"),
        ("age", "1", ["data.ignore_columns=[agee]"], "'data.ignore_columns'"),
        ("age", "1", ["data.ignore_columns=left"], "the column 'left' is the label"),
        ("age", "1", ["data.ignore_columns=[age,plan,joined,spend]"], "has no column to learn from"),
        ("age", "1", ["data.label_column=age"], "different numbers, such as"),
        ("age", "1", ["data.label_column=plan", "task=regression"], "For classes, use task=classification"),
        ("age", "1", ["data.column_names=[a,b]"], "has 2 names"),
        ("age", "1", ["data.val=short.csv"], "short.csv lacks columns that the model takes: 'joined', 'spend'"),
        ("age", "1", ["data.train=twice.csv"], "has 2 columns named 'age'"),
        ("age", "1", ["data.train=empty.csv"], "empty.csv has no rows"),
    ],
)
def test_a_fault_is_named(column, cell, overrides, words):
    changed(column, lambda number, row: cell if number == 5 else row[column])
    Path("short.csv").write_text("age,plan,left\n30,basic,no\n")
    Path("twice.csv").write_text("age,age,left\n30,31,no\n")
    Path("empty.csv").write_text("age,plan,left\n")
    assert words in refused("check", *JOB, *overrides)


@pytest.mark.parametrize("keys", [{"ignore_columns": "joined"}, {"category_columns": "age"}])
def test_the_choice_of_columns_leaves_the_hold_out_and_its_fingerprint(keys):
    customers()
    plain, other = loaded(), loaded(**keys)
    assert list(other.holdout_rows()) == list(plain.holdout_rows())
    assert other.info.fingerprints == plain.info.fingerprints
    trained = other.info
    other.setup(0, trained)
    assert other.info.fingerprints["val"] == trained.fingerprints["val"]


def test_a_label_that_reads_in_two_ways_is_read_as_in_training():
    table("houses.csv", [("rooms", "price"), *((n % 7, f"{1 + n % 3}.{n:03}.000") for n in range(30))])
    table("new.csv", [("rooms", "price"), (2, "250.000"), (3, "990.000")])
    data = loaded("houses.csv", test="new.csv", label_column="price", label_type="number")
    assert data.datasets["test"].tensors[-1].flatten().tolist() == [250_000, 990_000]


def test_dotted_dates_follow_their_column():
    changed("joined", lambda number, row: "02.13.2024" if number % 2 else "02.01.2024")
    days = np.unique(loaded().datasets["train"].samples.numbers["joined"])
    assert days.tolist() == [(date(2024, 2, day) - date(1970, 1, 1)).days for day in (1, 13)]


def test_a_measurement_called_an_index_is_a_number():
    changed("body_mass_index", lambda number, row: f"{18 + number * 7 % 90 / 10:.1f}")
    assert kinds(loaded())["body_mass_index"] == "number"
