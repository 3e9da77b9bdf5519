"""Schedules against Composer 0.32.1's values and torch's schedulers."""

import json
import math

import pytest
import torch
from torch.optim import lr_scheduler

from tests.support import runs
from tests.support.commands import cli, job, refused, sabotage
from trainctl import Duration, optim
from trainctl.core.clock import Clock

FORMULAS = [
    "constant",
    "linear",
    "cosine",
    "polynomial",
    "step",
    "multistep",
    "exponential",
    "warm_restarts",
    "one_cycle",
]


def series(schedule, length="10ep", **more):
    """Ten steps an epoch, each of 10 samples, 70 tokens and 3 seconds."""
    clock, values = Clock(Duration.parse(length), 10, 100, **more), []
    while not clock.finished:
        values.append(schedule(clock))
        clock.advance(clock.next_batch(), 70)
        clock.seconds += 3
    return values


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (optim.LinearSchedule("0.1dur"), [0, 0.7, 0.9444444444, 0.6444444444, 0.3, 0.0111111111]),
        (optim.CosineSchedule("1ep", 0.1), [0, 0.7, 0.9931634889, 0.7472670161, 0.2854966365, 0.1002741278]),
        (optim.CosineSchedule(None, 0.1, "8ep"), [1, 0.9831048564, 0.9241613255, 0.5146934069, 0.1168951436, 0.1]),
        (optim.PolynomialSchedule("10ba"), [0, 0.7, 0.8919753086, 0.415308642, 0.09, 0.0001234568]),
        (optim.StepSchedule(None, "3ep", 0.5), [1, 1, 1, 0.5, 0.25, 0.125]),
        (optim.MultiStepSchedule(None, ["3ep", "55ba", "0.8dur"]), [1, 1, 1, 0.1, 0.01, 0.001]),
        (optim.MultiStepSchedule("10ba", ["5ep", "8ep"]), [0, 0.7, 1, 1, 0.1, 0.01]),
        (
            optim.ExponentialSchedule(gamma=0.5),
            [1, 0.6155722067, 0.3535533906, 0.0544094102, 0.0063457218, 0.0010466538],
        ),
        (
            optim.WarmRestartsSchedule(None, 0.05, "15ba", 1.5),
            [1, 0.5746510201, 1, 0.9471968381, 0.9912405996, 0.3898493964],
        ),
    ],
)
def test_some_of_composers_values(schedule, expected):
    values = series(schedule)
    assert [values[step] for step in (0, 7, 15, 42, 73, 99)] == pytest.approx(expected, abs=1e-8)


def from_composer(name, given):
    """Our schedule, and the factor on `optimizer.lr` that stands for Composer's `alpha` or `alpha_i`."""
    peak, warmup = given.get("alpha", given.get("alpha_i", 1.0)), given.get("t_warmup")
    decay = (warmup, given.get("alpha_f", 0) / peak, given.get("t_max"))
    return peak, {
        "Constant": lambda: optim.MultiStepSchedule(warmup, [given["t_max"]], 1 / peak),
        "Linear": lambda: optim.LinearSchedule(*decay),
        "CosineAnnealing": lambda: optim.CosineSchedule(*decay),
        "Polynomial": lambda: optim.PolynomialSchedule(*decay, given["power"]),
        "Step": lambda: optim.StepSchedule(warmup, given["step_size"], given["gamma"]),
        "MultiStep": lambda: optim.MultiStepSchedule(warmup, given["milestones"], given["gamma"]),
        "Exponential": lambda: optim.ExponentialSchedule(warmup, given["decay_period"], given["gamma"]),
        "CosineAnnealingWarmRestarts": lambda: optim.WarmRestartsSchedule(*decay[:2], given["t_0"], given["t_mult"]),
    }[name.removesuffix("Scheduler").removesuffix("WithWarmup")]()


def test_all_of_composers_values(shared):
    cases = json.loads((shared / "reference/reference_values.json").read_text())["schedulers"]
    assert cases
    for case in cases:
        peak, schedule = from_composer(case["scheduler"], case["params"])
        assert [peak * value for value in series(schedule)] == pytest.approx(case["expected"], abs=1e-8), case["params"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        # torch reaches the peak and the floor one step before the share that it is given.
        (optim.OneCycleSchedule("29ba", length="99ba"), lambda o: lr_scheduler.OneCycleLR(o, 1.0, 100)),
        (
            optim.WarmRestartsSchedule(period="7ba", growth=2),
            lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 7, 2),
        ),
        (optim.ExponentialSchedule(period="1ba", gamma=0.97), lambda o: lr_scheduler.ExponentialLR(o, 0.97)),
    ],
)
def test_torchs_schedulers(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0, momentum=0.9)
    scheduler = theirs(optimizer)
    for value in series(ours):
        assert value == pytest.approx(scheduler.get_last_lr()[0], abs=1e-12)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    "make",
    [
        lambda span: optim.CosineSchedule(span, 0.1),
        lambda span: optim.OneCycleSchedule(span),
        lambda span: optim.StepSchedule(None, span),
        lambda span: optim.MultiStepSchedule(None, [span]),
        lambda span: optim.ExponentialSchedule(span, span),
        lambda span: optim.WarmRestartsSchedule("5ba", 0, span, 2),
        lambda span: optim.WarmRestartsSchedule(None, 0, span),
    ],
)
def test_every_unit_gives_the_same_curve(make):
    expected = series(make("20ba"), "100ba")
    for length in ("10ep", "1000sp", "7000tok", "5min"):
        for span in ("2ep", "20ba", "200sp", "1400tok", "0.2dur", "1min"):
            assert series(make(span), length) == pytest.approx(expected, abs=1e-9), (length, span)


@pytest.mark.parametrize("steps", [90, 101, 103])
def test_cycles_that_divide_the_run_end_with_it(steps):
    values = series(optim.WarmRestartsSchedule("3ba"), f"{steps}ba")
    assert values[:4] == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert sum(values[step] - values[step - 1] > 0.9 for step in range(1, steps)) == 3
    assert values[-1] < 0.01


@pytest.mark.parametrize("name", FORMULAS)
def test_every_option_trains_at_any_length(name):
    for length in ("1ba", "7ba"):
        cli("fit", *job(), f"scheduler={name}", f"max_duration={length}", "logger=[csv]", f"output_dir={length}")
        rates = runs.column(length, "lr").values()
        assert all(0 <= rate <= 0.003 for rate in rates) and max(rates) > 0.002


def test_a_growing_batch_follows_its_schedule_and_the_rate_follows_the_epochs():
    arguments = [
        *job(train=32),
        "batch_size=4",
        "batch_schedule={1ep:8,2ep:16}",
        "max_duration=3ep",
        "microbatch_size=4",
    ]
    arguments += ["optimizer=sgd", "optimizer.lr=1", "scheduler=linear", "scheduler.warmup=0ba"]
    cli("fit", *arguments, "output_dir=run")
    epochs = [step / 8 for step in range(8)] + [1 + step / 4 for step in range(4)] + [2, 2.5]
    assert list(runs.column("run", "lr").values()) == pytest.approx([1 - epoch / 3 for epoch in epochs])

    cli("fit", *arguments, *sabotage("SIGTERM", 10), "output_dir=stopped", status=143)
    cli("resume", "stopped")
    runs.assert_same_ending("run", "stopped")


SCORES = [5, 4, 4, 4.5, 3.95, 3, math.nan, 3, 3, 3, 3, 3, 3, 2, 2, 2]
SCRIPTED = f"""
from math import nan
import torch, trainctl
class Scripted(trainctl.Task):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("steps", torch.tensor(0))
    def forward(self, batch):
        self.steps += self.training
        return self.model(batch[0])
    def loss(self, outputs, batch):
        return trainctl.Loss(outputs.square().sum(), len(outputs))
    def measure(self, outputs, batch, metrics):
        self.log("error", {SCORES}[int(self.steps) - 1])
"""


def test_plateau_equals_torchs_and_resumes(project):
    (project / "scripted.py").write_text(SCRIPTED)
    arguments = [*job(val=8), "task._target_=scripted.Scripted", "monitor.metric=val/error", "max_duration=16ba"]
    arguments += ["eval_interval=1ba", "optimizer.lr=0.1", "scheduler=plateau", "scheduler.patience=2"]
    arguments += ["scheduler.gamma=0.5", "scheduler.cooldown=1", "scheduler.min_delta=0.1", "scheduler.floor=0.1"]
    assert "falls to 0.5 of its peak" in cli("fit", *arguments, "output_dir=run").err

    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    theirs = lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1, 0.1, "abs", cooldown=1, min_lr=0.01)
    expected = []
    for score in SCORES:
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step(score)
    assert len(set(expected)) > 3
    assert list(runs.column("run", "lr").values()) == pytest.approx(expected)

    cli("fit", *arguments, *sabotage("SIGTERM", 7), "output_dir=stopped", status=143)
    cli("resume", "stopped")
    assert runs.column("stopped", "lr") == runs.column("run", "lr")


def test_plateau_waits_for_the_end_of_the_warm_up():
    still = ["optimizer=sgd", "optimizer.lr=1e-30", "scheduler=plateau", "scheduler.patience=1", "eval_interval=1ba"]
    cli("fit", *job(), *still, "scheduler.warmup=4ba", "output_dir=run")
    assert [rate * 1e30 for rate in runs.column("run", "lr").values()] == pytest.approx([0, 0.25, 0.5, 0.75, 0.1, 0.01])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["scheduler=step", "scheduler.period=0ep"], "'scheduler.period' must be more than 0ep"),
        (["scheduler=multistep", "scheduler.milestones=[30,60]"], "Did you mean '30ep'"),
        (["scheduler=multistep", "scheduler.milestones=[5tok]"], "counts no tokens"),
        (["scheduler=warm_restarts", "scheduler.growth=0.5"], "must be at least 1"),
        (["scheduler.warmup=4ba", "scheduler.length=1ep"], "must outlast the warm-up"),
        (["scheduler=plateau", "debug.limit_val_batches=0"], "no validation data"),
        (["scheduler=plateau", "eval_interval=null"], "'eval_interval' cannot be null"),
        (["scheduler._target_=torch.optim.lr_scheduler.StepLR"], "scheduler"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(overrides, words):
    assert words in refused("fit", *job(), *overrides)


def test_milestones_beyond_the_run_are_pointed_out():
    err = cli("fit", *job(), "scheduler=multistep", "scheduler.milestones=[1ep,30ep]").err
    assert "the run ends before 30ep" in err
