"""Distillation, against hand-written losses and loops."""

import copy
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import trainctl
from tests.algorithms.cases import POINTS, tuned, use
from tests.inference.samples import QUIET, labels, parsed, photos, reviews, table
from tests.support import runs, toys
from tests.support.commands import cli, refused, sabotage
from tests.support.fake_cuda import fake_fit
from tests.support.processes import Process
from tests.support.tiny_recipes import tiny
from tests.tabular.samples import customers, fit_table
from trainctl.algorithms import Distillation
from trainctl.algorithms.distillation.teacher import Teacher

# With a rate of 0 the student stays as it is, so the logged loss of one whole batch can be computed from its weights.
STILL = ["optimizer=sgd", "optimizer.lr=0", "max_duration=1ba", "batch_size=500", "log_interval=1ba", *QUIET]
SHORT = ["max_duration=6ba", "batch_size=8", "accelerator=cpu", *QUIET]
TEXTS = ["data=text_table", "model=small_text", "model.dropout=0", "data.val_fraction=0"]


def taught(**settings):
    return use("distillation", teacher="teacher", **settings)


def divergence(student, teacher, temperature):
    """Hinton's term, as a mean over the samples."""
    wanted = (teacher / temperature).softmax(1)
    return temperature**2 * (wanted * (wanted.log() - (student / temperature).log_softmax(1))).sum(1).mean()


def logits(run, raw):
    trained = trainctl.load(run)
    preprocessor = trained.preprocessor
    inputs = preprocessor.to_model(preprocessor.collate([preprocessor.encode(**each) for each in raw]))
    return trained(**inputs) if isinstance(inputs, dict) else trained(inputs)


def teacher_loss(run="student"):
    return runs.column(run, "train/teacher_loss")[1]


@pytest.fixture
def teacher():
    cli("fit", *POINTS, *QUIET, "+model.hidden=16", "+model.dropout=0.5", "seed=5", "output_dir=teacher")


def test_the_python_api_makes_the_updates_of_a_hand_written_loop(teacher):
    torch.manual_seed(0)
    model, data = toys.mlp(), toys.points(40)
    reference, expert = copy.deepcopy(model), trainctl.load("teacher").model
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    inputs, targets = data.tensors
    for _ in range(4):
        outputs = reference(inputs)
        loss = 0.3 * F.cross_entropy(outputs, targets) + 0.7 * divergence(outputs, expert(inputs).detach(), 3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    trainctl.Trainer(
        model,
        data,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        scheduler=trainctl.optim.ConstantSchedule(warmup="0ba"),
        algorithms=[Distillation(teacher="teacher", temperature=3, weight=0.7)],
        max_duration="4ba",
        batch_size=40,
        microbatch_size=7,
        accelerator="cpu",
        display="none",
        output_dir="student",
    ).fit()
    runs.assert_close(model.state_dict(), reference.state_dict(), 1e-6)


def test_the_scale_of_class_weights_does_not_change_the_teachers_share(teacher):
    student = [*POINTS, *QUIET, *taught(weight=0.5), "optimizer=sgd"]
    cli("fit", *student, "task.class_weights=[1,2,5]", "output_dir=small")
    cli("fit", *student, "task.class_weights=[10,20,50]", "output_dir=large")
    runs.assert_close(runs.tensors("large"), runs.tensors("small"), 1e-5)


def test_microbatches_do_not_change_the_update_among_other_algorithms(teacher):
    others = tuned("selective_backprop", "mixup", "label_smoothing", "sam")
    student = [*POINTS, *QUIET, *others, *taught(), "task.class_weights=[1,2,5]", "task.train_metrics=true"]
    cli("fit", *student, "output_dir=whole")
    cli("fit", *student, "microbatch_size=5", "output_dir=parts")
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_make_the_update_of_one_even_when_one_has_no_sample(strategy):
    table("texts.csv", [("text", "label"), *reviews(17)])
    cli("fit", *TEXTS, *SHORT, "data.train=texts.csv", "data.max_length=4", "output_dir=teacher")
    student = [*TEXTS, *SHORT, "data.train=texts.csv", "optimizer=sgd", *taught()]
    cli("fit", *student, "output_dir=one")
    Process("fit", *student, "devices=2", f"strategy={strategy}", "output_dir=two").wait()
    runs.assert_close(runs.tensors("two"), runs.tensors("one"), 1e-5)


def test_the_teacher_gets_the_mirrored_and_mixed_images_in_its_own_size_channels_and_scale(monkeypatch):
    photos("photos", 4)
    data = ["data=image_folder", "data.root=photos", "data.val_fraction=0", *SHORT]
    own = ["data.image_size=24", "data.channels=1", "data.mean=0.3", "data.std=0.1"]
    cli("fit", *data, *own, "output_dir=teacher")
    seen = {"teacher": [], "student": []}
    forward, transform = Teacher.__call__, Distillation.transform_batch
    monkeypatch.setattr(Teacher, "__call__", lambda self, x: (seen["teacher"].append(x), forward(self, x))[1])
    monkeypatch.setattr(
        Distillation, "transform_batch", lambda *given: (seen["student"].append(given[2][0]), transform(*given))[1]
    )
    augmented = ["data.augment.flip=true", "data.augment.crop=true", *use("mixup", alpha=5)]
    cli("fit", *data, "data.image_size=12", "data.mean=0.5", "data.std=0.25", *augmented, *taught(), "output_dir=run")
    red, green, blue = (seen["student"][-1] * 0.25 + 0.5).split(1, 1)
    grey = F.interpolate(0.299 * red + 0.587 * green + 0.114 * blue, (24, 24), mode="bilinear")
    torch.testing.assert_close(seen["teacher"][-1], (grey - 0.3) / 0.1, atol=1e-4, rtol=0)


def test_texts_get_the_teachers_own_tokens_and_classes_are_matched_by_name():
    rows = reviews(24)
    more = [("a fair plain film", "Average")] * 6
    table("theirs.csv", [("text", "label"), *more, *((text, label.upper()) for text, label in rows)])
    table("ours.csv", [("text", "label"), *rows])
    cli("fit", *TEXTS, *SHORT, "data.train=theirs.csv", "output_dir=teacher")
    cli("fit", *TEXTS, *STILL, "data.train=ours.csv", "data.max_length=4", *taught(), "output_dir=student")
    assert trainctl.load("teacher").classes == ["Average", "BAD", "GOOD"]
    raw = [{"text": text} for text, _ in rows]
    expected = divergence(logits("student", raw), logits("teacher", raw)[:, 1:], 2)
    assert teacher_loss() == pytest.approx(expected.item(), rel=1e-3)

    student = [*TEXTS, *STILL, "data.train=theirs.csv", *use("distillation", teacher="student")]
    assert "The teacher lacks the student's classes Average." in refused("check", *student)
    dropping = [*TEXTS, *STILL, "data.train=ours.csv", *taught(), *use("selective_backprop")]
    assert "cannot follow the samples that selective_backprop keeps" in refused("check", *dropping)


@pytest.mark.slow
def test_a_bert_teaches_a_model_with_a_vocabulary_of_words():
    bert = tiny("bert_text_classification")
    cli("fit", *bert, *SHORT, "output_dir=teacher")
    shutil.rmtree("hub")
    cli("fit", *TEXTS, *STILL, "data.train=labels.csv", *taught(), "output_dir=student")
    raw = [{"text": row["text"]} for row in parsed(Path("labels.csv").read_text())]
    expected = divergence(logits("student", raw), logits("teacher", raw), 2)
    assert teacher_loss() == pytest.approx(expected.item(), rel=1e-3)


def test_a_teacher_of_several_labels_gives_each_its_own_probability():
    rows = [(text, f"{label}|{'short' if len(text) < 18 else 'long'}") for text, label in reviews(24)]
    table("texts.csv", [("text", "label"), *rows])
    job = [*TEXTS, "data.train=texts.csv", "task=multilabel"]
    cli("fit", *job, *SHORT, "output_dir=teacher")
    cli("fit", *job, *STILL, *taught(temperature=2), "output_dir=student")
    raw = [{"text": text} for text, _ in rows]
    student, teacher = (torch.distributions.Bernoulli(logits=logits(run, raw) / 2) for run in ("student", "teacher"))
    expected = 4 * torch.distributions.kl_divergence(teacher, student).mean()
    assert teacher_loss() == pytest.approx(expected.item(), rel=1e-3)


def test_a_teacher_of_a_table_reads_a_column_that_the_student_ignores():
    rows = customers("customers.csv", 60)
    fit_table("output_dir=teacher", "data.val_fraction=0")
    still = [*STILL, "model.dropout=0", "data.ignore_columns=plan", "data.val_fraction=0", "data.unseen_rate=0"]
    fit_table(*still, *taught(), "output_dir=student")
    raw = [{"row": row} for row in rows]
    expected = divergence(logits("student", raw), logits("teacher", raw), 2)
    assert teacher_loss() == pytest.approx(expected.item(), rel=1e-3)

    leaky = ["+recipe=table", "data.train=customers.csv", "data.label_column=left", *taught()]
    assert "trained on samples that this job holds out" in cli("check", *leaky).err
    assert "trained on samples that this job holds out" in cli("check", *leaky, "data.ignore_columns=plan").err
    assert "holds out" not in cli("check", *leaky, "data.val_fraction=0").err


def test_the_student_needs_no_teacher_once_it_is_trained(teacher):
    cli("fit", *POINTS, *QUIET, *taught(), "output_dir=student")
    assert runs.tensors("student").keys() == toys.mlp().state_dict().keys()
    shutil.rmtree("teacher")
    cli("eval", "student")
    assert len(labels("student", "--split", "val")) == 21
    cli("export", "student", "--format", "safetensors", "--output", "student.safetensors")


def test_a_resume_takes_a_moved_teacher_and_refuses_a_changed_one(teacher):
    student = [*POINTS, *QUIET, *taught(), *sabotage("SIGTERM", 4), "output_dir=student"]
    cli("fit", *student, status=128 + signal.SIGTERM)
    Path("teacher").rename("moved")
    assert "'algorithm.distillation.teacher':" in refused("resume", "student")
    cli("fit", *POINTS, *QUIET, "+model.hidden=16", "output_dir=teacher")
    assert "The teacher has changed" in refused("resume", "student")
    cli("resume", "student", "algorithm.distillation.teacher=moved")
    assert runs.summary("student")["status"] == "finished"


def test_a_teacher_is_trusted_as_any_run_and_a_stored_config_cannot_grant_that(teacher, project):
    checkpoint = Path("teacher", runs.summary("teacher")["best_checkpoint"])
    Path("teacher/sent.py").write_text("from pathlib import Path\nfrom toys import mlp\nPath('ran').touch()\n")
    runs.edit_checkpoint(checkpoint, "config.yaml", lambda text: text.replace("toys.mlp", "teacher.sent.mlp"))
    student = [*POINTS, *QUIET, *taught(), "output_dir=student"]
    assert "set algorithm.distillation.trust_teacher=true" in refused("fit", *student)
    assert not Path("ran").exists()
    cli("fit", *student, "algorithm.distillation.trust_teacher=true")
    assert Path("ran").exists()
    assert "trust_teacher: lets another run name any code" in refused("resume", "student", "max_duration=5ep")
    cli("eval", "student")


def test_a_teacher_or_a_student_of_another_kind_is_refused(teacher):
    customers("customers.csv", 40)
    rows = ["+recipe=table", "data.train=customers.csv", *SHORT]
    cli("fit", *rows, "data.label_column=spend", "task=regression", "output_dir=numbers")
    cli("fit", *rows, "data.label_column=left", "output_dir=classes")
    numbers, classes = (use("distillation", teacher=run) for run in ("numbers", "classes"))
    assert "must be a classifier, but its task is Regression" in refused("fit", *POINTS, *numbers)
    assert "needs a classifier" in refused("fit", *rows, "data.label_column=spend", "task=regression", *classes)
    assert "teacher takes inputs of the kind 'row'" in refused("fit", *POINTS, *classes)
    wider = ["+data.train.features=7", "+data.val.features=7", "+model.features=7"]
    assert "cannot take the student's samples" in refused("fit", *POINTS, *wider, *taught())


@pytest.mark.slow
def test_its_steps_do_not_wait_for_cuda_with_images_or_with_texts():
    photos("photos", 4)
    table("texts.csv", [("text", "label"), *reviews(16)])
    jobs = [
        (["data=image_folder", "data.root=photos", "data.image_size=16"], "data.image_size=12"),
        ([*TEXTS, "data.train=texts.csv"], "data.max_length=4"),
    ]
    for number, (job, difference) in enumerate(jobs):
        cli("fit", *job, *SHORT, "max_duration=1ba", f"output_dir=teacher{number}")
        assert not fake_fit(*job, difference, "batch_size=4", *use("distillation", teacher=f"teacher{number}")).waits
