"""What holds for question answering, visual reasoning and retrieval alike."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import trainctl
from tests.support import runs
from tests.support.commands import SGD, cli, refused, sabotage
from tests.vilt.task_support import RECIPES, job, predicted, scores, table
from tests.vilt.vilt_support import read_csv, write_csv

MONITORED = {"vilt_vqa": "val/accuracy", "vilt_nlvr2": "val/accuracy", "vilt_irtr_coco": "val/recall_ir1_plus_tr1"}
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def exact(hub, recipe):
    return [*job(hub, recipe), *SGD, "optimizer.lr=0.01", "model.dropout=0", "max_duration=3ba"]


def assert_same_runs(first, second):
    runs.assert_close(runs.tensors(first), runs.tensors(second), 2e-5)
    assert runs.summary(first)["metrics"].keys() == runs.summary(second)["metrics"].keys()
    for name, value in runs.summary(first)["metrics"].items():
        if name.startswith(("val/", "test/")):
            assert runs.summary(second)["metrics"][name] == pytest.approx(value, abs=1e-4), name


@pytest.mark.slow
@every_recipe
def test_it_resumes_exactly_and_a_copy_scores_the_same(hub, recipe):
    own = Path(shutil.copytree(hub, "hub")).absolute()
    overrides = [*job(own, recipe), "checkpoint.interval=1ba", *sabotage("raise", 4)]
    with pytest.raises(ZeroDivisionError):
        cli("fit", *overrides, "output_dir=broken")
    cli("fit", *overrides, "output_dir=whole")
    shutil.rmtree(own / "vilt")
    cli("resume", "broken")
    runs.assert_same_ending("whole", "broken")
    summary = runs.summary("whole")
    assert summary["best"]["metric"] == MONITORED[recipe]
    shutil.copytree(Path("whole", summary["best_checkpoint"]), "copy")
    shutil.rmtree(own)
    result = cli("eval", "copy", "--json")
    assert "Warning" not in result.err
    assert json.loads(result.out)[MONITORED[recipe]] == pytest.approx(summary["best"]["value"], abs=1e-6)


@every_recipe
def test_microbatches_give_the_same_update_and_scores(hub, recipe):
    cli("fit", *exact(hub, recipe), "output_dir=one")
    cli("fit", *exact(hub, recipe), "microbatch_size=3", "eval_batch_size=2", "output_dir=many")
    assert_same_runs("one", "many")


@pytest.mark.slow
@every_recipe
def test_two_ranks_give_them_too(hub, recipe):
    cli("fit", *exact(hub, recipe), "output_dir=one")
    cli("fit", *exact(hub, recipe), "devices=2", "eval_batch_size=7", "output_dir=many")
    assert_same_runs("one", "many")


@every_recipe
def test_a_table_trains_holds_out_whole_images_and_predicts(hub, recipe):
    path = table(recipe)
    overrides = job(hub, recipe, [f"data.train={path}", "data.val_fraction=0.25"])
    assert "The config is valid" in cli("check", *overrides, "model.pretrained=./nowhere").out
    cli("fit", *overrides, "max_duration=2ba", "+callback=[predictions]", "output_dir=run")
    held = [row[0] for row in read_csv("run/holdout.csv")[1:]]
    assert len(held) == 6
    if recipe != "vilt_nlvr2":
        assert all(held.count(image) == 2 for image in held)
    assert scores("run")[MONITORED[recipe]] == pytest.approx(runs.summary("run")["best"]["value"])

    column = "prediction" if recipe == "vilt_irtr_coco" else "confidence"
    from_table = {(row["input"], row["text"]): float(row[column]) for row in predicted("run", path)}
    assert len(from_table) == 24
    for row in predicted("run", "--split", "val"):
        assert float(row[column]) == pytest.approx(from_table[row["input"], row["text"]], abs=1e-4)
    shutil.copytree("own", "other")
    assert scores("run", "data.val=other/all.csv")["val/loss"] > 0


@every_recipe
def test_faults_in_a_table_are_named_with_their_line(hub, recipe):
    path = table(recipe)
    overrides = job(hub, recipe, [f"data.train={path}", "data.val_fraction=0.25"])
    rows = read_csv(path)
    last_image, text = (1, 2) if recipe == "vilt_nlvr2" else (0, 1)
    for column, cell, message in ((last_image, "gone.png", "line 4: gone.png"), (text, " ", "line 4 has no text")):
        write_csv(path, [*rows[:3], [*rows[3][:column], cell, *rows[3][column + 1 :]], *rows[4:]])
        assert message in refused("check", *overrides)
    write_csv(path, rows)
    Path("own/5.png").write_bytes(b"no image")
    assert "5.png" in refused("check", *overrides)
    assert "Skipping" in cli("fit", *overrides, "data.skip_damaged=true", "max_duration=1ep").err


@every_recipe
def test_a_model_needs_its_images_and_its_text(hub, recipe):
    cli("fit", *job(hub, recipe), "max_duration=1ba", "output_dir=run")
    image = Image.new("RGB", (50, 70), "red")
    images = dict.fromkeys(["left_image", "right_image"] if recipe == "vilt_nlvr2" else ["image"], image)
    model = trainctl.load("run")
    assert len(model.predict(images | {"text": "red pie"})) == 1
    with pytest.raises(trainctl.InputError, match="needs a text"):
        model.predict(images | {"text": " "})
    with pytest.raises(trainctl.InputError, match="image"):
        model.predict(dict.fromkeys(images) | {"text": "red pie"})


@every_recipe
@pytest.mark.parametrize(
    "form", ["torchscript", *(pytest.param(form, marks=pytest.mark.slow) for form in ("pt2", "onnx"))]
)
def test_an_export_takes_any_sizes(hub, recipe, form):
    cli("fit", *job(hub, recipe), "max_duration=1ba", "output_dir=run")
    result = cli("export", "run", "--format", form, "--output", f"model.{form}")
    assert "Checked" in result.err and "Warning" not in result.err
    shapes = {each["name"]: each["shape"] for each in json.loads(Path(f"model.{form}.json").read_text())["inputs"]}
    assert shapes.keys() == {"pixel_values", "pixel_mask", "input_ids", "attention_mask"}
    assert shapes["pixel_values"] == ["batch", *[2] * (recipe == "vilt_nlvr2"), 3, "height", "width"]


@every_recipe
def test_prompts_and_sixteen_bits_work(hub, recipe):
    overrides = [*exact(hub, recipe), "max_duration=1ba", "model.prompts=attention", "model.prompt_layers=2"]
    cli("fit", *overrides, "output_dir=exact")
    cli("fit", *overrides, "precision=amp_bf16", "output_dir=mixed")
    assert runs.column("mixed", "val/loss") == pytest.approx(runs.column("exact", "val/loss"), rel=0.05)
    assert "no prompts" in refused("export", "exact", "--format", "hf")


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("vilt_vqa", ["data.root=null"], "or data.train to a table"),
        ("vilt_vqa", ["data.root=."], "does not hold VQAv2"),
        ("vilt_vqa", ["task=classification"], "Use task=question_answering"),
        ("vilt_vqa", ["data.min_answer_count=50"], "lower data.min_answer_count"),
        ("vilt_nlvr2", ["data.root=."], "does not hold NLVR2"),
        ("vilt_nlvr2", ["task=question_answering"], "data=questions"),
        ("vilt_nlvr2", ["model=vilt", "model.pretrained=null", "model.prompts=none"], "model=vilt_visual_reasoning"),
        ("vilt_irtr_coco", ["data.root=."], "has no karpathy/dataset_coco.json"),
        ("vilt_irtr_coco", ["task=classification"], "Use task=retrieval"),
    ],
)
def test_mistakes_are_named(hub, recipe, overrides, message):
    assert message in refused("fit", *job(hub, recipe), *overrides)
