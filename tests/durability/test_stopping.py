"""Signals, exceptions, non-finite losses and early stopping."""

import math
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

from tests.durability.jobs import IN_SAVE, NOISY, scripted
from tests.support import runs
from tests.support.commands import cli, job, sabotage
from tests.support.processes import Process, spawn


def printed_command(result):
    return result.err.split("To go on:\n")[1].splitlines()[0].strip()


def go_on(result):
    words = shlex.split(printed_command(result))
    return cli(*words[words.index("resume") :])


@pytest.mark.parametrize(
    ("name", "step", "hook", "saved"),
    [
        ("SIGINT", 4, "on_gradients", "step-000005"),
        ("SIGTERM", 3, "on_val_batch", "step-000003-unscored"),
        ("SIGUSR1", 9, "on_test_batch", "step-000009"),
    ],
)
def test_a_signal_to_the_whole_group_loses_no_step(unbroken, name, step, hook, saved):
    stop = sabotage(name, step, hook=hook, group=True)
    result = spawn("fit", *NOISY, *stop, "loader.num_workers=2", "output_dir=run", status=128 + signal.Signals[name])
    assert "Traceback" not in result.err
    assert (runs.summary("run")["status"], runs.summary("run")["last_checkpoint"]) == (
        "stopped",
        f"checkpoints/{saved}",
    )
    go_on(result)
    runs.assert_same_ending("run", unbroken)
    assert not any("unscored" in name for name in runs.checkpoints("run"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "hook"),
    [(0, "on_fit_start"), (3, "on_step_end"), (3, "on_eval_end"), (4, "on_save"), (9, "on_step_end"), (9, "on_save")],
)
def test_a_signal_at_the_edges_of_a_phase(unbroken, step, hook):
    result = cli("fit", *NOISY, *sabotage("SIGTERM", step, hook=hook), "output_dir=run", status=143)
    assert runs.summary("run")["step"] == max(step, 1) or hook == "on_save"
    assert f"step-{runs.summary('run')['step']:06}" in go_on(result).err
    runs.assert_same_ending("run", unbroken)


def test_a_signal_while_a_save_is_being_written(unbroken):
    result = spawn("fit", *NOISY, *IN_SAVE, "output_dir=run", env={"MEDDLE": "SIGTERM,4,6"}, status=143)
    assert f"step-{runs.summary('run')['step']:06}" in go_on(result).err
    runs.assert_same_ending("run", unbroken)


def test_a_signal_while_the_step_waits_for_its_workers(unbroken):
    Path("hold").touch()
    waiting = ["data.train._target_=meddling.Waiting", "data.train.at=7", "loader.num_workers=2"]
    process = Process("fit", *NOISY, *waiting, "output_dir=run")
    process.until(lambda: Path("waiting").exists() and "step" in process.err and Path("run/metrics.csv").exists())
    process.send(signal.SIGTERM, group=True)
    process.until(lambda: "finishing the step" in process.err)
    Path("hold").unlink()
    go_on(process.wait(143))
    runs.assert_same_ending("run", unbroken)


def test_a_signal_at_start_up_keeps_the_new_settings_for_the_printed_command():
    cli("fit", *NOISY, "data.train._target_=meddling.Waiting", "max_duration=1ep", "output_dir=run")
    Path("hold").touch()
    process = Process("resume", "run", "max_duration=2ep")
    process.until(Path("waiting").exists)
    process.send(signal.SIGUSR1)
    result = process.wait(138)
    Path("hold").unlink()
    go_on(result)
    assert runs.summary("run")["step"] == 6


@pytest.mark.slow
def test_the_printed_command_works_in_a_shell_without_the_environment(unbroken, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    folder = "it's a $HOME run"
    result = cli("fit", *NOISY, *sabotage("SIGINT", 4), f'output_dir="{folder}"', status=130)
    subprocess.run(printed_command(result), shell=True, check=True, capture_output=True)
    runs.assert_same_ending(folder, unbroken)


def test_a_second_ctrl_c_exits_at_once(unbroken):
    process = Process("fit", *NOISY, *sabotage("hang", 5), "output_dir=run")
    process.until(Path("sabotaged").exists)
    process.send(signal.SIGINT)
    process.until(lambda: "Ctrl-C again" in process.err)
    time.sleep(0.1)
    assert process.alive
    process.send(signal.SIGINT)
    assert "Quit without saving" in process.wait(130, timeout=60).err
    cli("resume", "run")
    runs.assert_same_ending("run", unbroken)


def test_an_exception_marks_the_run_failed_and_it_can_go_on(unbroken):
    result = spawn("fit", *NOISY, *sabotage("raise", 6, hook="on_eval_end"), "output_dir=run", status=1)
    assert "toys.py" in result.err and "ZeroDivisionError" in Path("run/train.log").read_text()
    summary = runs.summary("run")
    assert (summary["status"], summary["error"]) == ("failed", "ZeroDivisionError: sabotage")
    assert summary["best"]["step"] == 3 and summary["best_checkpoint"].endswith("step-000003")
    cli("resume", "run")
    assert runs.summary("run")["error"] is None
    runs.assert_same_ending("run", unbroken)


def test_a_nan_gradient_never_reaches_a_checkpoint():
    poison = sabotage("nan", 3, hook="on_gradients")
    assert "not finite after step 4" in cli("fit", *NOISY, *poison, "output_dir=run", status=1).err
    assert runs.summary("run")["status"] == "failed"
    assert runs.checkpoints("run")[-1] == "step-000003"
    assert all(tensor.isfinite().all() for tensor in (runs.tensors("run") | runs.tensors("run", "state")).values())


def test_a_nan_loss_stops_the_run_or_is_skipped():
    poisoned = [*NOISY, "data.train._target_=meddling.Poisoned", "loader.shuffle=false", "checkpoint.interval=1ba"]
    assert "The loss is nan at step 2" in cli("fit", *poisoned, "output_dir=run", status=1).err
    assert "on_nonfinite: stop -> skip" in cli("resume", "run", "on_nonfinite=skip", "checkpoint.keep=null").err
    assert (runs.summary("run")["status"], runs.summary("run")["skipped_steps"]) == ("finished", 3)
    first, second = (
        Path("run/checkpoints", name, "model.safetensors").read_bytes() for name in ("step-000001", "step-000002")
    )
    assert first == second  # BatchNorm's statistics too
    assert all(torch.isfinite(tensor).all() for tensor in runs.tensors("run").values())


def test_a_skipped_step_has_no_training_loss_to_be_ranked_by():
    poisoned = ["data.train._target_=meddling.Poisoned", "loader.shuffle=false", "on_nonfinite=skip"]
    cli("fit", *job(val=0), *poisoned, "monitor.metric=train/loss", "eval_interval=1ba", "output_dir=run")
    assert runs.summary("run")["best"]["step"] not in (2, 5)


def test_nan_is_never_best():
    cli("fit", *scripted(math.nan, 1, math.nan, math.inf), "checkpoint.top_k=2", "checkpoint.keep=1", "output_dir=run")
    assert runs.summary("run")["best"] == {"metric": "val/score", "mode": "max", "value": 1, "step": 2}
    assert runs.checkpoints("run") == ["step-000002", "step-000004"]


PATIENT = [*scripted(1, 5, 4, 4, 4, 4, 9, 1, 1, 1, 1, 1), "+callback=[early_stopping]", "output_dir=run"]


def test_patience_and_the_best_score_survive_a_resume():
    cli("fit", *PATIENT, *sabotage("SIGTERM", 4, hook="on_eval_end"), status=143)
    cli("resume", "run")
    summary = runs.summary("run")
    assert (summary["step"], summary["best"]["step"], summary["status"]) == (5, 2, "finished")
    assert "did not improve in 3" in summary["stop_reason"]


def test_early_stopping_waits_for_min_duration():
    cli("fit", *PATIENT, "min_duration=7ba")
    assert (runs.summary("run")["step"], runs.summary("run")["best"]["step"]) == (10, 7)


def test_a_run_that_stopped_early_goes_on_only_with_a_longer_max_duration():
    cli("fit", *PATIENT, "max_duration=11ba", *sabotage("SIGTERM", 5, hook="on_save"), status=143)
    cli("resume", "run", "max_duration=10ba")
    assert "already finished" in cli("resume", "run", "max_duration=11ba").err
    assert runs.summary("run")["step"] == 5
    cli("resume", "run", "max_duration=12ba", "callback.early_stopping.patience=5")
    assert (runs.summary("run")["step"], runs.summary("run")["best"]["step"]) == (12, 7)
