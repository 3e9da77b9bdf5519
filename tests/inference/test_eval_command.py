"""`trainctl eval`: the logged numbers again, and other data with the checkpoint's classes."""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from torchmetrics.functional import classification as reference

from tests.inference.samples import fit, parsed, photo, photos, reviews, scores, snapshot, table
from tests.support import runs, toys
from tests.support.commands import cli, job, refused
from trainctl.tasks.supervised.class_report import ClassReport

TEST = ("data.test._target_=toys.points", "data.test.size=13", "data.test.seed=2")


def logged(run, split="val"):
    step = runs.summary(run)["best"]["step"] if split == "val" else runs.summary(run)["step"]
    rows = [row for row in runs.rows(run) if row["step"] == step]
    return {name: value for row in rows for name, value in row.items() if name.startswith(f"{split}/")}


@pytest.mark.parametrize(
    "extra",
    [
        ["model.dropout=0.3", "model.batchnorm=true", "task.metrics=[f1]"],
        ["+algorithm=[ema]", "microbatch_size=5", "precision=amp_bf16"],
    ],
)
def test_it_gives_exactly_the_numbers_that_training_logged_and_changes_nothing(extra):
    cli("fit", *job(), *TEST, *extra, "output_dir=run")
    before = snapshot("run")
    assert scores("run") == logged("run")
    assert scores("run", "--split", "test") == logged("run", "test")
    assert snapshot("run") == before


@pytest.mark.parametrize("name", ["photo_run", "text_run", "pair_run", "number_run"])
def test_folders_and_tables_score_as_logged_from_any_directory(name, request):
    run = request.getfixturevalue(name)
    assert scores(run) == logged(run)


def test_a_checkpoint_is_scored_as_itself_not_as_its_run():
    cli("fit", *job(), "checkpoint.keep=null", "checkpoint.interval=1ep", "output_dir=run")
    for step, loss in runs.column("run", "val/loss").items():
        assert scores(f"run/checkpoints/step-{step:06}")["val/loss"] == loss


@pytest.mark.parametrize(
    "limit", ["limit_val_batches=1", "limit_val_batches=0", "fast_dev_run=true", "overfit_batches=1"]
)
def test_everything_is_scored_unless_this_command_sets_a_limit(limit):
    def scored(*arguments):
        cli("eval", "run", *arguments, "--output", "classes.csv")
        return sum(int(row["samples"]) for row in parsed(Path("classes.csv").read_text()))

    cli("fit", *job(), f"debug.{limit}", "output_dir=run")
    assert (scored(), scored("debug.limit_val_batches=1")) == (21, 16)


def test_the_class_table_and_the_matrix_match_torchmetrics():
    cli("fit", *job(), "output_dir=run")
    model, (inputs, targets) = toys.mlp(), toys.points(21, 1).tensors
    model.load_state_dict(runs.tensors("run", which="best"))
    guesses = model(inputs).argmax(1)
    shown = cli("eval", "run", "--output", "classes.csv").out
    rows = parsed(Path("classes.csv").read_text())
    matrix = reference.multiclass_confusion_matrix(guesses, targets, 3).tolist()
    assert [[int(row[f"predicted {guess}"]) for guess in range(3)] for row in rows] == matrix
    for name, function in (("precision", "precision"), ("recall", "recall"), ("f1", "f1_score")):
        wanted = getattr(reference, f"multiclass_{function}")(guesses, targets, 3, average=None)
        assert [float(row[name] or 0) for row in rows] == pytest.approx(wanted.tolist(), abs=1e-6)
    printed = [line.replace(".", "0").split()[1:] for line in shown.splitlines()[-3:]]
    assert printed == [[str(count) for count in row] for row in matrix]


def test_multilabel_has_a_score_for_each_label(pair_run):
    f1 = scores(pair_run, "--output", "labels.csv")["val/f1"]
    rows = parsed(Path("labels.csv").read_text())
    assert {row["class"]: int(row["samples"]) for row in rows} == {
        "bad": 18,
        "blue": 12,
        "good": 18,
        "green": 12,
        "red": 12,
    }
    assert sum(float(row["f1"]) for row in rows) / 5 == pytest.approx(f1, abs=1e-6)


def test_other_folders_are_scored_whole_and_keep_the_numbers_of_the_classes(photo_run):
    photos("other", 4, ["green", "red"], seed=50)
    photo("other/red/mislabelled.png", "blue")
    assert scores(photo_run, "data.root=other")["val/accuracy"] == pytest.approx(8 / 9)
    assert scores(photo_run, "data.test=other")["test/accuracy"] == pytest.approx(8 / 9)
    photo("other/violet/0.png", "blue")
    assert "violet" in refused("eval", photo_run, "data.root=other")
    assert "does not exist" in refused("eval", photo_run, "data.root=othr")


def test_another_kind_of_data_gets_the_checkpoints_preprocessing(photo_run):
    made = photos("other", 2, seed=70)
    table("other.csv", [("image", "label"), *made.items()])
    assert scores(photo_run, "data=image_table", "data.val=other.csv") == scores(photo_run, "data.root=other")


def test_a_copied_checkpoint_scores_a_table_without_the_training_data():
    table("train.csv", [("text", "label"), *reviews(32)]), table("val.csv", [("text", "label"), *reviews(4)])
    fit("data=text_table", "data.train=train.csv", "data.val=val.csv", "model=small_text")
    shutil.copytree(Path("run", runs.summary("run")["best_checkpoint"]), "copy")
    shutil.rmtree("run"), Path("train.csv").unlink(), Path("val.csv").unlink()
    table("new.csv", [("text", "label"), ("warm funny", "good"), ("dull slow", "bad"), ("awful dull", "good")])
    result = cli("eval", "copy", "data.test=new.csv")
    assert re.search(r"test/accuracy +0\.6667", result.out)
    assert "Warning" not in result.err
    assert "overwrite" in refused("eval", "copy", "data.test=new.csv", "--output", "new.csv")


def test_the_runs_own_validation_set_is_never_scored_in_place_of_other_data(text_run):
    table("new.csv", [("review", "label"), *reviews(4)])
    assert "data.val=" in refused("eval", text_run, "data.train=new.csv")


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("optimizer.lr=0.1", "no effect"),
        ("max_duration=3ep", "no effect"),
        ("seed=4", "no effect"),
        ("data.augment.flip=true", "no effect"),
        ("eval_batchsize=4", "eval_batch_size"),
        ("model=resnet20", "trained model"),
        ("+algorithm=[blurpool]", "trained model"),
        ("data.image_size=64", "trained model"),
        ("data.rot=x", "data.root"),
        ("--split=test", "no split 'test'"),
    ],
)
def test_what_cannot_act_is_refused(photo_run, argument, words):
    assert words in refused("eval", photo_run, argument)


def test_new_metrics_and_batch_sizes_can_be_asked_for(photo_run):
    new = scores(photo_run, "task.metrics=[f1]", "eval_batch_size=1")
    assert new["val/f1"] == 1
    assert new["val/loss"] == pytest.approx(logged(photo_run)["val/loss"], abs=1e-6)


def test_a_run_without_held_out_data_says_so():
    cli("fit", *job(val=0), "output_dir=run")
    assert "no validation or test split" in refused("eval", "run")
    assert "data=image_folder" in refused("eval", "run", "data.root=.")


def test_a_thousand_classes_fit_on_a_screen():
    generator = torch.Generator().manual_seed(0)
    pairs = Counter({(index, index): 20 for index in range(1000)})
    pairs.update(map(tuple, torch.randint(1000, (500, 2), generator=generator).tolist()))
    pairs[7, 400] = 90
    report = ClassReport.from_pairs([f"class {index} " + "long " * 20 for index in range(1000)], pairs)
    lines = list(report.lines(80))
    assert len(lines) <= 40 and max(map(len, lines)) <= 80
    assert lines[2].startswith("class 7 ")
    assert re.fullmatch(r"class 7 .* class 400 .* 90", lines[lines.index("The commonest mistakes:") + 2])


def test_a_classs_name_cannot_steer_the_terminal():
    shown = "\n".join(ClassReport.from_pairs(["\x1b[2J", "[bold]b"], Counter({(0, 1): 1})).lines(80))
    assert "\x1b" not in shown and "[bold]b" in shown
