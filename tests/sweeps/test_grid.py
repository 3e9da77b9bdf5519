"""`trainctl fit -m`, and resuming it."""

import json
import os
import shutil
import signal
import statistics
from pathlib import Path

import psutil
import pytest

from tests.support import runs
from tests.support.commands import cli, refused
from tests.support.processes import Process
from tests.sweeps.sweep_support import TINY, printed_command, results, starts, statuses, trouble
from trainctl.storage.run import is_run
from trainctl.sweeps.slots import divide
from trainctl.utils.errors import InputError

SWEEP = ["fit", "-m", *TINY, "output_dir=sweep"]


def test_a_sweep_ends_in_a_ranking_and_its_winner_repeats_alone():
    done = cli(*SWEEP, "+model.dropout=0.2", "monitor.metric=val/loss", "optimizer.lr=0.001,0.3,0.03")
    rows = results()
    assert [row["optimizer.lr"] for row in rows] == ["0.3", "0.03", "0.001"]
    assert [float(row["best"]) for row in rows] == [min(runs.column(row["run"], "val/loss").values()) for row in rows]
    assert statuses() == ["finished"] * 3 and not is_run(Path("sweep"))
    assert len(done.err.splitlines()) == 4
    assert [line.split()[:3] for line in done.out.splitlines()[2:4]] == [
        ["1", "trial-001", "0.3"],
        ["2", "trial-002", "0.03"],
    ]

    cli(*printed_command(done.out, "repeat"), "output_dir=alone")
    runs.assert_close(runs.tensors("alone"), runs.tensors(rows[0]["run"]))
    configs = [Path(run, "config.yaml").read_text().splitlines() for run in ("alone", rows[0]["run"])]
    assert [a.partition(":")[0] for a, b in zip(*configs, strict=True) if a != b] == ["output_dir"]


def test_seeds_are_shown_as_mean_and_deviation_and_a_space_can_be_in_a_recipe():
    Path("recipes").mkdir()
    Path("recipes/grid.yaml").write_text(
        "sweep:\n  space:\n    seed: range(2)\n    +algorithm: [[], [label_smoothing]]"
    )
    done = cli(*SWEEP, "+recipe=grid", "monitor.metric=val/loss")
    scores = {
        name: [float(row["best"]) for row in results() if row["algorithm"] == name]
        for name in ("[]", "[label_smoothing]")
    }
    lines = {name: f"{statistics.mean(each):.4f} ± {statistics.stdev(each):.4f}" for name, each in scores.items()}
    best = min(scores, key=lambda name: statistics.mean(scores[name]))
    assert all(line in done.out for line in lines.values())
    assert f"val/loss {lines[best]} with algorithm={best}\n" in done.out


@pytest.mark.slow
def test_trials_that_raise_run_out_of_memory_or_are_killed_are_reported_and_retried():
    command = [*SWEEP, *trouble("raise,kill,memory,warn"), "checkpoint.interval=1ep"]
    done = cli(*command, status=1)
    lines = done.err.splitlines()
    assert "failed: ZeroDivisionError: trouble" in lines[1] and "killed by SIGKILL" in lines[2] and "memory" in lines[3]
    assert "Warning: trial-003: Something is odd." in lines
    assert "in on_step_end" in Path("sweep/logs/trial-000.log").read_text()
    assert statuses() == ["failed", "failed", "failed", "finished"]
    assert runs.summary("sweep/trial-001")["status"] == "failed"
    assert "SIGKILL" in next(row["error"] for row in results() if row["run"].endswith("001"))

    cli(*printed_command(done.err, "  trainctl resume"))
    assert statuses() == ["finished"] * 4
    assert [name for name, _ in starts()[4:]] == ["trial-000", "trial-001", "trial-002"]
    assert starts()[4] == ("trial-000", 3)
    for name in ("trial-000", "trial-001", "trial-002"):
        runs.assert_close(runs.tensors(f"sweep/{name}"), runs.tensors("sweep/trial-003"))
    assert "of which 4 had finished" in cli(*command).err
    assert len(starts()) == 7


def test_fail_fast_starts_no_more():
    cli(*SWEEP, *trouble("raise,none"), "sweep.fail_fast=true", status=1)
    assert statuses() == ["failed", "pending"]


def test_a_stop_signal_saves_the_running_trial_and_the_same_command_goes_on():
    command = [*SWEEP, *trouble("stop,none", pid=os.getpid())]
    assert "trainctl resume sweep\n" in cli(*command, status=143).err
    assert statuses() == ["stopped", "pending"]
    cli(*command)
    assert starts() == [("trial-000", 0), ("trial-000", 4), ("trial-001", 0)]
    runs.assert_close(runs.tensors("sweep/trial-000"), runs.tensors("sweep/trial-001"))


def test_parallel_trials_run_at_once_each_with_its_own_checkpoint_folder(project):
    cli(*SWEEP, *trouble("meet"), "seed=0,1", "sweep.parallel=2", "checkpoint.dir=saves")
    assert sorted(path.name for path in Path("saves").iterdir()) == ["trial-000", "trial-001"]
    cli("fit", *TINY, "seed=1", "output_dir=alone")
    runs.assert_close(runs.tensors("alone"), runs.tensors("sweep/trial-001"))


def test_the_machine_is_divided_among_parallel_trials(monkeypatch, capsys):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 8)
    cores, gpus = list(range(8)), ["4", "5", "6", "7"]
    assert [(each.env, each.cores) for each in divide(2, [1], [], cores)] == [
        ({"OMP_NUM_THREADS": "4"}, (0, 1, 2, 3)),
        ({"OMP_NUM_THREADS": "4"}, (4, 5, 6, 7)),
    ]
    assert [(each.env["OMP_NUM_THREADS"], each.cores) for each in divide(9, [1], [], cores)] == [("1", ())] * 9
    for devices in ([1, 2], ["auto"]):
        assert [each.env["CUDA_VISIBLE_DEVICES"] for each in divide(2, devices, gpus, cores)] == ["4,5", "6,7"]
    assert [each.env["CUDA_VISIBLE_DEVICES"] for each in divide(3, [1], gpus[:2], cores)] == ["4", "5", "4"]
    assert "so they share" in capsys.readouterr().err
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        divide(2, [[0, 1]], gpus, cores)


@pytest.mark.slow
def test_another_grid_in_the_same_folder_adds_to_it():
    command = [*SWEEP, *trouble()]
    cli(*command, "seed=0,1")
    before = Path("sweep/trial-000/summary.json").read_bytes()
    cli(*command, "seed=1,2", "display=none")
    cli(*command, "seed=0,0", "batch_size=8")
    assert [name for name, _ in starts()] == [f"trial-00{number}" for number in range(4)]
    assert sorted((row["seed"], row["batch_size"]) for row in results()) == [
        ("0", "16"),
        ("0", "8"),
        ("1", "16"),
        ("2", "16"),
    ]
    assert Path("sweep/trial-000/summary.json").read_bytes() == before


def test_a_swept_key_that_cannot_change_the_result_still_makes_two_trials():
    cli(*SWEEP, "name==cmd|calc,<b>猫")
    assert sorted(row["name"] for row in results()) == ["'=cmd|calc", "<b>猫"]


def test_an_edited_recipe_gets_a_column_and_a_plain_fit_ignores_its_space():
    Path("recipes").mkdir()
    for threshold in (1, 2):
        Path("recipes/mine.yaml").write_text(f"grad_clip: {{threshold: {threshold}}}\nsweep: {{space: {{seed: [3]}}}}")
        cli(*SWEEP, "+recipe=mine")
    assert sorted((row["seed"], row["grad_clip.threshold"]) for row in results()) == [("3", "1"), ("3", "2")]
    assert cli("fit", "+recipe=mine", "--cfg", "job", "-p", "seed").out == "0\n"


def test_a_folder_that_holds_something_else_is_left_alone():
    Path("sweep").mkdir()
    Path("sweep/results.csv").write_text("mine")
    assert "holds other things (results.csv)" in refused(*SWEEP, "seed=0,1")
    Path("sweep/sweep.json").write_text("[1]")
    assert "not trainctl's record" in refused(*SWEEP, "seed=0,1")
    assert sorted(path.name for path in Path("sweep").iterdir()) == ["results.csv", "sweep.json"]
    assert Path("sweep/results.csv").read_text() == "mine"


@pytest.mark.slow
def test_a_moved_sweep_resumes_from_elsewhere_once_trusted_and_can_train_on(tmp_path, monkeypatch):
    cli(*SWEEP, "seed=0,1")
    assert "holds other things" in refused("fit", *TINY, "output_dir=sweep")
    assert "holds a single run" in refused(*SWEEP, "output_dir=sweep/trial-000")
    moved = shutil.move("sweep", tmp_path / "moved 100%")
    monkeypatch.chdir(tmp_path)
    assert "toys.mlp" in refused("resume", moved)
    assert "not be comparable" in refused("resume", moved, "--trust", "optimizer.lr=1")
    assert "only be raised" in refused("resume", moved, "--trust", "max_duration=1ep")
    done = cli("resume", moved, "--trust", "max_duration=3ep", "sweep.parallel=2")
    assert [runs.summary(row["run"])["step"] for row in results(moved)] == [9, 9]
    assert "max_duration=3ep" in printed_command(done.out, "repeat")

    record = json.loads((moved / "sweep.json").read_text())
    for change, words in [
        ({"format": 3}, "Upgrade trainctl"),
        ({"trials": [record["trials"][0] | {"name": "../out"}]}, "is damaged"),
        ({"trials": [record["trials"][0] | {"config": {}}]}, "is damaged"),
    ]:
        (moved / "sweep.json").write_text(json.dumps(record | change))
        assert words in refused("resume", moved, "--trust")


@pytest.mark.slow
def test_a_sweep_of_two_values_on_two_ranks_makes_two_runs():
    cli("fit", "-m", *TINY, *trouble(), "optimizer.lr=0.1,0.01", "devices=2")
    assert len(list(Path().rglob("summary.json"))) == 2
    assert sorted(starts()) == [("trial-000", 0)] * 2 + [("trial-001", 0)] * 2


@pytest.mark.slow
def test_a_live_sweep_keeps_others_out_and_survives_a_signal_to_its_group():
    command = [*SWEEP, *trouble("wait"), "seed=0,1", "sweep.parallel=2"]
    sweep = Process(*command)
    sweep.until(lambda: len(list(Path().glob("*.troubled"))) == 2)
    assert "in use" in refused(*command) and "in use" in refused("resume", "sweep")
    sweep.send(signal.SIGTERM, group=True)
    assert "trainctl resume sweep" in sweep.wait(143).err
    assert statuses() == ["stopped"] * 2
    assert [runs.checkpoints(row["run"])[-1] for row in results()] == ["step-000004"] * 2


@pytest.mark.slow
def test_a_second_ctrl_c_quits_at_once_and_leaves_no_trial_behind():
    sweep = Process(*SWEEP, *trouble("hang"), "seed=0,1")
    sweep.until(lambda: Path("trial-000.troubled").exists() and Path("trial-000.troubled").read_text())
    trial = psutil.Process(int(Path("trial-000.troubled").read_text()))
    sweep.send(signal.SIGINT, group=True)
    sweep.until(lambda: "Ctrl-C again" in sweep.err)
    while sweep.alive:
        sweep.send(signal.SIGINT)
        psutil.wait_procs([trial], 0.2)
    sweep.wait(130)
    assert not psutil.wait_procs([trial], 30)[1] or trial.status() == psutil.STATUS_ZOMBIE
