"""VQA's files, answers, loss and accuracy."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import trainctl
from tests.support import runs
from tests.support.commands import cli, refused
from tests.vilt.task_support import edit_json, job, predicted, scores, table, vqa
from tests.vilt.vilt_support import read_csv, write_csv
from trainctl.data import Questions
from trainctl.data.image_text import annotations
from trainctl.data.questions.answers import normalize, soft_accuracy
from trainctl.data.questions.labels import listed_answers
from trainctl.tasks import QuestionAnswering

NORMALIZED = {
    "Two.": "2",
    "two": "2",
    "the 2": "2",
    "none": "0",
    "Yes!": "yes",
    "t-shirt": "t shirt",
    "a T shirt": "t shirt",
    "dont know": "don't know",
}
TRAIN_ANNOTATIONS = "vqa/v2_mscoco_train2014_annotations.json"
TRAIN_QUESTIONS = "vqa/v2_OpenEnded_mscoco_train2014_questions.json"


def official(answer, humans, always_normalize=False):
    if always_normalize or len(set(humans)) > 1:
        humans = [NORMALIZED.get(human, human) for human in humans]
    others = [humans[:left_out] + humans[left_out + 1 :] for left_out in range(len(humans))]
    return sum(min(1, rest.count(answer) / 3) for rest in others) / len(humans)


def val_annotations():
    listed = json.loads(Path("vqa/v2_mscoco_val2014_annotations.json").read_text())["annotations"]
    return {
        entry["question_id"]: (entry["answer_type"], [each["answer"] for each in entry["answers"]]) for entry in listed
    }


def set_up(**options):
    data = Questions(**{"tokenizer": None, "image_size": 32} | options)
    data.setup(0)
    return data


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        *NORMALIZED.items(),
        ("1,000-ish", "1000ish"),
        ("red,blue", "red blue"),
        ("red, blue,green", "red bluegreen"),
        ("3.5 m.", "3.5 m"),
        ("10:30 oclock", "10:30 o'clock"),
        ("An\tapple\n", "apple"),
        ("couldnt've", "couldn't've"),
        ("well its were", "well its were"),
    ],
)
def test_answers_are_normalized_by_the_published_rules(answer, expected):
    assert normalize(answer) == expected


def test_the_soft_accuracy_is_that_of_leaving_one_out():
    assert [soft_accuracy(votes, 10) for votes in range(6)] == pytest.approx([0, 0.3, 0.6, 0.9, 1, 1])
    for votes in range(13):
        assert soft_accuracy(votes, 12) == pytest.approx(official("a", ["a"] * votes + ["b"] * (12 - votes), True))


def test_every_listed_answer_gets_its_official_score():
    data = set_up(root=vqa(), min_answer_count=2)
    assert data.info.classes == ["no", "2", "red", "don't know", "yes", "t shirt"]
    split = data.datasets["val"]
    batch = data.collate([split[index] for index in range(len(split))])
    humans = [val_annotations()[question][1] for question in split.samples.identifiers]
    task = QuestionAnswering(torch.nn.Identity(), label_type="answers")
    for index, answer in enumerate(data.info.classes):
        task.measure(F.one_hot(torch.full((len(split),), index), 6).float(), batch, task.metrics())
        assert task.averages.entries()[-1].total == pytest.approx(sum(official(answer, panel) for panel in humans))

    logits = 4 * torch.randn(len(split), 6, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([[official(answer, panel, True) for answer in data.info.classes] for panel in humans])
    total, count = task.loss(logits, batch)
    assert total / count == pytest.approx(F.binary_cross_entropy_with_logits(logits, targets) * 6)


def test_a_run_scores_what_the_official_scorer_gives_its_predictions(hub):
    cli("fit", *job(hub, "vilt_vqa"), "output_dir=run")
    rows = predicted("run", "vqa/v2_OpenEnded_mscoco_val2014_questions.json")
    humans = val_annotations()
    by_type = {}
    for row in rows:
        kind, panel = humans[int(row["question_id"])]
        for name in ("val/accuracy", f"val/accuracy_{kind.replace('/', '_')}"):
            by_type.setdefault(name, []).append(official(row["prediction"], panel))
    assert len(by_type["val/accuracy"]) == 15 and "unheard of" not in trainctl.load("run").classes
    scored = scores("run")
    assert {name: scored[name] for name in by_type} == pytest.approx(
        {name: sum(values) / len(values) for name, values in by_type.items()}
    )
    assert not any(name.startswith("test") for name in runs.summary("run")["metrics"])
    alone = predicted("run", f"vqa/{rows[0]['input']}", "--text", rows[0]["text"], "--top-k", "2")[0]
    assert float(alone["confidence"]) == pytest.approx(float(rows[0]["confidence"]), abs=1e-5)
    assert float(alone["confidence"]) >= float(alone["confidence_2"])


def test_the_published_split_trains_on_val2014_but_not_on_the_images_that_it_keeps():
    data = set_up(root=vqa(), min_answer_count=2, train_on_val=True)
    train, val = (set(data.datasets[name].samples.names) for name in ("train", "val"))
    assert (len(train), len(val)) == (11, 2) and not train & val
    assert all(name.startswith("val2014/") for name in val) and data.info.sizes == {"train": 33, "val": 6}


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (TRAIN_ANNOTATIONS, lambda content: content["annotations"].pop(), "lacks these question ids .*: 1000"),
        (TRAIN_QUESTIONS, lambda content: content["questions"].pop(), "lacks these question ids .*: 8002"),
        (TRAIN_QUESTIONS, lambda content: content["questions"][1].update(question_id=1000), "id 1000 twice"),
        (TRAIN_QUESTIONS, lambda content: content["questions"][2].pop("question"), "row 3 .* 'question' as a text"),
        (TRAIN_QUESTIONS, lambda content: content["questions"].append(7), "row 25 .* 'question_id'"),
        (TRAIN_QUESTIONS, lambda content: content.pop("questions"), "with a list 'questions'"),
        (TRAIN_ANNOTATIONS, lambda content: content["annotations"][0].update(image_id=1), "question 8002 another"),
        (TRAIN_ANNOTATIONS, lambda content: content["annotations"][1].update(answers=[{}]), "row 2 .* 'answer'"),
        (TRAIN_ANNOTATIONS, lambda content: content["annotations"][1].update(answer_type="x"), "'answer_type'"),
    ],
)
def test_a_faulty_record_is_named_with_its_file(path, change, message):
    root = vqa()
    edit_json(path, change)
    with pytest.raises(trainctl.InputError, match=message) as raised:
        set_up(root=root, min_answer_count=2)
    assert path in str(raised.value)


def test_a_missing_image_is_named_or_skipped():
    root = vqa()
    Path("vqa/train2014/COCO_train2014_000000000002.jpg").unlink()
    with pytest.raises(trainctl.InputError, match=r"(?s)train2014_questions.json.*row 4: train2014/\w+02.jpg"):
        set_up(root=root, min_answer_count=2)
    assert set_up(root=root, min_answer_count=2, skip_damaged=True).info.sizes["train"] == 21


def test_a_large_file_is_parsed_once_until_it_changes_and_a_larger_one_is_refused(monkeypatch):
    root = vqa()
    monkeypatch.setattr(annotations, "_CACHED_FROM_BYTES", 0)
    first = set_up(root=root, min_answer_count=2).info
    with monkeypatch.context() as patched:
        patched.setattr("trainctl.data.questions.vqa_v2.listed_records", None)
        assert set_up(root=root, min_answer_count=2).info == first
    edit_json(TRAIN_QUESTIONS, lambda content: content["questions"][0].update(question="a red dosh"))
    assert set_up(root=root, min_answer_count=2).datasets["train"].samples.text(0) == "a red dosh"
    with Path(TRAIN_ANNOTATIONS).open("ab") as file:
        file.truncate(annotations.MAX_BYTES + 1)
    with pytest.raises(trainctl.InputError, match="limit of 600,000,000 bytes"):
        set_up(root=root)


def test_answers_of_a_table_stay_as_they_are_written():
    path = table("vilt_vqa")
    answers = ["A", "The", "C", "C++", "1", "-1", "None", "0", "Eiffel Tower", "eiffel  tower.", "Eiffel Tower", "A|C"]
    write_csv(path, [("image", "question", "answer"), *((f"{n}.png", "q", text) for n, text in enumerate(answers))])
    data = set_up(train=path, val_fraction=0, label_separator="|")
    assert data.info.classes == answers[:9]
    targets = data.collate([data.datasets["train"][index] for index in (9, 11)])[1]
    dense = torch.zeros(2, 9).scatter_add(1, targets["answers"], targets["scores"])
    assert dense.nonzero().tolist() == [[0, 8], [1, 0], [1, 2]] and dense.sum() == 3


def test_unanimous_votes_in_a_table_score_however_they_are_spelled():
    table("vilt_vqa")
    rows = [{"image": f"{n}.png", "question": "q", "answer": [("Yes", "No.")[n % 2]] * 10} for n in range(4)]
    Path("own/votes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "within reach is 100.0%" in set_up(train="own/votes.jsonl", val_fraction=0).report()[1]


def test_an_answer_is_one_however_it_was_typed():
    typed = ["red", "red", "\uff52\uff45\uff44", "don't know", "don't know", "Don\u2019t  know."]
    assert listed_answers(typed, min_count=3) == ["red", "don't know"]


def test_a_table_beside_the_published_set_hides_none_of_its_splits_and_no_file_is_overwritten(hub):
    cli("fit", *job(hub, "vilt_vqa"), f"data.test={table('vilt_vqa')}", "max_duration=1ba", "output_dir=run")
    assert scores("run")["val/accuracy"] == runs.summary("run")["best"]["value"]
    assert "test/accuracy" in scores("run", "--split", "test")
    assert "would overwrite" in refused("predict", "run", "--split", "val", "--output", TRAIN_ANNOTATIONS)


def test_a_table_with_only_some_answer_types_logs_only_those(hub):
    path = table("vilt_vqa")
    cli("fit", *job(hub, "vilt_vqa", [f"data.train={path}"]), "max_duration=1ba", "output_dir=run")
    scored = scores("run")
    assert "val/accuracy_number" not in scored and all(map(math.isfinite, scored.values()))
    write_csv("own/new.csv", [*read_csv(path)[:3], ("3.png", "red pie", "")])
    assert "line 4 has no answer" in refused("eval", "run", "data.val=own/new.csv")
    write_csv("own/new.csv", [read_csv(path)[0], ("3.png", "red pie", "never seen")])
    assert scores("run", "data.val=own/new.csv")["val/accuracy"] == 0


def test_the_submission_file_has_every_test_question(hub):
    cli("fit", *job(hub, "vilt_vqa"), "max_duration=1ba", "output_dir=run")
    questions = "vqa/v2_OpenEnded_mscoco_test-dev2015_questions.json"
    cli("predict", "run", questions, "--output", "results.json")
    answers = [row["prediction"] for row in predicted("run", questions)]
    ids = [entry["question_id"] for entry in json.loads(Path(questions).read_text())["questions"]]
    expected = [{"question_id": number, "answer": answer} for number, answer in zip(ids, answers, strict=True)]
    assert json.loads(Path("results.json").read_text()) == expected
    assert len(json.loads(cli("predict", "run", "--split", "val", "--format", "submission").out)) == 15
    assert "question_id" in refused("predict", "run", "vqa/test2015", "--text", "pie", "--output", "other.json")
    assert not Path("other.json").exists()
