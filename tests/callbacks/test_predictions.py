"""Sample predictions, as a logger gets them and as the run's folder keeps them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.callbacks.monitor_support import HEARD, fit
from tests.data.making import COLOURS, QUICK, class_folders, reviews, table
from tests.support import runs, toys
from tests.support.commands import SGD, cli, job, refused, sabotage
from tests.text.conftest import hub  # noqa: F401  (a fixture)
from tests.text.test_text_recipes import write_pairs
from tests.vilt.vilt_support import pairs, save_hub, tiny
from trainctl.loggers.sample_files import SampleFiles

SHOWN = ["+callback=[predictions]", "logger=[csv]", HEARD]
CHARACTERS = [
    *("+recipe=char_lstm", "data.train=text.txt", "data.val=text.txt", "model.hidden_size=8", "batch_size=2"),
    *("data.sequence_length=8", "max_duration=2ba", "eval_interval=null", "accelerator=cpu"),
    "task.generation.max_new_tokens=5",
]
ALPHABET = "abcdefghijklmnopqrstuvwxyz" * 8


def entries(step, run="run"):
    text = Path(run, f"samples/predictions/step-{step:06}.txt").read_text()
    blocks = text.replace("-----\n\n", "").strip("\n").split("\n\n")
    return [dict(line.split(": ", 1) for line in block.splitlines()) for block in blocks]


@pytest.mark.parametrize("batch", [1, 7, 200])
def test_they_are_the_evaluated_weights_own_and_spread_over_the_split(batch):
    extra = ["+algorithm=[ema]", "debug.sanity_batches=1", "data.test._target_=toys.points", "data.classes=[a,b,c]"]
    fit(*job(val=100), *SGD, *SHOWN, *extra, f"eval_batch_size={batch}", "callback.predictions.count=5")
    model, (inputs, labels) = toys.mlp(), toys.points(100, seed=1).tensors
    model.load_state_dict(runs.tensors("run"))
    expected = []
    for place in (8, 24, 48, 72, 88):
        chance, index = model(inputs[place]).softmax(0).max(0)
        predicted = f"{'abc'[index]} ({chance.item():.0%})" + " WRONG" * bool(index != labels[place])
        values = ", ".join(f"{value:.4g}" for value in inputs[place].tolist())
        expected.append({"predicted": predicted, "label": "abc"[labels[place]], "input": values})
    assert entries(6) == expected
    assert [each["input"] for each in entries(3)] == [each["input"] for each in expected]
    assert sorted(path.name for path in Path("run/samples").rglob("step-*")) == ["step-000003.txt", "step-000006.txt"]
    assert (
        Path("heard-predictions-6.txt").read_text() + "\n"
        == Path("run/samples/predictions/step-000006.txt").read_text()
    )


def test_images_come_in_their_own_colours():
    data = ["data=image_folder", f"data.root={class_folders('photos')}", "data.image_size=16", "data.val_fraction=0.3"]
    fit(*data, *QUICK, *SHOWN, "max_duration=1ba", "callback.predictions.count=3")
    captions = json.loads(Path("heard-predictions-1.json").read_text())
    assert [caption.rpartition("label: ")[2] for caption in captions] == list(COLOURS)
    sheet = np.asarray(Image.open("run/samples/predictions/step-000001.png"))
    for place, colour in enumerate(COLOURS.values()):
        heard = np.asarray(Image.open(f"heard-predictions-1-{place}.png"))
        assert heard.mean((0, 1)) == pytest.approx(np.add(colour, 17), abs=5)
        assert sheet[10:120, 10 + 132 * place : 120 + 132 * place].mean((0, 1)) == pytest.approx(
            heard.mean((0, 1)), abs=5
        )


def test_texts_are_spelled_out_without_their_padding():
    rows = [(text.partition(",")[0], label) for text, label in reviews()]
    path = table("reviews.csv", [("text", "label"), *rows])
    fit("data=text_table", f"data.train={path}", "model=small_text", *QUICK, *SHOWN, "max_duration=1ba")
    known = dict(rows)
    assert len(entries(1)) >= 6 and all(known[each["input"]] == each["label"] for each in entries(1))
    assert not list(Path("run/samples").rglob("*.png"))


@pytest.mark.parametrize(
    ("task", "labels", "shown"),
    [("regression", ["1.5", "20"], {"1.5", "20"}), ("multilabel", ["a|b", "c"], {"a, b", "c"})],
)
@pytest.mark.slow
def test_other_kinds_of_label(task, labels, shown):
    path = table("rows.csv", [("text", "label"), *((f"word{row % 2}", labels[row % 2]) for row in range(8))])
    data = ["data=text_table", f"data.train={path}", f"data.val={path}", "model=small_text", f"task={task}"]
    fit(*data, *QUICK, *SHOWN, "max_duration=1ba")
    assert {each["label"] for each in entries(1)} == shown
    assert all(each["predicted"] and "WRONG" not in each["predicted"] for each in entries(1))


@pytest.mark.slow
def test_without_validation_data_they_are_of_training_samples():
    fit(*job(val=0), *SHOWN)
    assert [each["label"] for each in entries(6)] == [str(label) for label in toys.points().tensors[1][:2].tolist()]


@pytest.mark.slow
def test_a_language_model_continues_validation_text_and_logs_its_own_samples_too():
    Path("text.txt").write_text(ALPHABET)
    fit(*CHARACTERS, *SHOWN, "callback.predictions.count=3")
    trained = cli("predict", "run", entries(2)[1]["prompt"], "--output", "answer.jsonl")
    assert (
        trained.status == 0 and json.loads(Path("answer.jsonl").read_text())["prediction"] == entries(2)[1]["predicted"]
    )
    assert len(entries(2)) == 3 and all(each["prompt"] + each["expected"] in ALPHABET for each in entries(2))
    assert Path("run/samples/step-000002.txt").read_text() == Path("heard-samples-2.txt").read_text() + "\n"


@pytest.mark.slow
def test_a_gan_logs_its_own_picture_and_has_no_predictions():
    gan = ["+recipe=gan_fashion_mnist", "data=fashion_sample", "model.width=4", "batch_size=4", "accelerator=cpu"]
    fit(*gan, "logger=[]", HEARD, "debug.fast_dev_run=true")
    assert Path("run/samples/step-000001.png").read_bytes() == Path("heard-samples-1-0.png").read_bytes()
    assert "pictures are in the run's samples/" in refused("fit", *gan, *SHOWN)


def test_a_task_whose_outputs_cannot_be_read_is_refused(project):
    (project / "own.py").write_text(
        "import toys, types\nclass Task(toys.Tokens):\n"
        "    def forward(self, batch): return types.SimpleNamespace(logits=super().forward(batch))\n"
        "    def loss(self, outputs, batch): return super().loss(outputs.logits, batch)\n"
    )
    assert "needs a predict()" in refused("fit", *job("sequences", "Tagger"), "task._target_=own.Task", *SHOWN)


@pytest.mark.slow
def test_a_resume_drops_the_samples_of_steps_that_it_takes_back():
    with pytest.raises(ZeroDivisionError):
        fit(*job(), *SHOWN, "eval_interval=4ba", "checkpoint.interval=3ba", *sabotage("raise", 4, hook="on_save"))
    assert entries(4)
    Path("run/samples/predictions/step-000004-mine.txt").write_text("a note")
    cli("resume", "run", "eval_interval=5ba")
    kept = sorted(path.name for path in Path("run/samples/predictions").iterdir())
    assert kept == ["step-000004-mine.txt", "step-000005.txt", "step-000006.txt"]


def test_any_name_and_any_picture_stay_inside_the_samples_folder(project):
    (files := SampleFiles()).start(project / "run", {}, 0)
    images = [Image.new("CMYK", (300, 2)), Image.new("F", (5, 9)), Image.new("RGBA", (1, 1))]
    files.log_images("../maps", images, ["猫 " * 500, "", "a\n\nb"], 7)
    files.log_images("one", images[:1], [""], 7)
    files.log_text("/etc/x", "half a pair \ud83d", 7)
    written = sorted(str(path.relative_to("run/samples")) for path in Path("run").rglob("step-*"))
    assert written == ["___maps/step-000007.png", "_etc_x/step-000007.txt", "one/step-000007.png"]


@pytest.mark.slow
def test_images_with_text(project):
    pytest.importorskip("transformers", reason="needs the finetune extra")
    save_hub(project / "hub")
    data = [
        "data=image_text_table",
        f"data.train={pairs(labels=True)}",
        "data.val_fraction=0.3",
        "data.keep_aspect=true",
    ]
    fit("+recipe=vilt_food101", *data, *tiny(project / "hub"), *SHOWN, "max_duration=1ba", "data.missing.ratio=0")
    captions = json.loads(Path("heard-predictions-1.json").read_text())
    assert len(captions) == len(entries(1)) > 3
    for caption in captions:
        label, text = re.search("label: (.*)\ninput: (.*)", caption).groups()
        assert text.endswith(label.replace("_", " "))
    assert len({Image.open(path).size for path in Path().glob("heard-*.png")}) > 1
    unlabelled = ["+recipe=vilt_pretrain", f"data.train={pairs()}", *tiny(project / "hub", prompts=False)]
    fit(*unlabelled, *SHOWN, "max_duration=2ba", run="unlabelled")
    captions = json.loads(Path("heard-predictions-2.json").read_text())
    assert len(captions) == 3
    assert all(re.match(r"loss_itm [\d.]+; loss_mlm [\d.]+\ninput: ", caption) for caption in captions)


@pytest.mark.slow
def test_responses_stand_beside_the_expected_ones(hub):  # noqa: F811
    responses = {pair["prompt"]: set() for pair in write_pairs()}
    for pair in write_pairs():
        responses[pair["prompt"]].add(pair["response"])
    data = ["data.train=pairs.jsonl", "data.val=pairs.jsonl", "data.sequence_length=32", "batch_size=4"]
    short = ["max_duration=1ba", "task.generation.max_new_tokens=2", "accelerator=cpu", "loader.num_workers=0"]
    fit("+recipe=gpt2_text", f"model.name={hub / 'gpt'}", *data, *short, *SHOWN)
    shown = re.findall(
        r"prompt: (.*?)\s*predicted: .*?\nexpected: (\w+)", Path("heard-predictions-1.txt").read_text(), re.S
    )
    assert len(shown) == 8 and all(response in responses[prompt] for prompt, response in shown)


@pytest.mark.slow
def test_a_sharded_language_model_writes_what_a_whole_one_does():
    Path("text.txt").write_text(ALPHABET)
    overrides = [*CHARACTERS, *SGD, *SHOWN, "model.dropout=0", "data.val=short.txt"]
    Path("short.txt").write_text(ALPHABET[:9])  # one sample, so the second rank has none
    fit(*overrides, run="one")
    fit(*overrides, "devices=2", "strategy=fsdp")
    assert entries(2) == entries(2, "one")
    assert Path("run/samples/step-000002.txt").read_text() == Path("one/samples/step-000002.txt").read_text()
    torch.testing.assert_close(runs.tensors("run"), runs.tensors("one"))
