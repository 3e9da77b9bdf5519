"""NLVR2's files, accuracy and consistency."""

import json
import math
import shutil
import tarfile
from pathlib import Path

import pytest

import trainctl
from tests.support import runs
from tests.support.commands import cli, refused
from tests.vilt.task_support import job, nlvr2, predicted, scores, table
from tests.vilt.vilt_support import picture, read_csv, write_csv
from trainctl.data import ImagePairs
from trainctl.data.image_pairs.nlvr2 import read_examples

DEV = Path("nlvr2/nlvr2/data/dev.json")
SAMPLES = Path(__file__).parents[3] / "shared/data/annotation-samples.tar.xz"


def set_up(**options):
    data = ImagePairs(tokenizer=None, image_size=32, **options)
    data.setup(0)
    return data


def test_a_run_scores_what_its_predictions_earn_and_is_chosen_on_dev(hub):
    cli("fit", *job(hub, "vilt_nlvr2"), "optimizer.lr=0.003", "+algorithm=[label_smoothing]", "output_dir=run")
    labels = {line["identifier"]: line["label"] for line in map(json.loads, DEV.read_text().splitlines())}
    sentences = {}
    losses = []
    for row in predicted("run", DEV):
        _, group, _, sentence = row["identifier"].split("-")
        is_right = row["prediction"] == labels[row["identifier"]]
        sentences.setdefault((group, sentence), []).append(is_right)
        losses.append(-math.log(float(row["confidence"]) if is_right else 1 - float(row["confidence"])))
    expected = {
        "val/loss": sum(losses) / 20,
        "val/accuracy": sum(map(sum, sentences.values())) / 20,
        "val/consistency": sum(map(all, sentences.values())) / 10,
    }
    assert scores("run") == pytest.approx(expected, abs=1e-5)
    assert 0 < expected["val/consistency"] < expected["val/accuracy"]
    summary = runs.summary("run")
    assert summary["best"]["metric"] == "val/accuracy" and "test/consistency" in summary["metrics"]
    submitted = cli("predict", "run", DEV, "--format", "submission").out.splitlines()
    assert submitted == [f"{row['identifier']},{row['prediction']}" for row in predicted("run", DEV)]
    assert "list them in a table" in refused("predict", "run", "nlvr2/dev", "--text", "red pie")


def test_without_dev_whole_directories_are_held_out():
    root = nlvr2()
    DEV.unlink()
    data = set_up(root=root, val_fraction=0.3)
    train, val = (
        {Path(split.samples.names[index]).parent.name for index in split.indices}
        for split in (data.datasets["train"], data.datasets["val"])
    )
    assert len(train) == 2 and len(val) == 1 and not train & val


def test_a_changed_right_image_changes_the_fingerprint():
    root = nlvr2()
    before = set_up(root=root).info.fingerprints
    picture(root / "dev/dev-0-0-img1.png", "red_pie", 999)
    after = set_up(root=root).info.fingerprints
    assert after["train"] == before["train"] and after["val"] != before["val"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"dev-0-0-1"', '"0-1"', "line 2 needs an 'identifier'"),
        ('"dev-0-0-1"', '"dev-0-0-0"', "line 2 repeats the identifier"),
        ('"dev-0-0-1"', '"dev-9-0-1"', "row 2: dev/dev-9-0-img0.png"),
        ('"label": "True"', '"label": "Perhaps"', "line 1: the label must be True or False"),
        ('"sentence"', '"words"', "line 1 needs a 'sentence'"),
    ],
)
def test_a_faulty_line_is_named_with_its_file(old, new, message):
    root = nlvr2()
    DEV.write_text(DEV.read_text().replace(old, new, 1))
    with pytest.raises(trainctl.InputError, match=message) as raised:
        set_up(root=root)
    assert "dev.json" in str(raised.value)


def test_other_places_and_a_file_saved_on_windows_read_the_same():
    root = nlvr2()
    expected = set_up(root=root).info.fingerprints
    DEV.write_bytes(b"\xef\xbb\xbf" + DEV.read_bytes().replace(b"\n", b"\r\n\r\n").replace(b'"True"', b"true"))
    shutil.move(root / "nlvr2/data", root / "data")
    shutil.move(root / "dev", root / "images/dev")
    assert set_up(root=root).info.fingerprints == expected


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the samples of real annotations")
def test_real_lines_are_read():
    with tarfile.open(SAMPLES) as archive:
        Path("dev.json").write_bytes(archive.extractfile("nlvr/nlvr2-dev-first200.json").read())
    examples = list(read_examples(Path("dev.json"), Path()))
    assert len(examples) == 200 and examples[0].right == "dev/dev-850-0-img1.png"
    assert len({(example.sentence_id, example.sentence) for example in examples}) == len(
        {example.sentence_id for example in examples}
    )


def test_a_tables_hold_out_shares_no_image_with_training_unless_one_chain_links_most():
    path = table("vilt_nlvr2")
    triangles = [(3 * n + side, 3 * n + (side + 1) % 3) for n in range(4) for side in range(3)]
    rows = [(f"{left}.png", f"{right}.png", "pie", left % 2) for left, right in triangles]
    write_csv("own/triangles.csv", [read_csv(path)[0], *rows])
    held = list(set_up(train="own/triangles.csv", val_fraction=0.25).holdout_rows())
    assert len(held) == len({row[side] for row in held for side in ("input", "right_image")}) == 3
    assert set_up(train=path, val_fraction=0.25).info.sizes == {"train": 18, "val": 6}
