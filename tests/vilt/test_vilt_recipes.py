"""Each recipe with a tiny model: training, resuming, scoring, predicting and exporting."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trainctl
from tests.support import runs
from tests.support.commands import SGD, cli, refused, sabotage
from tests.support.meta import meta_steps
from tests.vilt.vilt_support import COLOURS, films, food, memes, pairs, read_csv, tiny, write_csv
from trainctl.tasks import SamplesF1

DATA = {
    "vilt_food101": lambda: (f"data.root={food()}", "food/texts/test_titles.csv", 12),
    "vilt_mmimdb": lambda: (f"data.root={films()}", "films/images", 24),
    "vilt_hatememes": lambda: (f"data.root={memes(tables='data')}", "memes/data/test.jsonl", 4),
    "vilt_pretrain": lambda: (f"data.train={pairs()}", "pairs/all.csv", 27),
}
LOGGED = {
    "vilt_food101": ["val/accuracy", "test/accuracy"],
    "vilt_mmimdb": ["val/f1", "val/f1_micro", "val/f1_weighted", "val/f1_samples"],
    "vilt_hatememes": ["val/auroc", "val/accuracy"],
    "vilt_pretrain": ["val/loss", "train/loss_itm", "train/loss_mlm", "val/loss_mlm", "val/accuracy_itm"],
}


def job(hub, recipe="vilt_food101"):
    return [f"+recipe={recipe}", DATA[recipe]()[0], *tiny(hub, recipe != "vilt_pretrain")]


def predicted(*arguments):
    return list(csv.DictReader(io.StringIO(cli("predict", *arguments).out)))


@pytest.mark.parametrize("recipe", DATA)
def test_it_trains_resumes_exactly_and_a_copy_predicts(hub, recipe):
    own = Path(shutil.copytree(hub, "hub")).absolute()
    overrides = [*job(own, recipe), "checkpoint.interval=1ba", "data.val_fraction=0.3", *sabotage("raise", 4)]
    with pytest.raises(ZeroDivisionError):
        cli("fit", *overrides, "output_dir=broken")
    cli("fit", *overrides, "output_dir=whole")
    shutil.rmtree(own / "vilt")
    cli("resume", "broken")
    runs.assert_same_ending("whole", "broken")
    summary = runs.summary("whole")
    assert summary["best"]["metric"] == LOGGED[recipe][0] and set(LOGGED[recipe]) <= summary["metrics"].keys()

    shutil.copytree(Path("whole", summary["best_checkpoint"]), "copy")
    for gone in (own, "whole", "broken"):
        shutil.rmtree(gone)
    scores = json.loads(cli("eval", "copy", "--json").out)
    assert scores[LOGGED[recipe][0]] == pytest.approx(summary["best"]["value"], abs=1e-6)
    _, source, count = DATA[recipe]()
    assert len(predicted("copy", source)) == count


@pytest.mark.parametrize("prompts", ["input", "attention", "none"])
def test_only_prompts_pooler_and_head_move_unless_unfrozen(hub, prompts):
    start = {
        key.replace("vilt.", "backbone."): value for key, value in load_file(hub / "vilt/model.safetensors").items()
    }
    overrides = [*job(hub), f"model.prompts={prompts}", "data.max_length=40", "max_duration=3ba"]
    cli("fit", *overrides, "output_dir=frozen")
    cli("fit", *overrides, "freeze=null", "output_dir=full")
    frozen, full = runs.tensors("frozen"), runs.tensors("full")
    backbone = [key for key in frozen if key.startswith("backbone.")]
    assert all(
        torch.equal(frozen[key], start[key]) and not torch.equal(full[key], start[key])
        for key in backbone
        if "key.bias" not in key
    )
    assert not torch.equal(frozen["pooler.dense.weight"], start["backbone.pooler.dense.weight"])
    assert "prompts" not in frozen if prompts == "none" else (frozen["prompts"][:, :, 2:].abs().amax((2, 3)) > 0).all()


@pytest.mark.slow
def test_it_learns_and_other_ratios_are_scored(hub):
    quick = ["data.image_size=32", "batch_size=24", "log_interval=80ba", "data.missing.train.ratio=0"]
    overrides = [
        *job(hub),
        *quick,
        "data.missing.simulate=true",
        "freeze=null",
        "max_duration=80ep",
        "eval_interval=null",
    ]
    err = cli(
        "fit", *overrides, "model.dropout=0", "model.prompts=attention", "optimizer.lr=0.01", "output_dir=run"
    ).err
    assert "test: 4 complete, 4 without text, 4 without image (66.7% missing)" in err
    for kind, line in (("text", "0 complete, 12 without text"), ("image", "0 without text, 12 without image")):
        result = cli("eval", "run", "--split", "test", "--json", "data.missing.ratio=1", f"data.missing.type={kind}")
        assert line in result.err
        assert json.loads(result.out)["test/accuracy"] == 1
    assert "no effect" in refused("eval", "run", "data.missing.train.ratio=1")

    image = "food/images/test/red_pie/red_pie_8.jpg"
    write_csv("new.csv", [("image", "text"), (image, ""), ("", "blue cake"), (image, "red pie")])
    rows = predicted("run", "new.csv")
    assert [row["prediction"] for row in rows] == ["red_pie", "blue_cake", "red_pie"]
    alone = [*predicted("run", image), *predicted("run", "--text", "blue cake")]
    assert [float(row["confidence"]) for row in alone] == pytest.approx(
        [float(row["confidence"]) for row in rows[:2]], abs=1e-5
    )
    assert trainctl.load("run").predict({"text": "green soup"})[0]["prediction"] == "green_soup"
    for row, message in ((("typo.jpg", "red pie"), "typo.jpg"), (("", " "), "neither an image nor a text")):
        write_csv("new.csv", [("image", "text", "id"), (*row, 1)])
        assert message in refused("predict", "run", "new.csv")


def test_predictions_are_those_that_evaluation_scores(hub):
    table = pairs(labels=True)
    rows = read_csv(table)
    rows[1][0], rows[2][1] = "", ""
    write_csv(table, rows)
    data = ["data=image_text_table", f"data.train={table}", f"data.val={table}", "data.keep_aspect=true"]
    cli("fit", "model=vilt", *data, *tiny(hub), "output_dir=run")
    losses = []
    for row, (_, _, label) in zip(predicted("run", table, "--top-k", "3"), rows[1:], strict=True):
        chances = {row[f"prediction{end}"]: float(row[f"confidence{end}"]) for end in ("", "_2", "_3")}
        losses.append(-torch.tensor(chances[label]).log())
    assert torch.stack(losses).mean().item() == pytest.approx(
        json.loads(cli("eval", "run", "--json").out)["val/loss"], abs=1e-5
    )
    assert runs.summary("run")["classes"] == sorted(COLOURS)


def test_microbatches_and_activation_checkpointing_give_the_same_update(hub):
    overrides = [*job(hub), *SGD, "model.dropout=0", "freeze=null", "max_duration=3ba", "optimizer.lr=0.01"]
    cli("fit", *overrides, "output_dir=one")
    cli("fit", *overrides, "microbatch_size=3", "distributed.activation_checkpointing=true", "output_dir=many")
    runs.assert_close(runs.tensors("many"), runs.tensors("one"), 1e-5)


@pytest.mark.parametrize("recipe", ["vilt_food101", "vilt_pretrain"])
def test_no_tensor_is_left_on_the_cpu(hub, recipe):
    assert meta_steps([*job(hub, recipe), "data.augment.flip=true"]).clock.step == 2


@pytest.mark.parametrize(("recipe", "precision"), [("vilt_food101", "amp_fp16"), ("vilt_pretrain", "amp_bf16")])
def test_sixteen_bits_give_about_the_same_loss(hub, recipe, precision):
    overrides = [*job(hub, recipe), "model.dropout=0", "max_duration=1ba"]
    overrides += ["model.prompts=attention", "model.prompt_layers=2", "model.prompt_length=6"]
    cli("fit", *overrides, "output_dir=exact")
    cli("fit", *overrides, f"precision={precision}", "output_dir=mixed")
    assert runs.column("mixed", "train/loss") == pytest.approx(runs.column("exact", "train/loss"), rel=0.03)


@pytest.mark.parametrize(
    "form", ["torchscript", *(pytest.param(form, marks=pytest.mark.slow) for form in ("pt2", "onnx"))]
)
def test_an_export_takes_any_sizes(hub, form):
    cli("fit", *job(hub), "max_duration=1ba", "output_dir=run")
    result = cli("export", "run", "--format", form, "--output", f"model.{form}")
    assert "Checked" in result.err and "Warning" not in result.err
    shapes = {each["name"]: each["shape"] for each in json.loads(Path(f"model.{form}.json").read_text())["inputs"]}
    assert shapes["pixel_values"] == ["batch", 3, "height", "width"] and shapes["missing"] == ["batch"]


@pytest.mark.parametrize("recipe", DATA)
def test_check_loads_no_model(hub, recipe):
    assert "The config is valid" in cli("check", *job(hub, recipe), "model.pretrained=./nowhere").out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.tokenizer=null"], "Set data.tokenizer to the model's own"),
        (["model.prompts=atention"], "Did you mean 'attention'"),
        (["model.prompts=attention", "model.prompt_length=7"], "must be even"),
        (["+model.options.hidden_size=8"], "model.pretrained=null"),
        (["model.pretrained=null", "+model.options.hiden_size=8"], "model.options.hidden_size"),
        (["data.missing.ratio=70"], "at most 1"),
        (["data.image_size=100"], "multiple of 32"),
        (["task=pretraining"], "data.label_column=null"),
    ],
)
def test_mistakes_are_named(hub, overrides, message):
    assert message in refused("fit", *job(hub), *overrides)


def test_samples_f1():
    metric = SamplesF1()
    metric.update(torch.tensor([[0.9, 0.9, 0.1], [0.1, 0.1, 0.1]]), torch.tensor([[1, 0, 0], [0, 0, 0]]))
    metric.update(torch.tensor([[0.6, 0.4, 0.7]]), torch.tensor([[1, 0, 1]]))
    assert metric.compute().item() == pytest.approx((2 / 3 + 0 + 1) / 3)
