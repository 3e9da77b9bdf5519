"""The warning that a run waits for its data. No callback is chosen."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.callbacks.monitor_support import fit, timed
from tests.support.commands import callback, job
from trainctl.callbacks.progress import data_wait

LONG = ["max_duration=30ba", "log_interval=10ba", "eval_interval=15ba"]


@pytest.fixture(autouse=True)
def machine(staged_time, monkeypatch):
    """16 cores, of which the share `spare` is idle."""
    machine = SimpleNamespace(spare=0.9)
    monkeypatch.setattr(data_wait, "cores", lambda: 16)
    monkeypatch.setattr(data_wait, "_core_seconds", lambda: (machine.spare * staged_time.now(), staged_time.now()))
    return machine


def warnings(*overrides):
    return [line for line in fit(*overrides).err.splitlines() if "waiting for data" in line]


def test_it_is_said_once_with_the_workers_that_would_keep_up():
    said = warnings(*timed(sample=3 / 16, forward=1, scoring=100), *LONG, "display=none")
    assert said == ["Warning: Training spends 75% of its time waiting for data. Set loader.num_workers=3 (now 0)."]
    assert Path("run/train.log").read_text().count("waiting for data") == 1


def test_busy_cores_are_not_offered_more_workers(machine):
    machine.spare = 0.1
    (said,) = warnings(*timed(sample=3 / 16, forward=1), *LONG)
    assert "would not help" in said and "Set " not in said


@pytest.mark.parametrize(
    ("dataset", "advice"), [("slow_loader", "num_workers=3 on your DataLoader"), ("SlowStream", "__getitem__")]
)
@pytest.mark.slow
def test_data_that_the_loader_settings_do_not_reach(dataset, advice):
    (said,) = warnings(*timed(dataset, sample=3 / 16, forward=1), *LONG)
    assert advice in said and "Set loader.num_workers" not in said


@pytest.mark.slow
def test_a_short_run_hears_at_its_end_and_a_late_hunger_is_noticed():
    assert warnings(*timed(sample=0.3 / 16), "max_duration=12ba")
    Path("run").rename("short")
    assert warnings(*timed(sample=1, forward=1), "+data.train.after=300", *LONG)


@pytest.mark.parametrize(
    "overrides",
    [
        [*timed(sample=0.2 / 16, forward=1), *LONG],
        [*timed(sample=1), "max_duration=4ba"],
        [*timed(forward=1), *LONG, "data.val._target_=watched.Slow", "+data.val.seconds=100"],
        [*job(), *LONG, *callback("dawdler", "watched.Dawdler", step=1)],
    ],
    ids=["fed well enough", "too few steps to say", "slow validation data", "in memory"],
)
@pytest.mark.slow
def test_it_is_not_said_without_cause(overrides):
    assert not warnings(*overrides)


@pytest.mark.parametrize(
    ("workers", "share", "spare", "cache", "advice"),
    [
        (4, 0.5, 0.7, None, "Set loader.num_workers=8 (now 4)."),
        (4, 0.95, 0.7, True, "Set loader.num_workers=16 (now 4)."),
        (16, 0.9, 0.9, True, "Set loader.num_workers=32 (now 16)."),
        (4, 0.5, 0.7, False, "Set data.cache=true, to decode each image only once, or loader.num_workers=8 (now 4)."),
        (4, 0.5, 0.0, False, "Set data.cache=true, to decode each image only once."),
    ],
)
def test_the_advice(workers, share, spare, cache, advice):
    alone = {"settings": SimpleNamespace(num_nodes=1), "ranks": SimpleNamespace(size=1)}
    state = SimpleNamespace(reader="samples", workers=workers, **alone)
    assert data_wait.advice(state, {"cache": cache}, share, spare) == advice
