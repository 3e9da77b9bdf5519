"""The table of phases, on a clock that only the job's parts move, and real traces."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.callbacks.monitor_support import fit, timed
from tests.support import runs
from tests.support.commands import callback, cli, job, sabotage

PROFILER = "+callback=[profiler]"
STAGED = [
    *timed(sample=1 / 16, forward=2, backward=3, scoring=10, first=100),
    *(PROFILER, "callback.profiler.trace_start=null", "log_interval=2ba", "microbatch_size=8", "eval_batch_size=16"),
    *callback("dawdler", "watched.Dawdler", step=0.5, optimizer=4, log=0.25, save=7),
    *("monitor.metric=train/loss", "checkpoint.interval=4ba"),
]


def phases():
    lines = Path("run/profile/phases.txt").read_text().splitlines()[1:]
    return {
        line[:10].strip(): [float(cell.strip("%").replace(",", "")) for cell in line[10:].split()] for line in lines
    }


def ranges(path):
    events = json.loads(Path(path).read_text())["traceEvents"]
    return Counter(event["name"] for event in events if event.get("ph") == "X")


def test_each_second_is_in_its_phase(staged_time):
    shown = fit(*STAGED).err
    each_step = {"data": 1, "transform": 0, "forward": 4, "backward": 6, "optimizer": 4}
    expected = {phase: 7 * seconds for phase, seconds in each_step.items()}
    expected |= {"evaluation": 20, "logging": 1, "saving": 14, "other": 4, "start-up": 115}
    table = phases()
    assert {phase: row[0] for phase, row in table.items()} == expected | {"total": sum(expected.values())}
    assert table["backward"][1:] == [round(100 * 42 / sum(expected.values()), 1), 6000]
    assert Path("run/profile/phases.txt").read_text() in shown
    assert not list(Path("run/profile").glob("trace*"))


@pytest.mark.slow
def test_the_table_goes_on_across_a_resume(staged_time):
    fit(*STAGED, *sabotage("SIGTERM", 4, hook="on_eval_end"), status=143)
    assert phases()["backward"][0] == 18
    staged_time.spend(3600)
    cli("resume", "run")
    table = phases()
    assert (table["backward"][0], table["backward"][2], table["start-up"][0]) == (36, 6000, 230)
    assert table["total"][0] < 3600


def test_a_trace_holds_its_steps_and_no_evaluation():
    window = ["callback.profiler.trace_start=1ba", "callback.profiler.trace_length=3ba"]
    shown = fit(*job(), PROFILER, *window).err
    first, second = (ranges(f"run/profile/trace-step-00000{step}.json") for step in (2, 4))
    for found, steps in ((first, 2), (second, 1)):
        assert [found[name] for name in ("data", "forward", "backward", "optimizer", "aten::tanh")] == [steps] * 5
    assert "Traced steps 2 to 3" in shown and "Traced steps 4 to 4" in shown
    assert "Self CPU" in Path("run/profile/trace-step-000002.txt").read_text()


@pytest.mark.slow
def test_a_resume_does_not_trace_again_unless_the_window_has_changed():
    window = ["callback.profiler.trace_start=0ba", "callback.profiler.trace_length=1ba"]
    fit(*job(), PROFILER, *window, *sabotage("SIGTERM", 2), status=143)
    assert "Traced" not in cli("resume", "run").err
    assert "Traced steps 8 to 8" in cli("resume", "run", "max_duration=9ba", "callback.profiler.trace_start=7ba").err


@pytest.mark.slow
def test_a_run_too_short_for_the_trace_says_so():
    assert "ended before the profiler's trace_start, 10ba" in fit(*job(), PROFILER).err


@pytest.mark.slow
def test_a_crash_leaves_the_trace_so_far_and_torch_free_to_trace_again():
    overrides = [*job(), PROFILER, "callback.profiler.trace_start=0ba", *sabotage("raise", 1, hook="on_gradients")]
    with pytest.raises(ZeroDivisionError):
        fit(*overrides)
    assert ranges("run/profile/trace-step-000001.json")["forward"] == 2
    assert "Traced steps 1 to 3" in fit(*overrides, run="again").err


@pytest.mark.slow
def test_a_profile_that_cannot_be_written_does_not_end_the_run():
    fit(*job(), *sabotage("SIGTERM", 1), status=143)
    Path("run/profile").write_text("in the way")
    shown = cli("resume", "run", PROFILER, "callback.profiler.trace_start=0ba").err
    assert "Could not write" in shown and "ms per step" in shown
    assert runs.summary("run")["status"] == "finished"
