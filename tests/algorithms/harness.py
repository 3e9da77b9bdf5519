"""Driving one algorithm by hand, outside the engine."""

from contextlib import nullcontext

import torch
from torch import nn

from trainctl.algorithms import CutMix, LabelSmoothing, MixUp, MixUpOrCutMix
from trainctl.core.batch import columns
from trainctl.core.clock import Clock
from trainctl.core.draws import Draws
from trainctl.core.duration import Duration
from trainctl.core.info import DataInfo
from trainctl.core.ranking import Ranking
from trainctl.core.settings import Settings
from trainctl.core.state import State
from trainctl.distributed.strategy import Strategy
from trainctl.tasks import Classification


class Blind(nn.Module):
    """Logits for any input."""

    def __init__(self, classes=4):
        super().__init__()
        self.classes = classes

    def forward(self, inputs=None, **named):
        return torch.zeros(len(next(iter(named.values())) if named else inputs), self.classes)


def started(algorithm, batch, model=None, task=None, steps=100, **info):
    """The state of a run of `steps` steps on `batch`, for which `algorithm` has been started."""
    task, cpu, length = task or Classification(model or Blind()), torch.device("cpu"), Duration(steps, "ba")
    clock, settings = Clock(length, 64, epoch_size=640), Settings(max_duration=length)
    state = State(
        settings, task, DataInfo(**info), clock, Strategy(cpu), cpu, "fp32", nullcontext, batch, Ranking(None)
    )
    state.example_size = len(next(columns(batch), ()))
    if isinstance(algorithm, LabelSmoothing | MixUp | CutMix | MixUpOrCutMix):  # they ask the task for its classes
        task.setup(state.info, task(batch))
    algorithm.start(state)
    return state


def draws(size, seed=0):
    return Draws(("test", seed), 0, size, size)


def transformed(algorithm, batch, **arguments):
    return algorithm.transform_batch(started(algorithm, batch, **arguments), batch, draws(len(batch[0])))
