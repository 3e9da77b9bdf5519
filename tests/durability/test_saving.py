"""What is saved and kept, and what happens when a write fails."""

import errno
import hashlib
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

from tests.durability.jobs import NOISY, contents, litter, scripted
from tests.support import runs, toys
from tests.support.commands import callback, cli, job, refused, sabotage
from tests.support.processes import spawn
from trainctl.storage import tensors


def steps(run):
    return [int(name[5:]) for name in runs.checkpoints(run)]


def test_a_checkpoint_opens_with_json_and_safetensors_alone(unbroken):
    folder = unbroken / "checkpoints" / "step-000009"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format"] == 2
    assert manifest["files"] == {
        path.name: {"bytes": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        for path in folder.iterdir()
        if path.name != "manifest.json"
    }
    assert {path.suffix for path in folder.iterdir()} == {".json", ".yaml", ".safetensors"}
    toys.mlp(batchnorm=True).load_state_dict(runs.tensors(unbroken))


def test_the_last_few_and_the_best_few_are_kept():
    scores = scripted(1, 8, 2, 9, 8, 3, 3, 3, 3)
    cli("fit", *scores, "checkpoint.interval=1ba", "checkpoint.keep=3", "checkpoint.top_k=2", "output_dir=run")
    assert steps("run") == [2, 4, 7, 8, 9]
    assert runs.summary("run")["best_checkpoint"] == "checkpoints/step-000004"


@pytest.mark.parametrize(
    ("interval", "saved"),
    [("1ep", [3, 6]), ("40sp", [3, 6]), ("0.34dur", [3, 5, 6]), ("0.00001sec", [1, 2, 3, 4, 5, 6])],
)
def test_saves_come_by_any_duration(interval, saved):
    cli("fit", *job(val=0), f"checkpoint.interval={interval}", "checkpoint.keep=null", "output_dir=run")
    assert steps("run") == saved


def test_the_test_split_is_scored_with_the_best_weights():
    worst = ["monitor.mode=max", "data.test.seed=2"]
    cli("fit", *NOISY, *worst, "data.test._target_=toys.points", "output_dir=run")
    assert runs.summary("run")["best"]["step"] < 9
    model, (inputs, labels) = toys.mlp(batchnorm=True).eval(), toys.points(seed=2).tensors
    model.load_state_dict(runs.tensors("run", which="best"))
    expected = torch.nn.functional.cross_entropy(model(inputs), labels).item()
    assert runs.summary("run")["metrics"]["test/loss"] == pytest.approx(expected, abs=1e-6)


def test_weights_only_saves_are_made_full_by_a_signal(unbroken):
    small = [*NOISY, "checkpoint.weights_only=true", "output_dir=run"]
    cli("fit", *small, *sabotage("SIGTERM", 4), status=143)
    assert [path.parent.name for path in Path("run/checkpoints").glob("*/state.json")] == ["step-000004"]
    cli("resume", "run")
    runs.assert_close(runs.tensors("run"), runs.tensors(unbroken))
    assert not runs.tensors("run", "state")
    assert "already finished" in cli("resume", "run").err
    assert "weights only" in refused("resume", "run", "max_duration=4ep")


def test_clean_up_takes_nothing_that_is_not_the_runs_own(unbroken):
    cli("fit", *NOISY, *sabotage("SIGTERM", 5), "output_dir=run", status=143)
    folder = Path("run/checkpoints")
    shutil.copytree(unbroken / "checkpoints/step-000002", folder / "step-000001")
    for name in ("step-000007", "step-000008", "mine"):
        (folder / name).mkdir()
        (folder / name / "notes.txt").write_text(name)
    cli("resume", "run", "checkpoint.keep=1")
    runs.assert_same_ending("run", unbroken)
    assert sorted(path.read_text() for path in folder.glob("*/notes.txt")) == ["mine", "step-000007", "step-000008"]
    assert (folder / "step-000001/model.safetensors").exists()


def test_another_tools_checkpoints_are_not_moved_in_on():
    Path("saves/step-000002").mkdir(parents=True)
    Path("saves/step-000002/model.safetensors").write_text("theirs")
    assert "holds other things" in refused("fit", *NOISY, "checkpoint.dir=saves", "output_dir=run")
    assert list(contents("saves").values()) == [b"theirs"]


def test_a_folder_that_cannot_be_written_is_refused_before_training():
    Path("file").touch()
    assert "file/saves: Not a directory" in refused("fit", *NOISY, "checkpoint.dir=file/saves", "output_dir=run")
    assert "file/run: Not a directory" in refused("fit", *NOISY, "output_dir=file/run")
    assert not Path("run").exists()


def test_state_that_cannot_be_saved_is_refused_before_training(project):
    (project / "odd.py").write_text(
        "import trainctl\nclass Odd(trainctl.Callback):\n    def state_dict(self):\n        return {'f': print}\n"
    )
    assert "Cannot save 'callback.odd/f'" in refused("fit", *NOISY, *callback("odd", "odd.Odd"), "output_dir=run")
    assert not Path("run").exists()


def test_training_goes_on_while_a_copy_is_written(unbroken, monkeypatch):
    write, waited = tensors.write, []

    def held_back(contents, path):
        if "step-000006" in path.parent.name:
            for _ in range(3000):
                if Path("sabotaged").exists():
                    waited.append(path.name)
                    break
                threading.Event().wait(0.01)
        write(contents, path)

    monkeypatch.setattr(tensors, "write", held_back)
    mark = sabotage("SIGCONT", 8)  # it does nothing but leave its file
    cli("fit", *NOISY, *mark, "checkpoint.keep=null", "output_dir=run")
    assert len(waited) == 2
    for name in waited:
        found, expected = (Path(run, "checkpoints/step-000006", name).read_bytes() for run in ("run", unbroken))
        assert found == expected


def failing(monkeypatch, times):
    """The disk fills up halfway through the optimizer's state of step 6."""
    write, left = tensors.write, [times]

    def half(contents, path):
        write(contents, path)
        if "step-000006" in path.parent.name and path.name == "state.safetensors" and left[0]:
            left[0] -= 1
            os.truncate(path, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tensors, "write", half)


def test_a_passing_write_error_is_retried(unbroken, monkeypatch):
    failing(monkeypatch, times=2)
    assert cli("fit", *NOISY, "output_dir=run").err.count("No space left on device. Trying again") == 2
    runs.assert_same_ending("run", unbroken)
    assert not litter("run")


def test_a_full_disk_fails_the_run_and_leaves_it_resumable(unbroken, monkeypatch):
    failing(monkeypatch, times=6)
    cli("fit", *NOISY, "checkpoint.keep=1", "output_dir=run", status=1)
    summary = runs.summary("run")
    assert (summary["status"], summary["last_checkpoint"]) == ("failed", "checkpoints/step-000004")
    assert "run/checkpoints/step-000006: No space left on device" in summary["error"]
    assert not litter("run")
    assert "It is skipped" not in cli("resume", "run").err
    runs.assert_same_ending("run", unbroken)


@pytest.mark.slow
def test_a_write_that_the_system_refuses():
    wide = [*NOISY, "+model.hidden=2000", "checkpoint.retries=1", *callback("quota", "meddling.Quota")]
    result = spawn("fit", *wide, "output_dir=run", env={"QUOTA": "4,100000"}, status=1)
    assert "step-000006" in result.err and "File too large" in result.err and "Traceback" not in result.err
    assert runs.summary("run")["status"] == "failed" and not litter("run")
    assert "Resuming from" in cli("resume", "run").err
