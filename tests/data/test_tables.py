import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainctl.data.io.numerals import BadNumber, read_numbers
from trainctl.data.io.tables import read_table
from trainctl.utils.errors import InputError

ROWS = [("Crème brûlée, très bon", "NA"), ('he said "no"; twice', "null"), ("two\nlines", "007"), ("1.10", "1.10")]
NAMES, NUMBERS = {"text": "text", "label": "label"}, {"text": 0, "label": 1}


def written(rows=ROWS, header=("text", "label"), **options):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **options}).writerows([header, *rows] if header else rows)
    return buffer.getvalue()


def read(content, columns=NAMES, name="t.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [tuple(row.cells.values()) for row in read_table(name, columns, **options)]


FORMS = {
    "clean": written(),
    **{name: written().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    **{name: written().encode(name) for name in ("cp1252", "mac_roman", "cp850")},
    "crlf": written().replace("\n", "\r\n"),
    "cr": written().replace("\n", "\r"),
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "excel unicode text": written(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "sep line": "sep=;\n" + written(delimiter=";"),
    "header case": written(header=(" TEXT", "Label ")),
    "title": "My reviews\n\n" + written(),
    "padded title": "My reviews;\n;\n" + written(delimiter=";"),
    "blank rows": "\n" + written([ROWS[0], ("", ""), (), *ROWS[1:], ("", "")]) + "  \n",
    "empty last column": written([(*row, "") for row in ROWS], ("text", "label", "")),
    "joined files": written(ROWS[:2]) + "\ufeff" + written(ROWS[2:]),
    "no final newline": written().rstrip(),
}


@pytest.mark.parametrize("columns", [NAMES, NUMBERS], ids=["names", "numbers"])
@pytest.mark.parametrize("form", FORMS)
def test_a_saved_table_reads_like_a_clean_one(form, columns):
    assert read(FORMS[form], columns) == ROWS


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("title", ["", "My reviews\n"])
def test_no_header(delimiter, title):
    assert read(title + written(header=None, delimiter=delimiter), NUMBERS) == ROWS


def test_the_header_can_be_declared():
    assert read("a,b\nx,y\n", NUMBERS, header=True) == [("x", "y")]
    assert read("text,label\nx,y\n", NUMBERS, header=False) == [("text", "label"), ("x", "y")]


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["Очень хороший фильм, всем советую", "Скучно и слишком долго", "Это было прекрасно"]),
        ("cp932", ["とても良い映画でした", "退屈で長すぎると思います", "これは素晴らしい作品です"]),
        ("gb18030", ["这是一部非常好的电影", "我觉得太长了而且很无聊", "大家都应该去看一看"]),
        ("euc_kr", ["정말 좋은 영화였습니다", "너무 길고 지루했어요", "모두에게 추천합니다"]),
        ("cp1252", ["it’s “fine” – really", "Größe über alles", "¿Qué? É São Paulo"]),
    ],
)
def test_legacy_encodings_are_read_and_named(encoding, texts, capsys):
    rows = [(text, "a") for text in texts]
    assert read(written(rows).encode(encoding)) == rows
    assert "is not UTF-8, so it is read as" in capsys.readouterr().err


def test_the_encoding_can_be_declared():
    assert read("text,label\nłódź,a\n".encode("cp1250"), encoding="cp1250") == [("łódź", "a")]


def test_typed_quotes_and_spaces():
    typed = 'text, label\n"Hi" he said, a\n "x, y" , b\n5" nails, c\n'
    assert read(typed) == [('"Hi" he said', "a"), ("x, y", "b"), ('5" nails', "c")]


def test_stray_quotes_in_a_tsv_swallow_no_rows():
    rows = [('"open', "a"), ("plain", "b"), ('close"', "c"), ('"again', "d")]
    assert read("".join(f"{text}\t{label}\n" for text, label in rows), NUMBERS, "t.tsv") == rows


def test_one_column_keeps_its_commas():
    expected = [("well, no",), ("yes",), ("a; b",)]
    assert read("Text\nwell, no\nyes\na; b\n", NAMES, optional=["label"]) == expected
    assert read("well, no\nyes\na; b\n", NUMBERS, optional=["label"]) == expected


def test_json_lines_and_arrays():
    records = [{"Text": text, "label": label} for text, label in ROWS]
    assert read("\ufeff" + "\r\n\r\n".join(map(json.dumps, records)), name="t.jsonl") == ROWS
    assert read(json.dumps(records, indent=1), name="t.json") == ROWS
    mixed = '{"text": 1.10, "label": true}\n{"text": null, "label": ["a", 2]}\n{"text": "x"}'
    assert read(mixed, name="t.jsonl") == [("1.10", "true"), ("", ["a", "2"]), ("x", "")]


def test_parquet():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"id": [1, 2], "Text": ["a", None], "label": [7, 8]}), "t.parquet")
    rows = list(read_table("t.parquet", NAMES))
    assert [row.cells for row in rows] == [{"text": "a", "label": "7"}, {"text": "", "label": "8"}]
    assert rows[1].place == "t.parquet, row 2"


def test_line_numbers_are_the_editors():
    Path("t.csv").write_text("Title\n\n" + written())
    assert [row.line for row in read_table("t.csv", NAMES)] == [4, 5, 6, 8]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "text,label\na,b\nwell, no,c\n", "t.csv, line 3 has 3 cells"),
        ("t.csv", 'text,label\na,b\n"open,c\nd,e\n"f",g\n', "t.csv, line 3: a quote is not closed"),
        ("t.csv", "review,label\na,b\n", "no column 'text'. It has: 0 'review', 1 'label'.\nSet data.text_column"),
        ("t.tsv", "fine\t1\ndull\t0\n", "or to numbers if it has no header"),
        ("t.csv", "text,label,label\na,b,c\n", "2 columns named 'label'"),
        pytest.param("t.csv", ("text,label\n" + "é,a\n" * 3000).encode() + b"\xe9,c\n", "is not all in", id="mixed"),
        ("t.xlsx", b"PK\x03\x04rest", "Save its table as CSV"),
        ("t.jsonl", '{"text": "a", "label": "b"}\n{"text": \n', "t.jsonl, line 2 is not valid JSON"),
        ("t.jsonl", '{"text": "a", "label": "b"}\n"c"\n', "t.jsonl, line 2 must be a JSON object"),
    ],
)
def test_faults_name_the_file_and_line(name, content, message):
    with pytest.raises(InputError) as error:
        read(content, name=name)
    assert message in str(error.value)


CELLS = st.text(st.sampled_from('ab,;"\n é'), min_size=1, max_size=8).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    assert read(written(rows, delimiter=delimiter), name=str(tmp_path_factory.getbasetemp() / "any.csv")) == rows


def test_real_tables_agree_with_the_csv_module(shared):
    path = shared / "data" / "upmc_test_titles.csv"
    with path.open(encoding="utf-8", newline="") as file:
        expected = [[cell.strip().strip("\ufeff\u200b") for cell in row] for row in csv.reader(file)]
    assert len(expected) == 22_716
    assert [list(row.cells.values()) for row in read_table(path, {"image": 0, "text": 1, "label": 2})] == expected
    assert sum(1 for _ in read_table(shared / "data" / "sst2" / "train.tsv", NUMBERS)) == 6920


def test_reading_needs_no_torch():
    code = "import sys, trainctl.data.io.tables; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("column", "numbers"),
    [
        (["1.5", "-2", "1e3", ".5", "1.234"], [1.5, -2, 1000, 0.5, 1.234]),
        (["1,5", "1,234", "−2"], [1.5, 1.234, -2]),
        (["1,234.5", "2,000"], [1234.5, 2000]),
        (["1.234,5", "2.000", "1 000"], [1234.5, 2000, 1000]),
    ],
)
def test_numbers_of_any_country(column, numbers):
    assert list(read_numbers(column).values()) == numbers


@pytest.mark.parametrize("column", [["1,234", "7"], ["1,5", "1.5"], ["nan"], ["1e99"], ["12%"], ["-"]])
def test_doubtful_numbers_are_refused(column):
    with pytest.raises(BadNumber):
        read_numbers(column)
