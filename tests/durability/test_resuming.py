"""What `resume` does with finished, moved, damaged and edited runs, and with changed settings."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.durability.jobs import NOISY, contents, damage, scripted
from tests.support import runs
from tests.support.commands import callback, cli, job, refused, sabotage
from trainctl.config.changes import differences
from trainctl.config.compose import compose
from trainctl.config.layers import Library
from trainctl.storage.checkpoint import seal


def stopped(*extra, step=5, folder="run"):
    cli("fit", *NOISY, *sabotage("SIGTERM", step), *extra, f"output_dir={folder}", status=143)


def test_a_finished_run_trains_no_further(unbroken):
    shutil.copytree(unbroken, "run")
    before = contents("run")
    assert "already finished" in cli("resume", "run").err
    assert "loader.num_workers: 0 -> 1" in cli("resume", "run", "loader.num_workers=1").err
    assert "optimizer.lr: 0.05 -> 0.1" in refused("resume", "run", "optimizer.lr=0.1")
    assert "max_duration: 3ep -> 8ba" in refused("resume", "run", "max_duration=8ba")
    assert contents("run") == before


def test_a_raised_max_duration_equals_a_longer_run():
    constant = [*NOISY, "scheduler=constant"]
    cli("fit", *constant, "output_dir=whole")
    cli("fit", *constant, "max_duration=1ep", "output_dir=run")
    assert "max_duration: 1ep -> 9ba" in cli("resume", "run", "max_duration=9ba").err
    runs.assert_close(runs.tensors("run"), runs.tensors("whole"))
    assert runs.column("run", "val/loss") == runs.column("whole", "val/loss")
    assert list(runs.column("run", "test/loss")) == [3, 9]


@pytest.mark.parametrize(("step", "hook"), [(4, "on_step_end"), (5, "on_step_end"), (6, "on_eval_end")])
def test_a_lowered_max_duration_ends_the_run_where_it_stands(step, hook):
    watched = ["monitor.metric=train/loss", "+callback=[early_stopping]", *sabotage("SIGTERM", step, hook=hook)]
    cli("fit", *NOISY, *watched, "checkpoint.keep=1", "output_dir=run", status=143)
    weights = runs.tensors("run")
    cli("resume", "run", "max_duration=2ba")
    assert (runs.summary("run")["status"], runs.summary("run")["step"]) == ("finished", step)
    assert {"train/loss", "val/loss", "test/loss"} <= runs.rows("run")[-1].keys()
    assert len({event[:2] for event in runs.events("run")}) == len(runs.events("run"))
    runs.assert_close(runs.tensors("run"), weights)
    assert "already finished" in cli("resume", "run").err


def test_changes_are_shown_and_applied():
    stopped("scheduler=constant")
    err = cli("resume", "run", "optimizer.lr=0.01", "batch_size=4", "+algorithm=[label_smoothing]").err
    assert "optimizer.lr: 0.05 -> 0.01" in err and "batch_size: 16 -> 4" in err and "algorithm.label_smoothing" in err
    assert {rate for step, rate in runs.column("run", "lr").items() if step > 5} == {0.01}
    assert runs.summary("run")["step"] == 5 + 2 + 10
    assert yaml.safe_load(Path("run/config.yaml").read_text())["batch_size"] == 4


def test_changes_that_cannot_apply_are_refused_by_name_and_touch_nothing():
    stopped()
    before = contents("run")
    changes = ["seed=1", "model.dropout=0.1", "data.train.size=41", "monitor.metric=val/accuracy", "optimizer=sgd"]
    message = refused("resume", "run", *changes, "checkpoint.dir=elsewhere")
    for key in ("seed: 0 -> 1", "model.dropout", "data.train.size", "monitor.metric", "optimizer._target_"):
        assert key in message
    assert "checkpoint.dir" in message and not Path("elsewhere").exists()
    assert "model.hidden: (not set) -> 9" in refused("fit", *NOISY, "+model.hidden=9", "output_dir=run")
    assert contents("run") == before


def test_changed_data_is_refused(project):
    (project / "growing.py").write_text(
        "import os, toys\ndef data(size):\n    return toys.points(size + os.path.exists('more'))\n"
    )
    stopped("data.train._target_=growing.data")
    Path("more").touch()
    assert "had 40 samples and now has 41" in refused("resume", "run")


def test_a_swapped_callback_does_not_get_the_old_ones_state(project):
    (project / "counting.py").write_text(
        "import trainctl\nclass Counter(trainctl.Callback):\n    def state_dict(self):\n        return {'n': 1}\n"
        "    def load_state_dict(self, saved):\n        self.n = saved['n']\n"
    )
    stopped("+callback=[early_stopping]")
    assert "-> counting.Counter" in cli("resume", "run", *callback("early_stopping", "counting.Counter")).err


def test_a_run_that_never_saved_shows_its_changes_too():
    with pytest.raises(ZeroDivisionError):
        cli("fit", *NOISY, *sabotage("raise", 1), "output_dir=run")
    err = cli("fit", *NOISY, "seed=3", "output_dir=run").err
    assert "starts from the beginning" in err and "seed: 0 -> 3" in err


def test_a_config_edited_by_hand():
    stopped("scheduler=constant")
    path = Path("run/config.yaml")
    text = path.read_text()
    for edited, message in {
        text.replace("seed: 0", "seed: 7", 1): "seed: 0 -> 7",
        text + "batch_size: 8\n": "'batch_size' is set twice",
        text + "bach_size: 8\n": "Did you mean 'batch_size'",
        text + "\tx: [\n": "config.yaml, line",
        "checkpoint: 5\n": "'checkpoint' must be a group",
        "": "is not a config",
    }.items():
        path.write_text(edited)
        assert message in refused("resume", "run")
    path.write_bytes(text.replace("lr: 0.05", "lr: 1e-3  # lower").replace("\n", "\r\n").encode("utf-8-sig"))
    assert "optimizer.lr: 0.05 -> 0.001" in cli("resume", "run").err
    assert runs.rows("run")[-1]["lr"] == 0.001


@pytest.mark.parametrize("name", ["config.yaml", "summary.json"])
def test_a_lost_config_or_summary_is_made_up_from_the_checkpoint(unbroken, name):
    stopped()
    Path("run", name).unlink()
    cli("resume", "run")
    runs.assert_same_ending("run", unbroken)


def test_keys_that_a_later_release_adds_are_no_change():
    command = ["fit", *job("pictures", None), *sabotage("SIGTERM", 2), "output_dir=run"]
    cli(*command, status=143)
    checkpoint = Path("run", runs.summary("run")["last_checkpoint"])
    config = yaml.safe_load((checkpoint / "config.yaml").read_text())
    del config["model"]["dropout"], config["optimizer"]["betas"], config["data"]["classes"], config["loader"]["shuffle"]
    for folder in (checkpoint, Path("run")):
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
    seal(checkpoint, runs.summary("run")["run_id"])
    assert "model.dropout: (not set) -> 0.45" in refused(*command, "model.dropout=0.45")
    assert "changed" not in cli(*command).err


@pytest.mark.slow
def test_every_option_of_the_first_release_is_unchanged_for_a_stored_run():
    released = json.loads((Path(__file__).parents[1] / "fixtures/options-format-1.json").read_text())
    library = Library()
    found = {}
    for choice, stored in released.items():
        group = choice.lstrip("+").partition("=")[0]
        found[choice] = differences({group: stored}, {group: compose([choice], library).config[group]})
    assert {choice: changes for choice, changes in found.items() if changes} == {}


def test_a_relative_path_that_has_come_to_exist_is_no_change():
    command = ["fit", *NOISY, "data.train.trace=./seen", *sabotage("SIGTERM", 2), "output_dir=run"]
    cli(*command, status=143)
    assert "changed" not in cli(*command).err


def test_a_moved_run_resumes_from_another_directory(unbroken, tmp_path, monkeypatch):
    stopped("checkpoint.dir=run/saves")
    shutil.move("run", tmp_path / "moved run")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert "Run this from its project folder" in refused("resume", "../moved run")
    cli("resume", "../moved run", "--trust")
    runs.assert_same_ending(tmp_path / "moved run", unbroken)
    assert not (tmp_path / "project" / "run").exists()


def test_a_copy_goes_on_apart_from_its_original(unbroken):
    stopped()
    shutil.copytree("run", "copy")
    before = contents("run")
    cli("resume", "copy")
    runs.assert_same_ending("copy", unbroken)
    assert contents("run") == before


def test_checkpoints_kept_elsewhere_have_one_owner_and_may_move(unbroken):
    stopped("checkpoint.dir=saves")
    shutil.copytree("run", "copy")
    assert "of which this is a copy" in refused("resume", "copy")
    assert "belongs to another run" in refused("fit", *NOISY, "checkpoint.dir=saves", "output_dir=other")
    assert not Path("other").exists()
    shutil.move("saves", "archive")
    assert "are missing" in refused("resume", "run")
    cli("resume", "run", "checkpoint.dir=archive")
    runs.assert_same_ending("run", unbroken)


def test_checkpoints_that_outlive_their_folder_carry_on_where_they_are(unbroken):
    stopped("checkpoint.dir=saves")
    shutil.rmtree("run")
    assert "Resuming" in cli("resume", "saves", "output_dir=new").err
    assert runs.summary("new")["last_checkpoint"] == "../saves/step-000009"
    runs.assert_close(runs.tensors("new"), runs.tensors(unbroken))
    assert runs.summary("new")["best"] == runs.summary(unbroken)["best"]


@pytest.mark.slow
def test_the_newest_checkpoint_resumes_its_run_and_an_earlier_one_branches(unbroken):
    stopped()
    cli("resume", "run/checkpoints/step-000005", "checkpoint.keep=null")
    runs.assert_same_ending("run", unbroken)
    before = contents("run")
    assert "Branching" in cli("resume", "run/checkpoints/step-000004").err
    (branch,) = Path("runs").glob("*/*")
    runs.assert_close(runs.tensors(branch), runs.tensors(unbroken))
    assert runs.summary(branch)["branched_from"].endswith("step-000004")
    assert "needs a new 'output_dir'" in refused("resume", "run/checkpoints/step-000004", "output_dir=run")
    assert "holds another run" in refused("resume", "run/checkpoints/step-000006", f"output_dir={branch}")
    assert contents("run") == before


def test_a_branch_resumes_before_its_first_save_and_then_without_its_parent(unbroken):
    shutil.copytree(unbroken / "checkpoints" / "step-000004", "shared")
    with pytest.raises(ZeroDivisionError):
        cli("resume", "shared", "output_dir=branch", *sabotage("raise", 4, hook="on_fit_start"))
    assert not runs.checkpoints("branch")
    with pytest.raises(ZeroDivisionError):
        cli("resume", "branch", *sabotage("raise", 4, hook="on_step_start", mark="again"))
    shutil.rmtree("shared")
    assert "branch/checkpoints/step-000004" in cli("resume", "branch").err
    runs.assert_close(runs.tensors("branch"), runs.tensors(unbroken))


def test_a_branch_may_watch_another_metric():
    cli("fit", *scripted(*[9] * 6), "+callback=[early_stopping]", "checkpoint.interval=1ba", "output_dir=run")
    cli("resume", "run/checkpoints/step-000003", "monitor.metric=val/loss", "output_dir=branch")
    assert (runs.summary("branch")["step"], runs.summary("branch")["best"]["metric"]) == (6, "val/loss")


DAMAGES = {
    "fails its checksum": damage,
    "bytes, not": lambda folder: (folder / "state.safetensors").write_bytes(b"cut"),
    "state.json is missing": lambda folder: (folder / "state.json").unlink(),
    "has no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "cannot be read": lambda folder: (folder / "manifest.json").write_text('{"format": 1, "ru'),
}


@pytest.mark.parametrize("notice", DAMAGES)
def test_a_finished_run_whose_last_checkpoint_is_damaged_is_mended(unbroken, notice):
    shutil.copytree(unbroken, "run")
    DAMAGES[notice](Path("run/checkpoints/step-000009"))
    err = cli("resume", "run").err
    assert notice in err and "Resuming from" in err and "step-000008" in err
    runs.assert_same_ending("run", unbroken)
    assert sorted(path.name for path in Path("run/checkpoints").glob("[!.]*")) == runs.checkpoints(unbroken)


def test_a_best_that_was_displaced_by_a_damaged_one_is_forgotten():
    cli("fit", *scripted(5, 1, 1, 9), "checkpoint.interval=1ba", "output_dir=run")
    damage("run/checkpoints/step-000004")
    cli("resume", "run", "max_duration=3ba")
    assert Path("run", runs.summary("run")["best_checkpoint"]).is_dir()


def test_a_run_without_a_sound_checkpoint_is_not_started_over(unbroken):
    shutil.copytree(unbroken, "run")
    for name in runs.checkpoints("run"):
        damage(Path("run/checkpoints", name))
    assert "are damaged" in refused("resume", "run")
    shutil.rmtree("run/checkpoints")
    assert "are missing" in refused("fit", *NOISY, "output_dir=run")
    assert runs.rows("run") == runs.rows(unbroken) and runs.summary("run")["status"] == "finished"


@pytest.mark.parametrize("name", ["summary.json", "checkpoints/step-000009/manifest.json"])
def test_a_newer_format_is_refused(unbroken, name):
    shutil.copytree(unbroken, "run")
    path = Path("run", name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    before = contents("run")
    assert "has format 3, and this trainctl reads up to format 2. Upgrade" in refused("resume", "run")
    assert contents("run") == before
