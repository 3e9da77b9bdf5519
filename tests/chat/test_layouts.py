"""Reading chat files: their layouts, their kinds, and the messages for those that are malformed."""

import csv
import gzip
import json
from pathlib import Path

import pytest

from tests.chat.support import turns, write_rows
from trainctl.data.text.dialogues import DialogueLayout, read_dialogues
from trainctl.utils.errors import InputError

SYSTEM = {"role": "system", "content": "S"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
ROWS = [
    {"messages": turns('Say "é",\nplease', "é")},
    {"messages": [SYSTEM, *turns("1.10", "null", "And?", "[1, 2]")]},
]


def read(path, **columns):
    return list(read_dialogues(Path(path), DialogueLayout(**columns)))


def read_row(row, **columns):
    (dialogue,) = read(write_rows("rows.jsonl", [row]), **columns)
    return dialogue


def write_csv(path, rows, cell=json.dumps, **dialect):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([list(rows[0]), *(map(cell, row.values()) for row in rows)])


def write_parquet(path, rows):
    arrow = pytest.importorskip("pyarrow", reason="needs the data extra")
    pytest.importorskip("pyarrow.parquet").write_table(arrow.Table.from_pylist(rows), path)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": turns("Q", "A"), "prompt": "Q", "text": "Q A"}, turns("Q", "A")),
        ({"messages": turns([{"type": "text", "text": "Q"}], [{"type": "text", "value": "A"}])}, turns("Q", "A")),
        ({"messages": turns("Q"), "response": "A"}, turns("Q", "A")),
        ({"messages": [SYSTEM, *turns("Q", "A")], "system": "other"}, [SYSTEM, *turns("Q", "A")]),
        ({"conversations": SHAREGPT, "system": "S", "tools": ""}, [SYSTEM, *turns("Q", "A")]),
        ({"instruction": "Q", "input": "France", "output": "A"}, turns("Q\nFrance", "A")),
        ({"instruction": "Q", "input": "", "output": "A", "system": None}, turns("Q", "A")),
        ({"instruction": "", "input": "France", "output": "A"}, turns("France", "A")),
        ({"instruction": "Q", "context": "France", "response": "A"}, turns("Q\nFrance", "A")),
        ({"instruction": turns("Q"), "input": "France", "output": "A"}, turns("Q\nFrance", "A")),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]]}, turns("q", "a", "Q", "A")),
        ({"input": "Q", "output": "A"}, turns("Q", "A")),
        ({"prompt": "Q", "completion": "A"}, turns("Q", "A")),
        ({"prompt": [SYSTEM, *turns("Q")], "completion": turns("", "A")[1:]}, [SYSTEM, *turns("Q", "A")]),
        ({" Question": "Q", "ANSWER": 0}, turns("Q", "0")),
        ({"prompt": "Q", "completion": '{"from": "Rome", "value": 3}'}, turns("Q", '{"from": "Rome", "value": 3}')),
        (
            {"prompt": '[{"content": "x"}]', "completion": '{"role": "user"}'},
            turns('[{"content": "x"}]', '{"role": "user"}'),
        ),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, turns("Q", "A")),
    ],
)
def test_a_layout_is_recognised(row, expected):
    assert read_row(row).whole() == expected


def test_a_number_stays_as_it_was_written():
    Path("rows.jsonl").write_text('{"question": "Q", "answer": 1.10}')
    assert read("rows.jsonl")[0].whole() == turns("Q", "1.10")


def test_named_columns_win_over_the_usual_ones():
    row = {"Ask Me": "Q", "text": "A", "facts": "F", "rules": "S", "messages": turns("x", "y"), "output": "z"}
    columns = {"prompt_column": "ask me", "response_column": "text", "input_column": "facts", "system_column": "rules"}
    assert read_row(row, **columns).whole() == [SYSTEM, *turns("Q\nF", "A")]
    assert read_row({"chat": SHAREGPT, "messages": turns("x", "y")}, messages_column="chat").whole() == turns("Q", "A")
    pair = read_row(
        {"text": "Q", "good": "A", "bad": "B"}, prompt_column="text", chosen_column="good", rejected_column="bad"
    )
    assert pair.messages + pair.rejected == turns("Q", "B")


def test_sharegpts_calls_and_observations_are_openais():
    call = {"name": "add", "arguments": {"a": 1}}
    conversation = [
        {"from": "function_call", "value": json.dumps(call)},
        {"from": "observation", "value": [{"sum": 1}]},
    ]
    dialogue = read_row({"conversations": conversation, "tools": '[{"name": "add"}]'})
    assert dialogue.tools == [{"type": "function", "function": {"name": "add"}}]
    assert dialogue.whole() == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": '[{"sum": 1}]'},
    ]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Q", "chosen": "yes", "rejected": "yet"}, turns("Q")),
        ({"instruction": "Q", "input": "I", "output": "A", "chosen": "yes", "rejected": "yet"}, turns("Q\nI")),
        ({"system": "S", "question": "Q", "chosen": "yes", "rejected": "yet"}, [SYSTEM, *turns("Q")]),
        ({"prompt": turns("Q"), "chosen": turns("", "yes")[1:], "rejected": turns("", "yet")[1:]}, turns("Q")),
        ({"conversations": SHAREGPT[:1], "chosen": {"from": "gpt", "value": "yes"}, "rejected": "yet"}, turns("Q")),
        ({"chosen": turns("Q", "A", "R", "yes"), "rejected": turns("Q", "A", "R", "yet")}, turns("Q", "A", "R")),
        (
            {"chosen": turns("", "A", "R", "yes")[1:], "rejected": turns("", "A", "R", "yet")[1:]},
            turns("", "A", "R")[1:],
        ),
        (
            {"prompt": "Q", "messages": turns("Q", "yes"), "chosen": turns("Q", "yes"), "rejected": turns("Q", "yet")},
            turns("Q"),
        ),
        ({"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " yes", "rejected": " yet"}, turns("Q")),
        (
            {
                "chosen": "\n\nHuman: Q\n\nAssistant: A\n\nB\n\nHuman: R\n\nAssistant: yes",
                "rejected": "\n\nHuman: Q\n\nAssistant: A\n\nB\n\nHuman: R\n\nAssistant: yet",
            },
            turns("Q", "A\n\nB", "R"),
        ),
    ],
)
def test_a_preference_is_cut_at_a_turn(row, prompt):
    dialogue = read_row(row)
    assert dialogue.messages == prompt
    assert dialogue.chosen == [{"role": "assistant", "content": "yes"}]
    assert dialogue.rejected == [{"role": "assistant", "content": "yet"}]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("rows.jsonl", write_rows),
        ("lines.json", write_rows),
        ("lines.txt", write_rows),
        ("array.json", lambda path, rows: path.write_text(json.dumps(rows, indent=2))),
        ("windows.json", lambda path, rows: path.write_text(json.dumps(rows, ensure_ascii=False), "utf-8-sig")),
        ("wide.json", lambda path, rows: path.write_text(json.dumps(rows, ensure_ascii=False), "utf-16")),
        ("rows.jsonl.gz", lambda path, rows: path.write_bytes(gzip.compress(write_rows(path, rows).read_bytes()))),
        ("array.json.gz", lambda path, rows: path.write_bytes(gzip.compress(json.dumps(rows).encode()))),
        ("rows.csv", write_csv),
        ("pandas.tsv", lambda path, rows: write_csv(path, rows, repr, delimiter="\t")),
        ("rows.parquet", write_parquet),
    ],
)
def test_every_kind_of_file_gives_the_same_turns(name, write):
    write(Path(name), ROWS)
    assert [dialogue.whole() for dialogue in read(name)] == [row["messages"] for row in ROWS]


def test_a_spreadsheet_keeps_alpacas_input():
    rows = [{"Instruction": "Q; or", "Input": text, "Output": "A"} for text in ("", "two\nlines")]
    write_csv("rows.csv", rows, str, delimiter=";")
    assert [dialogue.whole() for dialogue in read("rows.csv")] == [turns("Q; or", "A"), turns("Q; or\ntwo\nlines", "A")]


def test_parquet_does_not_give_a_call_the_arguments_of_other_calls():
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "say", "arguments": {"text": "hi"}}]
    replies = [{"role": "assistant", "content": None, "tool_calls": [call]} for call in calls]
    write_parquet("rows.parquet", [{"messages": [*turns("Q"), reply]} for reply in replies])
    assert [dialogue.whole()[1]["tool_calls"][0]["function"] for dialogue in read("rows.parquet")] == calls


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [}', " is not valid JSON"),
        ('"Hi"', " must be a JSON object"),
        ('{"title": "Hi"}', ": the row has no 'messages', 'conversations', 'instruction' or 'prompt', but: 'title'"),
        ('{"messages": "Hi"}', ": 'messages' must be a list or an object"),
        ('{"messages": ["Hi"]}', ": turn 1 of 'messages' must be an object"),
        ('{"messages": [{"role": "chef", "content": "Hi"}]}', ": turn 1 of 'messages' has the role 'chef'"),
        ('{"messages": [{"role": "user", "txt": "Hi"}]}', ": turn 1 of 'messages' has no 'content'"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "has a part of type 'image'"),
        ('{"messages": [{"role": "user", "content": [{"txt": "Hi"}]}]}', "has a part with no 'text'"),
        ('{"messages": [{"role": "assistant", "content": "Hi", "weight": 0.5}]}', "has the weight 0.5"),
        (
            '{"messages": [{"role": "assistant", "tool_calls": [{}]}]}',
            ": the call in turn 1 of 'messages' has no 'name'",
        ),
        ('{"instruction": "Q", "output": "A", "history": ["q"]}', ": 'history' must be a list of [prompt, response]"),
        ('{"instruction": "Q", "input": ["I"], "output": "A"}', ": the input must be a text, not a list"),
    ],
)
def test_a_malformed_row_is_named_by_file_and_line(line, message):
    Path("rows.jsonl").write_text(f"{json.dumps(ROWS[0])}\n\n{line}\n")
    with pytest.raises(InputError, match=r"^rows\.jsonl, line 3") as error:
        read("rows.jsonl")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("rows.json", json.dumps([ROWS[0], {"messages": [1]}], indent=1), {}, "rows.json, row 2: turn 1"),
        (
            "rows.csv",
            'messages\n"[{""role"": ""user"",\n""content"": ""Q""}]"\nHi\n',
            {},
            "rows.csv, line 4: 'messages'",
        ),
        ("rows.csv", "q,a\nQ,A\n", {}, "or 'prompt', but: 0 'q', 1 'a'.\nName its columns with data.prompt_column"),
        ("rows.csv", "q,a\nQ,A\n", {"prompt_column": "ask"}, "or 'ask', but: 0 'q', 1 'a'"),
        (
            "rows.jsonl",
            '{"prompt": "Q", "a": "A"}',
            {"response_column": "b"},
            "'data.response_column': rows.jsonl has no",
        ),
        ("rows.parquet", "PAR1 and no more", {}, "rows.parquet is not a valid Parquet file"),
        ("rows.jsonl", "{}", {"encoding": "utf-9"}, "there is no text encoding 'utf-9'"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, content, columns, message):
    Path(name).write_text(content)
    with pytest.raises(InputError) as error:
        read(name, **columns)
    assert message in str(error.value)


def test_a_gzip_file_that_is_cut_short_is_named():
    Path("rows.jsonl.gz").write_bytes(gzip.compress(json.dumps(ROWS[0]).encode())[:-12])
    with pytest.raises(InputError, match=r"Cannot read the table rows\.jsonl\.gz"):
        read("rows.jsonl.gz")
