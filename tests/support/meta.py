"""A training step on the `meta` device, which fails on a stray CPU tensor and on any read from the device."""

from pathlib import Path

import torch

from trainctl.config.build import build_job
from trainctl.config.compose import compose
from trainctl.config.imports import use_project
from trainctl.config.validate import validate
from trainctl.core.hooks import Algorithm, Callback, overriding
from trainctl.distributed.strategy import Strategy
from trainctl.engine.setup import prepare_job
from trainctl.engine.step import Step
from trainctl.runner.resources import connect_algorithms


def meta_steps(overrides, steps=2):
    """Returns the state, whose logged values are all still unread."""
    use_project(Path.cwd())
    config, strategy = compose(overrides).config, Strategy(torch.device("meta"))
    job = build_job(config, validate(config), strategy)
    connect_algorithms(job.algorithms, job.data)
    with prepare_job(job, strategy) as prepared:
        state = prepared.state
        state.optimizers = job.optimizers(state.task)
        for algorithm in job.algorithms.values():
            algorithm.start(state)
        step, shares = Step(prepared), prepared.loaders.training(state.clock)
        state.task.train()

        def emit(name):
            for hook in overriding(job.callbacks.values(), Callback, name):
                hook(state)

        emit("on_fit_start")
        for _ in range(steps):
            share = next(shares)
            emit("on_step_start")
            state.clock.advance(share.total, step(share))
            for hook in overriding(job.algorithms.values(), Algorithm, "after_step"):
                hook(state)
            emit("on_step_end")
    return state
