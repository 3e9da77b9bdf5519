"""Speeds, on a clock that only the job's parts move."""

from types import SimpleNamespace

import pytest
import torch

from tests.callbacks.monitor_support import fit, timed
from tests.support import runs, toys
from tests.support.commands import callback, cli, job, sabotage
from trainctl.callbacks.stopwatch import TimedCallback

pytestmark = pytest.mark.usefixtures("staged_time")
SPEED = "+callback=[speed]"


def speeds(step):
    row = next(row for row in runs.rows("run") if row["step"] == step)
    return {name.removeprefix("speed/"): value for name, value in row.items() if name.startswith("speed/")}


@pytest.mark.parametrize("val", [16, 0])
def test_start_up_evaluating_logging_and_saving_do_not_count(val):
    pauses = callback("dawdler", "watched.Dawdler", log=3, save=50, eval_end=20)
    work = timed(sample=1 / 16, val=val, forward=1, backward=2, scoring=70, first=500)
    result = fit(*work, SPEED, *pauses, "log_interval=2ba", "checkpoint.interval=3ba", "max_duration=3ep")
    for step in range(2, 13, 2):
        assert speeds(step).keys() == {"samples_per_second", "step_seconds", "data_wait", "seconds_left"}
        assert [*speeds(step).values()][:3] == pytest.approx([4, 4, 0.25])
    assert "  4.0 samples/s" in result.err


def test_the_window_forgets():
    slower = "+data.train.after=64"
    fit(*timed(sample=1 / 8, forward=1), slower, SPEED, "callback.speed.window=3ba", "max_duration=8ba")
    seconds = runs.column("run", "speed/step_seconds")
    assert [seconds[step] for step in range(4, 9)] == pytest.approx([1, 5 / 3, 7 / 3, 3, 3])


def test_tokens_are_counted_without_padding():
    tokens = [*job("sequences", "Tagger", train=48), "task._target_=toys.Tokens", "loader.shuffle=false"]
    fit(*tokens, *callback("dawdler", "watched.Dawdler", optimizer=2), SPEED, "max_duration=3ba")
    real = int((toys.sequences(48).tensors[1][16:] != -100).sum())
    assert speeds(3)["tokens_per_second_per_device"] == pytest.approx(real / 4)


@pytest.mark.slow
def test_the_time_left_includes_the_evaluations_to_come():
    fit(*timed(forward=1, scoring=6), SPEED, "log_interval=1ep", "max_duration=5ep")
    assert [speeds(step)["seconds_left"] for step in (12, 16, 20)] == pytest.approx([20, 10, 0], rel=0.1)


@pytest.mark.slow
def test_a_resume_counts_neither_the_break_nor_the_earlier_steps(staged_time):
    fit(*timed(forward=2, first=9), SPEED, "log_interval=2ba", *sabotage("SIGTERM", 3), status=143)
    staged_time.spend(3600)
    cli("resume", "run")
    assert runs.column("run", "speed/step_seconds") == pytest.approx({2: 2, 4: 11, 6: 2, 8: 2})


class Queue:
    """A GPU that works off what it is given, behind the process."""

    def __init__(self, clock):
        self.clock, self.free_at = clock, 0

    def launch(self, seconds):
        self.free_at = max(self.free_at, self.clock.now()) + seconds

    def event(self, enable_timing):
        event = SimpleNamespace()
        event.record = lambda: setattr(event, "at", max(self.free_at, self.clock.now()))
        event.query = lambda: event.at <= self.clock.now()
        event.elapsed_time = lambda end: 1000 * (end.at - event.at) if end.query() else pytest.fail("a wait")
        return event


@pytest.mark.parametrize(("loading", "share"), [(3, 0), (4.5, 0.5 / 5.5), (9, 0.5)])
def test_on_a_gpu_only_the_wait_that_leaves_it_idle_counts(staged_time, monkeypatch, loading, share):
    """A step takes the process 1 s to launch, and the GPU 5 s to do."""
    gpu, watch = Queue(staged_time), TimedCallback()
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    clock = SimpleNamespace(step=0, samples=0, tokens=0)
    state = SimpleNamespace(device=torch.device("cuda"), data_seconds=0.0, clock=clock)
    watch.on_fit_start(state)
    assert watch.watch_device()
    start = watch.lap()
    for _ in range(1000):
        staged_time.spend(loading)
        state.data_seconds += loading
        watch.on_step_start(state)
        gpu.launch(5)
        staged_time.spend(1)
        watch.on_step_end(state)
    staged_time.spend(max(0, gpu.free_at - staged_time.now()))  # as the engine waits before it logs
    watch.on_log(state, {})
    assert watch.lap().since(start).data_wait_fraction == pytest.approx(share, abs=0.002)
