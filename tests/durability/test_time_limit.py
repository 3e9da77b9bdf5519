"""`time_limit`, on a clock that the job itself sets forward."""

import shlex

import pytest

import trainctl
from tests.durability.jobs import NOISY
from tests.support import runs, toys
from tests.support.commands import callback, cli, refused, sabotage
from tests.sweeps.sweep_support import TINY, statuses
from trainctl.runtime import attempt

SLOW_STEPS = '''
import trainctl
from trainctl.runtime import attempt

class SlowSteps(trainctl.Callback):
    """On one rank, each step seems to take `hours`, also those of earlier processes."""

    def __init__(self, rank=0, hours=1.0):
        self.rank, self.hours = rank, hours

    def on_step_end(self, state):
        if state.ranks.rank == self.rank:
            with open("steps", "a") as file:
                file.write(".")
                now = file.tell() * self.hours * 3600
            attempt.monotonic = lambda: now
'''
SLOW = callback("slow", "slow_steps.SlowSteps")


@pytest.fixture(autouse=True)
def fake_clock(project, monkeypatch):
    """Other processes keep the real clock until their first step has ended."""
    (project / "slow_steps.py").write_text(SLOW_STEPS)
    monkeypatch.setattr(attempt, "monotonic", lambda: 0.0)


def test_each_attempt_gets_the_time_anew_and_the_run_ends_as_if_unbroken(unbroken):
    result = cli("fit", *NOISY, *SLOW, "time_limit=2h", "output_dir=run", status=124)
    assert "Stopped at time_limit=2h. Step 2 is saved." in result.err
    assert runs.summary("run")["status"] == "stopped"
    words = shlex.split(result.err.split("To go on:\n")[1].splitlines()[0])
    cli(*words[words.index("resume") :], status=124)
    assert runs.summary("run")["step"] == 4
    cli("resume", "run", "time_limit=1sec", status=124)
    assert runs.summary("run")["step"] == 5
    cli("resume", "run", "time_limit=3hr30min")  # it runs out in the last step, which finishes the run
    runs.assert_same_ending("run", unbroken)
    assert "already finished" in cli("resume", "run", "time_limit=null").err


def test_a_run_that_saves_weights_only_is_resumable_from_there():
    cli("fit", *NOISY, *SLOW, "time_limit=3h", "checkpoint.weights_only=true", "output_dir=run", status=124)
    assert "step-000003" in cli("resume", "run", "time_limit=null").err


@pytest.mark.parametrize(("limit", "words"), [("2ep", "wall-clock time"), ("0h", "more than 0h")])
def test_other_limits_are_refused(limit, words):
    assert words in refused("fit", f"time_limit={limit}")


def test_in_python_fit_returns_and_the_next_call_goes_on(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    from slow_steps import SlowSteps

    def trainer(**options):
        model = toys.mlp()
        for parameter in model.parameters():
            parameter.data = toys.points(parameter.numel(), features=1).tensors[0].view_as(parameter)
        return trainctl.Trainer(model, toys.points(), batch_size=16, max_duration="2ep", accelerator="cpu", **options)

    limited = trainer(time_limit="4h", callbacks=[SlowSteps()], output_dir="parts")
    summary = limited.fit()
    assert (summary["status"], summary["step"]) == ("stopped", 4)
    assert limited.fit()["status"] == "finished"
    trainer(output_dir="whole").fit()
    runs.assert_close(runs.tensors("parts"), runs.tensors("whole"))


@pytest.mark.slow
def test_all_ranks_stop_when_one_is_late_and_a_restart_gets_no_new_time():
    # Rank 0 keeps the real clock, by which it is never late.
    late = [*SLOW, "+callback.slow.rank=1", "time_limit=1000000h", "+callback.slow.hours=200000"]
    crash = [*sabotage("raise", 2, hook="on_step_start"), "max_restarts=2", "checkpoint.interval=1ba"]
    result = cli("fit", *NOISY, *late, *crash, "devices=2", "output_dir=run", status=124)
    assert result.err.count("Restarting") == 1
    assert (runs.summary("run")["status"], runs.summary("run")["step"]) == ("stopped", 5)
    assert runs.summary("run")["last_checkpoint"] == "checkpoints/step-000005"


@pytest.mark.slow
def test_the_trials_of_a_sweep_share_the_time():
    result = cli("fit", "-m", *TINY, *SLOW, "time_limit=8h", "seed=0,1,2", "output_dir=sweep", status=124)
    assert "Stopped at time_limit. To go on" in result.err
    assert sorted(statuses()) == ["finished", "pending", "stopped"]
    assert runs.summary("sweep/trial-001")["step"] == 2
    cli("resume", "sweep", "time_limit=null")
    assert statuses() == ["finished"] * 3
