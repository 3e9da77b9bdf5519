"""What `check` says about chat files, and how they are split."""

import io
from contextlib import redirect_stdout

import pytest

from tests.chat.support import ANIMALS, DPO, SFT, save_model, turns, write_files, write_rows
from tests.support.commands import cli, refused
from trainctl.cli import main
from trainctl.data import Dialogues, Preferences
from trainctl.data.text.codec import TextCodec

pytest.importorskip("transformers", reason="needs the finetune extra")


@pytest.fixture(autouse=True)
def model(project):
    save_model("tiny", "gemma")


def checked(*overrides):
    result = cli("check", *overrides, "data.val_fraction=0")
    return result.out + result.err


def texts_of(data, split):
    """Each sample's first sequence, without its special tokens."""
    codec = TextCodec(data.info.preprocessing)
    return [codec.decode(sample.sequences[0].ids.tolist()) for sample in data.datasets[split]]


def test_check_shows_a_sample_the_lengths_and_what_is_lost():
    rows = [turns("Hi", "Yo\x1b", "A", "B"), turns("Hi", "o" * 40), turns("o" * 40, "Yo"), turns("Hi")]
    write_rows("chats.jsonl", [{"messages": messages, "source": "web"} for messages in rows])
    printed = checked(*SFT, "data.sequence_length=30")
    # 1 + 6 + 7 + 5 + 5 tokens in the first row, and 10 before the second's reply
    for line in (
        "train: 2 rows with 54 tokens, 26 of them trained. Tokens in a row: median 27, 95th percentile 30, most 30",
        "data.train: 1 row cut, and 2 rows left out with nothing to learn",
        "data.train: columns that are not read: 'source'",
        "chats.jsonl: 1 row cut to data.sequence_length=30 tokens. The first is line 2.",
        "chats.jsonl: 1 row left out for having nothing to learn within data.sequence_length=30. The first is line 3.",
        "chats.jsonl: 1 row left out for having no reply to learn. The first is line 4.",
        "  | <bos>u:\n  | Hi<eot>a:\n  | ⟦Yo\\x1b<eot>⟧u:\n  | A<eot>a:\n  | ⟦B<eot>⟧\n",
    ):
        assert line in printed


def test_check_shows_both_sides_of_a_preference_and_counts_the_flawed_ones():
    sides = [("yes", "no"), ("yes", "yes"), ("", "no"), (turns("A", "yes"), turns("B", "no"))]
    write_rows("preferences.jsonl", [{"prompt": "Hi", "chosen": good, "rejected": bad} for good, bad in sides])
    printed = checked(*DPO, "model.name=./tiny")
    prompt = "  | <bos>u:\n  | Hi<eot>a:\n"
    assert f"  chosen:\n{prompt}  | ⟦yes<eot>⟧\n  rejected:\n{prompt}  | ⟦no<eot>⟧\n" in printed
    for line, reason in enumerate(("equal sides", "an empty side", "sides that answer different prompts"), start=2):
        assert f"1 row left out for having {reason}. The first is line {line}." in printed


def test_check_escapes_what_its_output_cannot_encode():
    write_rows("chats.jsonl", [{"prompt": "Hi", "completion": "é"}])
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as output:
        assert main(["check", *SFT, "data.val_fraction=0"]) == 0
    assert rb"\u27e6\xe9<eot>\u27e7" in output.buffer.getvalue()


def test_check_states_the_template_that_a_base_model_gets():
    save_model("base", "none")
    write_rows("chats.jsonl", [{"prompt": "Hi", "completion": "Yo"}])
    printed = checked(*SFT, "model.name=./base")
    assert "base' has no chat template, so turns begin with '### User:' and '### Assistant:'." in printed
    assert "  | <bos>### User:\n  | Hi\n  | \n  | ### Assistant:\n  | ⟦Yo<eos>⟧\n" in printed


@pytest.mark.parametrize(
    ("recipe", "row", "message"),
    [
        (SFT, {"prompt": "Hi", "reply": "Yo"}, "Name the column of replies with data.response_column"),
        (SFT, {"text": "Once upon a time"}, "For plain text, use +recipe=gpt2_text"),
        (SFT, {"messages": turns("Hi", "Yo"), "label": False}, "1 row left out for having the label false"),
        (DPO, {"messages": turns("Hi", "Yo")}, "rows.jsonl, line 1: a preference needs 'chosen' and 'rejected'"),
        (DPO, {"ask": "Hi", "chosen": "A", "rejected": "B"}, "rows.jsonl, line 1: the row has no prompt"),
        (DPO, {"ask": "Hi", "system": "S", "chosen": "A", "rejected": "B"}, "line 1: the row has no prompt"),
    ],
)
def test_a_file_with_nothing_to_learn_is_refused_with_the_remedy(recipe, row, message):
    write_rows("rows.jsonl", [row])
    assert message in refused("check", *recipe, "model.name=./tiny", "data.train=rows.jsonl")


def test_each_file_has_its_own_layout():
    data = Dialogues(
        train=write_rows("train.jsonl", [{"q": "A", "r": "B", "output": "other"}]),
        val=write_rows("val.jsonl", [{"messages": turns("C", "D")}]),
        test=write_rows("test.jsonl", [{"q": "E", "r": "F", "instruction": "other"}]),
        tokenizer="./tiny",
        prompt_column="q",
        response_column="r",
    )
    data.setup(0)
    assert [texts_of(data, split) for split in data.datasets] == [["u:\nAa:\nB"], ["u:\nCa:\nD"], ["u:\nEa:\nF"]]
    assert data.describe_sample("val", 0) == {"input": "C"}


@pytest.mark.parametrize("module", [Dialogues, Preferences])
def test_the_hold_out_keeps_a_prompts_rows_together_whatever_their_order(module):
    rows = [{"prompt": animal, "chosen": f"{number}", "rejected": "no"} for number in range(3) for animal in ANIMALS]
    held = []
    for ordered in (rows, rows[::-1]):
        left_out = {"prompt": "bat", "chosen": "", "rejected": "no"}
        data = module(train=write_rows("rows.jsonl", [left_out, *ordered]), tokenizer="./tiny", val_fraction=0.25)
        data.setup(0)
        train, val = ([text[3:6] for text in texts_of(data, split)] for split in ("train", "val"))
        assert (len(train), len(val)) == (27, 9)
        assert not set(train) & set(val)
        assert [row["input"] for row in data.holdout_rows()] == val
        held.append(set(val))
    assert held[0] == held[1]


def test_the_cache_follows_the_content_the_template_and_the_length():
    write_files()
    assert "Tokenising" in checked(*SFT)
    assert "Tokenising" not in checked(*SFT)
    assert "Tokenising" in checked(*SFT, "data.sequence_length=40")
    save_model("tiny", "chatml")
    assert "| ⟦the cat<eot>⟧" in checked(*SFT).partition("<start>assistant")[2]
    write_rows("chats.jsonl", [{"messages": turns("Hi", "Yo")}])
    assert "⟦Yo<eot>⟧" in checked(*SFT)
