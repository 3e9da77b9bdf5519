"""`last` and a sweep's folder as RUN, and the messages that say what to do next."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import trainctl
from tests.support import runs
from tests.support.commands import cli, job, refused, sabotage
from tests.support.processes import spawn
from tests.sweeps.sweep_support import TINY


def scores(run):
    return json.loads(cli("eval", run, "--json").out)


@pytest.mark.slow
def test_last_is_the_run_that_started_last_wherever_it_is(tmp_path):
    assert "'last' is the newest run" in refused("eval", "last")
    far = tmp_path / "scratch" / "far"
    cli("fit", *TINY, *sabotage("SIGTERM", 4), "output_dir=near", status=143)
    cli("fit", *TINY, "seed=1")
    (default,) = Path("runs/quickstart").iterdir()
    assert scores("last") == scores(default) != scores("near")
    cli("fit", *TINY, "seed=2", f"output_dir={far}")
    assert scores("last") == scores(far) != scores(default)

    cli("resume", "near")
    assert "last is near" in cli("predict", "last", "--split", "val").err
    assert cli("export", "last", "--format", "safetensors").out.strip() == "near/export/model.safetensors"
    assert scores("last/checkpoints/step-000004") == scores("near/checkpoints/step-000004")
    compared = json.loads(cli("compare", "last", far, "--json").out)["runs"]
    assert {Path(row["run"]).name for row in compared} == {"near", "far"}
    runs.assert_close(dict(trainctl.load("last").model.state_dict()), runs.tensors("near", which="best"))
    cli("resume", "last", "max_duration=3ep")
    assert runs.summary("near")["step"] == 9
    assert "`trainctl runs`" in refused("fit", *TINY, "load_weights=last")

    shutil.copytree(far, "last")
    assert scores("last") == scores(far)


def test_last_does_not_pass_over_a_run_without_a_checkpoint():
    cli("fit", *TINY, "output_dir=good")
    with pytest.raises(ZeroDivisionError):
        cli("fit", *TINY, *sabotage("raise", 1), "output_dir=bad")
    assert "bad has no valid checkpoint" in refused("eval", "last")


@pytest.mark.slow
def test_a_sweep_stands_for_its_winner():
    cli("fit", "-m", *TINY, "optimizer.momentum=0,0.9", "monitor.metric=val/loss", "tags=[a]", "output_dir=sweep")
    loser, winner = sorted(Path("sweep").glob("trial-*"), key=lambda run: -min(runs.column(run, "val/loss").values()))
    best = runs.tensors(winner, which="best")
    assert scores("sweep") == scores("last") == scores(winner) != scores(loser)
    exported = cli("export", "sweep", "--format", "safetensors")
    assert f"winner is {winner}" in exported.err
    runs.assert_close(load_file(winner / "export/model.safetensors"), best)
    runs.assert_close(dict(trainctl.load("sweep").model.state_dict()), best)
    cli("fit", *TINY, "load_weights=sweep", "optimizer.lr=0", "output_dir=next")
    runs.assert_close(runs.tensors("next"), best)

    cli("resume", "sweep", "+tags=[b]")
    assert [runs.summary(run)["tags"] for run in (winner, loser)] == [["a", "b"]] * 2

    (winner / "summary.json").write_text(json.dumps(runs.summary(winner) | {"status": "stopped"}))
    err = cli("eval", "sweep").err
    assert f"winner is {loser}" in err and "1 unfinished trial of 2" in err
    shutil.rmtree(loser)
    assert "no trial has finished" in refused("eval", "sweep")


def test_another_image_size_leads_to_load_weights():
    for index in range(8):
        Path("photos", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), (30 * index, 0, 0)).save(f"photos/{'ab'[index % 2]}/{index}.png")
    photos = ["data=image_folder", "data.root=photos", "max_duration=1ba", "logger=[]", "loader.num_workers=0"]
    cli("fit", *photos, "data.image_size=16", "output_dir=my run")
    message = refused("resume", "my run", "data.image_size=24", "max_duration=2ba")
    argument = shlex.split(message.partition("weights, add ")[2])[0]
    cli("fit", *photos, "data.image_size=24", argument, "optimizer.lr=0", "output_dir=larger")
    name = next(name for name in runs.tensors("larger") if name.endswith("weight"))
    assert torch.equal(runs.tensors("larger")[name], runs.tensors("my run", which="best")[name])


@pytest.mark.parametrize("store", ["run/checkpoints", "elsewhere", "memory://naming-runs"])
def test_a_removed_checkpoint_lists_those_kept(store):
    cli("fit", *job(val=0), "logger=[]", "checkpoint.interval=1ba", f"checkpoint.dir={store}", "output_dir=run")
    kept = f"kept in {store} are step-000006, step-000005."
    for command in ("eval", "resume"):
        assert kept in refused(command, f"{store}/step-000002")
    assert kept in refused("eval", "run/step-2")
    assert kept in refused("fit", *job(), f"load_weights={store}/step-000002")


def test_ctrl_c_names_the_saved_step():
    err = spawn("fit", *TINY, *sabotage("SIGINT", 4), "output_dir=run", status=130).err
    assert "Step 4 is saved" in err and runs.checkpoints("run")[-1] == "step-000004"
