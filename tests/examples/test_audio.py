"""`examples/audio`: a kind of input that trainctl does not know gets every command."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainctl
from tests.support import runs
from tests.support.audio import EXAMPLE, PITCHES, SPEAKERS, audio_project, tone
from tests.support.commands import cli, refused, sabotage


@pytest.fixture
def job():
    return audio_project()


@pytest.fixture
def run(job):
    return cli("fit", *job, "data.val_fraction=0.25", "output_dir=run")


def predicted(*arguments):
    return list(csv.DictReader(io.StringIO(cli("predict", "run", *arguments).out)))


def test_trainctl_knows_nothing_of_the_format():
    sources = [path for path in Path(trainctl.__file__).parent.rglob("*") if path.suffix in (".py", ".js", ".yaml")]
    assert sources and not [path for path in sources if re.search(r"\bwav\b", path.read_text(), re.IGNORECASE)]


def test_it_learns_and_names_its_next_commands(run):
    assert json.loads(cli("eval", "run", "--json").out)["val/accuracy"] == runs.summary("run")["best"]["value"] == 1
    assert "trainctl predict run INPUT" in run.out and "trainctl serve run" in run.out
    assert "cannot change a trained model" in refused("eval", "run", "data.preprocessor.bands=20")


def test_predict_takes_files_folders_tables_and_splits_alike(run):
    for seed, (name, pitch) in enumerate(PITCHES.items()):
        tone(f"new/{name}.WAV", pitch, 100 + seed, rate=22050, channels=2)
    Path("new/notes.txt").write_text("no clip")
    Path("list.csv").write_text("clip\nnew/high.WAV\nnew/low.WAV\nnew/middle.WAV\n")
    rows = predicted("new")
    assert [(row["input"], row["prediction"]) for row in rows] == [(f"new/{n}.WAV", n) for n in sorted(PITCHES)]
    assert predicted("list.csv") == rows
    alone = [float(row["confidence"]) for row in predicted("new", "--batch-size", 1)]
    assert alone == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-5)
    assert trainctl.load("run").predict("new/low.WAV")[0]["prediction"] == "low"

    held_out = predicted("--split", "val")
    assert [row["input"] for row in held_out] == [
        row["input"] for row in csv.DictReader(Path("run/holdout.csv").read_text().splitlines())
    ]
    by_file = predicted(*(f"clips/{row['input']}" for row in held_out))
    assert [row["confidence"] for row in by_file] == [row["confidence"] for row in held_out]


def test_a_damaged_clip_is_named(job):
    Path("clips/low/broken.wav").write_bytes(b"RIFF")
    assert "low/broken.wav" in refused("check", *job)
    assert "low/broken.wav" in refused("fit", *job)
    assert "Skipping 1 damaged" in cli("fit", *job, "data.skip_damaged=true", "output_dir=run").err
    assert "broken.wav: This is not a PCM WAV file" in refused("predict", "run", "clips/low")
    assert len(predicted("clips/low", "--skip-damaged")) == 12


def test_it_resumes_exactly_and_microbatches_change_nothing(job):
    job = [*job, "model.dropout=0", "optimizer=sgd", "optimizer.lr=0.05", *sabotage("SIGTERM", 5)]
    cli("fit", *job, "output_dir=broken", status=143)
    cli("resume", "broken")
    cli("fit", *job, "output_dir=whole")
    cli("fit", *job, "microbatch_size=3", "output_dir=split")
    runs.assert_same_ending("broken", "whole")
    runs.assert_close(runs.tensors("split"), runs.tensors("whole"), 1e-5)


def test_a_stored_preprocessor_needs_trust_and_must_be_one(run):
    checkpoint = Path("run", runs.summary("run")["best_checkpoint"])
    info = trainctl.load("run").info
    assert info.preprocessing["arguments"] == {"sample_rate": 8000, "bands": 40, "max_seconds": 10.0}
    runs.edit_checkpoint(checkpoint, "data.json", lambda text: text.replace("audio.LogMel", "os.system"))
    assert "preprocessor._target_: os.system" in refused("predict", checkpoint, "clips/low")
    assert "not a trainctl.Preprocessor" in refused("predict", checkpoint, "clips/low", "--trust")


@pytest.mark.slow
def test_the_onnx_file_takes_any_length(run):
    onnxruntime = pytest.importorskip("onnxruntime")
    shutil.rmtree("clips")
    cli("export", "run", "--format", "onnx")
    trained = trainctl.load("run")
    clips = [trained.preprocessor.encode(clip=tone(f"{seed}.wav", 660, seed)).repeat(seed, 1) for seed in (1, 5, 9)]
    inputs = trained.preprocessor.collate(clips)
    (logits,) = onnxruntime.InferenceSession("run/export/model.onnx").run(
        None, {k: v.numpy() for k, v in inputs.items()}
    )
    np.testing.assert_allclose(logits, trained(**inputs), atol=1e-4)


@pytest.mark.slow
def test_it_cross_validates_by_speaker(job):
    cli("fit", *job, "data.folds=groups", "data.fold=all", "data.group_pattern='_([a-z]+)_'", "output_dir=sweep")
    for number, speaker in enumerate(SPEAKERS):
        held_out = list(csv.DictReader(Path(f"sweep/trial-00{number}/holdout.csv").read_text().splitlines()))
        assert len(held_out) == 12 and all(f"_{speaker}_" in row["input"] for row in held_out)


@pytest.mark.slow
def test_the_spoken_digits(shared):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    shutil.unpack_archive(shared / "data" / "fsdd.tar.xz", "fsdd")
    for clip in list(Path("fsdd").rglob("*.wav")):
        digit, _, take = clip.stem.split("_")
        folder = Path("digits", "test" if int(take) < 5 else "train", digit)
        folder.mkdir(parents=True, exist_ok=True)
        clip.rename(folder / clip.name)
    command = [sys.executable, "-m", "trainctl", "fit", "+recipe=audio", "data.root=digits", "max_duration=8ep"]
    subprocess.run([*command, "output_dir=run"], check=True, capture_output=True)
    assert runs.summary("run")["metrics"]["test/accuracy"] >= 0.9
