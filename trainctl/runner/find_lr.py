"""The learning rate range test: a job's first steps at a rising rate, on one device, with nothing saved or logged."""

import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from trainctl.config.build import build_job
from trainctl.config.groups import TARGET, Config
from trainctl.config.validate import check_settings
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm, Schedule, overriding
from trainctl.core.modes import set_training_mode
from trainctl.core.settings import Debug
from trainctl.distributed.strategy import Strategy
from trainctl.engine.precompute import precompute
from trainctl.engine.setup import PreparedJob, prepare_job
from trainctl.engine.step import Step
from trainctl.optim.range_test import RangeTest
from trainctl.runner.resources import connect_algorithms
from trainctl.runtime.cuda import claim
from trainctl.runtime.device import accelerator
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require
from trainctl.utils.messages import log


def find_lr(config: Config, start: float, end: float, steps: int) -> RangeTest:
    """Train for one step at each of `steps` learning rates, spaced geometrically from `start` to `end`.

    `config` must have been validated. The rates replace `optimizer.lr`, and other parameter groups keep their ratio
    to it. The test ends early if the loss diverges.
    """
    settings = check_settings(config)
    # The test poses as the start of a very long run, so that no algorithm goes through its own schedule.
    settings = replace(
        settings,
        max_duration=Duration(1000 * steps, "ba"),
        min_duration=None,
        batch_schedule=None,
        on_nonfinite="stop",
        debug=Debug(overfit_batches=settings.debug.overfit_batches),
    )
    kind = accelerator(settings)
    index = settings.devices[0] if isinstance(settings.devices, list) else 0
    strategy = Strategy(torch.device(kind, index) if kind == "cuda" else torch.device(kind))
    claim(strategy.device)
    test_overrides = {
        "callback": {},
        "logger": {},
        "scheduler": {TARGET: "trainctl.optim.ConstantSchedule"},
        "param_groups": _unscheduled_groups(config),
    }
    job = build_job(config | test_overrides, settings, strategy)
    if len(job.task.parameter_sets()) > 1:
        raise InputError("find-lr needs one loss that training lowers, and this task has several optimizers.")
    connect_algorithms(job.algorithms, job.data)
    with prepare_job(job, strategy) as prepared:
        precompute(prepared, ["train"])
        return _run_range_test(prepared, np.geomspace(start, end, steps).tolist(), config["optimizer"]["lr"])


def _unscheduled_groups(config: Config) -> Config:
    return {name: {**group, "scheduler": None} for name, group in (config.get("param_groups") or {}).items() if group}


def _run_range_test(prepared: PreparedJob, rates: list[float], base_lr: float) -> RangeTest:
    state = prepared.state
    algorithms = prepared.job.algorithms.values()
    test = RangeTest()
    state.optimizers = prepared.job.optimizers(state.task)
    for algorithm in algorithms:
        algorithm.start(state)
    step = Step(prepared)
    ratios = [group["initial_lr"] / base_lr for group in step.groups]
    set_training_mode(state.task, prepared.held_in_eval)
    log.info(f"Trying {len(rates)} rates from {rates[0]:g} to {rates[-1]:g}, one step each.")
    with closing(step.batches()) as batches:
        for rate in rates:
            # The peak rate itself is set, since decoupled weight decay scales with the ratio of the rate to the peak.
            for group, ratio in zip(step.groups, ratios, strict=True):
                group["initial_lr"] = rate * ratio
                group["schedule"] = Schedule()
            share = next(batches)
            state.clock.advance(share.total, step(share), share.ends_epoch)
            for hook in overriding(algorithms, Algorithm, "after_step"):
                hook(state)
            state.task.averages.sync(prepared.strategy.gather)
            test.add(rate, state.task.averages.take().get("loss", math.nan))
            if test.diverged:
                break
    return test


def plot(test: RangeTest, suggestion: float | None, path: Path) -> None:
    """Save a plot of the loss against the learning rate."""
    figure = require("matplotlib.figure", "experiments").Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(test.rates, test.losses, color="0.75", linewidth=1, label="each step")
    axes.plot(test.rates, test.smoothed(), label="smoothed")
    if suggestion:
        axes.axvline(suggestion, color="tab:red", linestyle="--", label=f"suggested: {suggestion:g}")
    # A loss that explodes would flatten all the rest.
    low = min(test.losses)
    high = max(test.losses[: test.lowest() + 1])
    span = (high - low) or abs(high) or 1.0
    axes.set(xscale="log", xlabel="optimizer.lr", ylabel="training loss", ylim=(low - span / 10, high + span / 2))
    axes.legend()
    figure.savefig(path, dpi=150)
