"""`trainctl tune`, read back with Optuna itself."""

import os
import statistics
from pathlib import Path

import pytest
import yaml

from tests.support import runs
from tests.support.commands import cli, refused
from tests.sweeps.sweep_support import TINY, printed_command, results, starts, statuses, trouble

optuna = pytest.importorskip("optuna")

TUNE = ["tune", *TINY, "monitor.metric=val/loss", "output_dir=sweep"]
RATE = "optimizer.lr=tag(log,interval(1e-4,1))"


def study():
    return optuna.load_study(study_name=None, storage="sqlite:///sweep/study.db")


@pytest.mark.slow
def test_a_search_prunes_by_the_median_and_its_recipe_repeats_the_best():
    space = [RATE, "batch_size=8,16", "+model.hidden=int(interval(4,12))", "+algorithm=[],[label_smoothing]"]
    done = cli(*TUNE, *space, "max_duration=3ep", "sweep.trials=8")
    trials = study().trials
    assert study().direction.name == "MINIMIZE" and len(trials) == 8
    assert [{"COMPLETE": "finished", "PRUNED": "pruned"}[trial.state.name] for trial in trials] == statuses()
    assert "pruned" in statuses()
    for number, trial in enumerate(trials):
        run = f"sweep/trial-00{number}"
        losses = list(runs.column(run, "val/loss").values())
        assert trial.intermediate_values == dict(enumerate(losses, start=1))
        assert yaml.safe_load(Path(run, "config.yaml").read_text())["optimizer"]["lr"] == trial.params["optimizer.lr"]
        before = [list(each.intermediate_values.values()) for each in trials[:number]]
        poor = [
            at
            for at in range(1, min(len(losses), 2) + 1)
            if len(rivals := [min(each[:at]) for each in before if len(each) >= at]) >= 3
            and min(losses[:at]) > statistics.median(rivals)
        ]
        assert len(losses) == min(poor, default=3)

    best = results()[0]
    assert float(best["best"]) == study().best_value
    assert "prun" not in Path("sweep/best.yaml").read_text() + str(runs.summary(best["run"]))
    cli(*printed_command(done.out, "recipe"), "output_dir=again")
    assert runs.summary("again")["best"]["value"] == study().best_value
    runs.assert_close(runs.tensors("again"), runs.tensors(best["run"]))
    assert not Path("again/tensorboard").exists()


@pytest.mark.slow
def test_an_interrupted_search_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text("sweep:\n  space:\n    optimizer:\n      momentum: interval(0, 0.9)")
    command = [*TUNE, "+recipe=mine", *trouble("stop", pid=os.getpid()), "sweep.trials=2"]
    Path("trial-000.troubled").touch()
    cli(*command, status=143)
    assert [trial.state.name for trial in study().trials] == ["COMPLETE", "RUNNING"]
    assert "holds another search" in refused(*command, "batch_size=8")
    assert "the space" in refused(*command, RATE)
    assert "trainctl tune" in refused("fit", "-m", *TINY, "output_dir=sweep")

    Path("trial-002.troubled").touch()
    cli(*command, "sweep.trials=3", "output_dir=unbroken")
    sweep = Path("sweep").absolute()
    for name in ("trial-001.troubled", "trial-002.troubled"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    assert "--trust" in refused("resume", sweep)
    cli("resume", sweep, "--trust", "sweep.trials=3")
    assert starts() == [("trial-001", 4), ("trial-002", 0)]
    monkeypatch.chdir(sweep.parent)
    assert [(row["optimizer.momentum"], row["best"]) for row in results()] == [
        (row["optimizer.momentum"], row["best"]) for row in results("unbroken")
    ]
    assert [trial.state.name for trial in study().trials] == ["COMPLETE"] * 3

    Path("sweep/study.db").write_text("damaged" * 100)
    assert "Remove it" in refused("resume", "sweep")
    Path("sweep/study.db").unlink()
    cli("resume", "sweep")
    assert study().best_value == float(results()[0]["best"])


@pytest.mark.slow
def test_a_small_space_is_tried_once_a_failure_is_retried_and_a_divergence_is_a_result():
    command = [*TUNE, *trouble("none,raise"), "optimizer.lr=0.1,1e38", "sweep.parallel=2"]
    assert "Every point of the space has been tried" in cli(*command, status=1).err
    assert sorted(statuses()) == ["diverged", "diverged", "failed", "finished"]
    cli(*command)
    assert sorted(statuses()) == ["diverged", "diverged", "finished", "finished"] and len(starts()) == 5
    assert sorted(each.state.name for each in study().trials) == ["COMPLETE", "COMPLETE", "FAIL", "PRUNED", "PRUNED"]


def test_a_searched_list_may_stand_beside_a_fixed_one():
    cli(*TUNE, "+algorithm=[],[label_smoothing]", "+algorithm=[mixup]", "max_duration=1ep")
    assert sorted(trial.params["algorithm"] for trial in study().trials) == ["[]", "[label_smoothing]"]


def test_a_trial_that_skips_every_step_has_diverged():
    cli(*TUNE, "optimizer.lr=choice(1e38)", "on_nonfinite=skip", "max_duration=60ba", "eval_interval=null")
    assert statuses() == ["diverged"]


@pytest.mark.slow
def test_a_budget_in_time_counts_over_all_sessions():
    Path("slow.py").write_text(
        "import time, trainctl\nclass Slow(trainctl.Callback):\n    def on_fit_end(self, state): time.sleep(2)"
    )
    command = [*TUNE, RATE, "+callback.slow._target_=slow.Slow", "sweep.timeout=2sec"]
    for _ in range(2):
        cli(*command)
        assert statuses() == ["finished"]


def test_a_search_in_which_everything_fails_gives_up():
    done = cli("tune", *TINY, "debug.limit_val_batches=0", RATE, "output_dir=sweep", status=1)
    assert "needs validation data" in done.err and statuses() == ["failed"] * 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "nothing to search"),
        (["seed=range(5)"], "only luck"),
        (["optimizer.lr=tag(log,interval(0,1))"], "above 0"),
        (["optimizer.lr=tag(lg,interval(1,2))"], "the only tag is 'log'"),
        (["optimizer.lr=interval(1,0.1)"], "is empty"),
        (["batch_size=range(0,9)"], "the trial with batch_size=0"),
        (["optimizer=sgd,adamww"], "Did you mean 'adamw'"),
        ([RATE, "sweep.timeout=3ep"], "wall-clock"),
        ([RATE, "hydra/launcher=joblib"], "sweep.parallel"),
    ],
)
def test_a_mistake_in_the_space_is_named_at_once(arguments, words):
    assert words in refused("tune", *arguments)
    assert not Path("runs").exists()
