"""A chat model's replies, against `transformers` on one dialogue at a time."""

import io
import json
from decimal import Decimal
from pathlib import Path

import pytest

import trainctl
from tests.chat.support import (
    DPO,
    SFT,
    WHOLE_STEPS,
    dialogues,
    greedy_reply,
    open_pretrained,
    preferences,
    save_model,
    turns,
    write_files,
    write_rows,
)
from tests.support.commands import cli, refused
from trainctl.tasks.chat.exact_match import final_answer

pytest.importorskip("peft", reason="needs the finetune extra")
transformers = pytest.importorskip("transformers")

LENGTH = 10
# The model stays as it was published.
IDLE = [*WHOLE_STEPS, "optimizer.lr=1e-12", f"task.generation.max_new_tokens={LENGTH}", "output_dir=run"]
CHATS = dialogues()[:4]
QUESTIONS = [messages[:-1] for messages in CHATS]


@pytest.fixture(autouse=True)
def files(project):
    save_model("tiny", kind="qwen2")
    write_files()
    write_rows("val.jsonl", [{"messages": messages} for messages in CHATS])


def expected_replies(questions, **options):
    model, tokenizer = open_pretrained("tiny")
    return [greedy_reply(model, tokenizer, messages, LENGTH, **options) for messages in questions]


def predicted(*arguments):
    lines = cli("predict", "run", "--format", "jsonl", *arguments).out.split("\n")[:-1]
    return [json.loads(line)["prediction"] for line in lines]


def test_a_text_a_file_of_dialogues_and_a_split_are_answered():
    cli("fit", *SFT, *IDLE, "data.val=val.jsonl")
    write_rows("questions.jsonl", [{"messages": messages} for messages in QUESTIONS])

    expected = expected_replies(QUESTIONS)
    assert len(set(expected)) > 1
    assert predicted("--text", "Name the cat") == expected[:1]
    assert predicted("questions.jsonl") == expected
    assert predicted("val.jsonl", "--batch-size", "1") == expected
    assert predicted("--split", "val") == expected


def test_a_split_of_preferences_is_answered():
    cli("fit", *DPO, *IDLE, "model.name=./tiny", "data.val=preferences.jsonl")

    expected = expected_replies([turns(row["prompt"]) for row in preferences()])
    assert predicted("--split", "val") == expected
    assert predicted("preferences.jsonl") == expected


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "bloom", "mamba"])
def test_each_row_of_a_batch_ends_at_its_own_stop_token(kind):
    save_model("tiny", "inst", kind, tie_word_embeddings=False, initializer_range=0.3)
    stops = list(range(2, 260, 7))
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained("tiny")
    cli("fit", *SFT, *IDLE, "data.train=val.jsonl", "data.val_fraction=0", "batch_size=4", "model.lora.rank=null")
    questions = [messages[:-1] for messages in dialogues()[:6]]

    rows = trainctl.load("run").predict(questions)

    expected = expected_replies(questions, stops=stops)
    assert [row["prediction"] for row in rows] == expected
    assert expected != expected_replies(questions)


def test_a_model_without_positions_reads_as_long_a_prompt_as_it_may_be_trained_on():
    save_model("tiny", kind="bloom")
    cli("fit", *SFT, *IDLE)
    trained = trainctl.load("run")
    lengths = []
    trained.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].shape[1]))

    trained.predict("x" * 1100)

    assert lengths[0] > 1100


def test_a_sampled_reply_does_not_depend_on_its_batch():
    cli("fit", *SFT, *IDLE)

    together = predicted("val.jsonl", "task.generation.temperature=1")

    assert together == predicted("val.jsonl", "task.generation.temperature=1", "--batch-size", "1")
    assert together != predicted("val.jsonl")


def test_exact_match_scores_the_answers_of_generated_replies():
    write_rows("chats.jsonl", [{"messages": turns(f"Sum {number}", "so # 7")} for number in range(12)])
    replies = ["well # 7.0", "so # 8", "# 3 # $7", "so # 7 or 8", "x # 7."]
    write_rows("val.jsonl", [{"messages": turns(f"Sum {number}", reply)} for number, reply in enumerate(replies)])
    job = [*SFT, "model.lora.rank=null", "optimizer.lr=1e-2", "max_duration=30ba", "eval_interval=null"]
    cli("fit", *job, "data.val=val.jsonl", "output_dir=run")
    assert predicted("val.jsonl") == ["so # 7"] * 5

    scores = json.loads(cli("eval", "run", "--json", "task.exact_match_after='#'", "eval_batch_size=2").out)

    assert scores["val/exact_match"] == pytest.approx(3 / 5)
    assert "a reference has no '='" in refused("eval", "run", "task.exact_match_after='='")


@pytest.mark.parametrize(
    ("text", "marker", "answer"),
    [
        ("2 + 2\n#### 1,234.50\nMore", "####", Decimal("1234.5")),
        ("#### -3", "####", Decimal(-3)),
        ("#### 1,2", "####", "1,2"),
        ("Answer: Paris ", "Answer:", "Paris"),
        ("18", "####", None),
        (" two\nlines ", "", "two\nlines"),
    ],
)
def test_the_final_answer(text, marker, answer):
    assert final_answer(text, marker) == answer


def test_the_predictions_callback_and_the_prompts_log_replies():
    cli("fit", *SFT, *IDLE, "data.val=val.jsonl", "+callback=predictions", "task.prompts=[Hello]")

    shown = Path("run/samples/predictions/step-000001.txt").read_bytes().decode()
    sample = Path("run/samples/step-000001.txt").read_bytes().decode()
    for messages, reply in zip(CHATS, expected_replies(QUESTIONS), strict=True):
        assert f"predicted: {reply}" in shown
        assert f"expected: {messages[-1]['content']}" in shown
    assert expected_replies([turns("Hello")])[0] in sample


def test_predict_takes_the_column_keys_of_training():
    cli("fit", *SFT, *IDLE)
    dialogue = [{"role": "system", "content": "Growl"}, *turns("Name the cat")]
    write_rows("odd.jsonl", [{"body": "Name the cat", "persona": "Growl", "talk": dialogue}])

    expected = expected_replies([dialogue])
    assert expected != expected_replies([dialogue[1:]])
    assert "data.prompt_column" in refused("predict", "run", "odd.jsonl")
    assert predicted("odd.jsonl", "data.prompt_column=body", "data.system_column=persona") == expected
    assert predicted("odd.jsonl", "data.messages_column=talk") == expected
    assert "no column 'mood'" in refused(
        "predict", "run", "odd.jsonl", "data.prompt_column=body", "data.system_column=mood"
    )


def test_rows_of_json_on_standard_input_are_warned_of(monkeypatch):
    cli("fit", *SFT, *IDLE)
    monkeypatch.setattr("sys.stdin", io.StringIO("{cat}\n" + Path("val.jsonl").read_text()))

    messages = cli("predict", "run", "-").err

    assert messages.count("looks like JSON") == 1
    assert "line 2 looks like JSON" in messages


def test_the_sample_of_an_evaluation_is_printed_without_its_template():
    assert "'Name the cat' -> " in cli("fit", *SFT, *IDLE, "task.prompts=[Name the cat]").err
