"""`load_weights` matches rows by what they stand for."""

from pathlib import Path

import pytest

import trainctl
from tests.data.making import table
from tests.support import runs
from tests.support.commands import cli

TEXT = ["data=text_table", "model=small_text", "data.val_fraction=0", "accelerator=cpu"]
STILL = ["optimizer.lr=0", "max_duration=1ba", "output_dir=second"]
ROWS = [(f"{'good' if index % 2 else 'bad'} film {index % 5}", ("no", "yes")[index % 2]) for index in range(40)]


@pytest.mark.parametrize("source", ["first", "first.safetensors"])
def test_more_words_and_another_class_leave_the_old_ones_logits(source):
    cli(
        "fit", *TEXT, f"data.train={table('a.csv', [('text', 'label'), *ROWS])}", "max_duration=9ba", "output_dir=first"
    )
    cli("export", "first", "--output", "first.safetensors")
    more = table("b.csv", [("text", "label"), *ROWS, *[("all about anything", "maybe")] * 50])
    err = cli("fit", *TEXT, f"data.train={more}", f"load_weights={source}", *STILL).err
    assert "matched by token" in err and "2 of 3 are loaded, and these are new: 'maybe'" in err

    def logits(run):
        trained = trainctl.load(run)
        outputs = trained.model(**trained.preprocessor.collate([trained.preprocessor.encode(text="good film 3")]))
        return dict(zip(trained.classes, outputs[0].tolist(), strict=True))

    assert {name: logits("second")[name] for name in ("no", "yes")} == pytest.approx(logits("first"), abs=1e-6)


def test_a_regression_predicts_as_it_did_on_data_with_another_mean():
    def prices(name, factor):
        return table(name, [("text", "label"), *((text, factor * index) for index, (text, _) in enumerate(ROWS))])

    cli("fit", *TEXT, "task=regression", f"data.train={prices('a.csv', 1)}", "max_duration=9ba", "output_dir=first")
    cli("fit", *TEXT, "task=regression", f"data.train={prices('b.csv', 7)}", "load_weights=first", *STILL)
    first, second = (trainctl.load(run).predict("good film")[0]["prediction"] for run in ("first", "second"))
    assert second == pytest.approx(first, rel=1e-4)


def test_a_language_models_embedding_and_head_follow_its_characters():
    command = ["fit", "+recipe=char_lstm", "batch_size=2", "data.sequence_length=8", "model.hidden_size=8"]
    Path("a.txt").write_text("bcd" * 300)
    Path("b.txt").write_text("abc" * 300)
    cli(*command, "data.train=a.txt", "max_duration=2ba", "output_dir=first")
    cli(*command, "data.train=b.txt", "load_weights=first", *STILL)
    first, second = runs.tensors("first"), runs.tensors("second")
    by_token = [name for name, tensor in first.items() if len(tensor) == 4]
    assert len(by_token) == 3
    runs.assert_close([second[name][[1, 2, 3]] for name in by_token], [first[name][[0, 1, 3]] for name in by_token])
