"""Ranks stop together, die together, and resume."""

import signal
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.support import runs, toys
from tests.support.commands import SGD, callback, cli, job, sabotage
from tests.support.processes import Process

slow = pytest.mark.slow
WITNESS = callback("witness", "rank_toys.Witness")
ROUGH = [
    *job("Noisy", None, train=38),
    "model._target_=rank_toys.blocks",
    "+model.batchnorm=true",
    "+model.dropout=0.2",
]


def survivors(within=0):
    """Of the ranks that `Witness` noted."""

    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids, deadline = [int(pid) for pid in Path("pids").read_text().split()], time.monotonic() + within
    while any(map(lives, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [pid for pid in pids if lives(pid)]


@slow
@pytest.mark.parametrize("layout", ["devices=3", "devices=3 strategy=fsdp"])
def test_a_signal_to_one_rank_saves_all_and_the_resume_is_exact(layout):
    overrides = [*ROUGH, *layout.split(), "max_duration=3ep", *sabotage("SIGTERM", 4, rank=1)]
    cli("fit", *overrides, "output_dir=broken", status=143)
    assert (runs.summary("broken")["status"], runs.summary("broken")["step"]) == ("stopped", 4)
    cli("resume", "broken")
    cli("fit", *overrides, "output_dir=whole")
    runs.assert_same_ending("broken", "whole")


@slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("devices=2", "devices=3"),
        ("devices=2 strategy=fsdp", "devices=1 strategy=auto"),
        ("devices=1", "devices=3 strategy=fsdp"),
    ],
)
def test_another_layout_goes_on_with_every_sample_once(before, after):
    overrides = [*job(), *SGD, "+algorithm.seen._target_=rank_toys.Seen", *sabotage("SIGUSR1", 4)]
    cli("fit", *overrides, *before.split(), "output_dir=moved", status=128 + signal.SIGUSR1)
    cli("resume", "moved", *after.split())
    expected = Counter(f"{epoch} {value}" for epoch in (0, 1) for value in toys.points().tensors[0][:, 0].tolist())
    assert Counter(Path("seen").read_text().splitlines()) == expected
    cli("fit", *overrides, "output_dir=one")
    runs.assert_close(runs.tensors("moved"), runs.tensors("one"), 1e-5)


def test_a_nan_on_one_rank_fails_the_run_and_is_not_saved():
    result = cli(
        "fit", *job(), "devices=2", *sabotage("nan", 3, hook="on_gradients", rank=1), "output_dir=run", status=1
    )
    assert "The loss is nan at step 5" in result.err
    assert runs.summary("run")["status"] == "failed"
    assert runs.checkpoints("run") == ["step-000003"]


def test_a_stop_that_one_rank_asks_for_ends_all():
    cli("fit", *job(), "devices=2", *callback("stop", "rank_toys.StopsAlone"), "output_dir=run")
    assert (runs.summary("run")["step"], runs.summary("run")["stop_reason"]) == (2, "rank 1 has had enough")


@slow
def test_early_stopping_and_wall_clock_limits_are_agreed():
    still = [*job(), "devices=2", "optimizer.lr=0", "+callback=[early_stopping]", "callback.early_stopping.patience=2"]
    cli("fit", *still, "max_duration=50ep", "output_dir=early")
    assert runs.summary("early")["epoch"] == 3
    cli(
        "fit",
        *job(),
        "devices=3",
        "max_duration=1sec",
        "checkpoint.interval=0.2sec",
        "eval_interval=0.3sec",
        "output_dir=timed",
    )
    assert runs.summary("timed")["status"] == "finished"
    assert runs.summary("timed")["seconds"] >= 1


@pytest.mark.parametrize(
    ("action", "shown"),
    [("raise", "Rank 1 failed with ZeroDivisionError: sabotage"), ("SIGKILL", "Rank 1 was killed by SIGKILL")],
)
def test_the_first_failure_is_the_one_shown_and_nothing_is_left(action, shown):
    result = cli("fit", *job(), "devices=3", *WITNESS, *sabotage(action, 2, rank=1), "output_dir=run", status=1)
    assert shown in result.err
    assert "Connection" not in result.err
    assert ("toys.py" in result.err) == (action == "raise")
    assert (runs.summary("run")["status"], runs.summary("run")["error"][: len(shown)]) == ("failed", shown)
    assert not survivors()


def test_a_rank_that_hangs_after_another_has_failed_is_killed(monkeypatch):
    monkeypatch.setattr("trainctl.runner.supervise.GRACE_SECONDS", 0.5)
    hang = callback("hang", "toys.Sabotage", action="hang", step=2, mark="hung")
    cli("fit", *job(), "devices=2", *WITNESS, *hang, *sabotage("raise", 2, rank=1), "output_dir=run", status=1)
    assert runs.summary("run")["status"] == "failed"
    assert not survivors()


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_max_restarts_ends_as_an_unbroken_run(devices):
    overrides = [*ROUGH, f"devices={devices}", "checkpoint.interval=2ba", *sabotage("SIGKILL", 5, rank=devices - 1)]
    assert "Restarting from the last checkpoint" in cli("fit", *overrides, "max_restarts=1").err
    (run,) = Path("runs/quickstart").iterdir()
    cli("fit", *overrides, "output_dir=whole")
    runs.assert_same_ending(run, "whole")


def test_a_mistake_is_neither_restarted_nor_left_behind():
    result = cli("fit", *job(), "devices=2", "max_restarts=3", "monitor.metric=val/acuracy", status=2)
    assert result.err.count("val/accuracy") == 1
    assert not list(Path("runs/quickstart").iterdir())


@slow
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_ranks_end_with_their_parent(signum):
    process = Process("fit", *job(), "devices=2", "max_duration=1hr", *WITNESS, "output_dir=run")
    process.until(lambda: Path("run/metrics.csv").exists() and len(runs.rows("run")) > 3)
    process.send(signum, group=signum == signal.SIGINT)
    result = process.wait(130 if signum == signal.SIGINT else -signal.SIGKILL)
    assert not survivors(within=30)
    assert result.err.count("parameters") == 1  # only rank 0 draws the display
    if signum == signal.SIGINT:
        assert result.err.count("trainctl resume") == 1
        assert runs.summary("run")["last_checkpoint"].startswith(f"checkpoints/step-{runs.summary('run')['step']:06}")
