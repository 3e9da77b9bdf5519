"""A tiny job for `trainctl.Trainer`."""

from functools import partial

import torch

import trainctl
from tests.support import toys
from trainctl.optim import ConstantSchedule

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
_POINTS = object()


def mlp(**arguments):
    torch.manual_seed(0)
    return toys.mlp(**arguments)


def trainer(model=None, train_data=_POINTS, eval_data=_POINTS, **arguments):
    """3 steps an epoch for 2 epochs, logging each."""
    usual = {"optimizer": SGD, "scheduler": ConstantSchedule(), "max_duration": "2ep", "log_interval": "1ba"}
    usual |= {"accelerator": "cpu", "display": "none", "output_dir": "run"}
    usual |= {} if isinstance(train_data, torch.utils.data.DataLoader) else {"batch_size": 16}
    return trainctl.Trainer(
        mlp() if model is None else model,
        toys.points() if train_data is _POINTS else train_data,
        toys.points(21, 1) if eval_data is _POINTS else eval_data,
        **usual | arguments,
    )


class Crash(trainctl.Callback):
    """Raises when `step` steps are done."""

    def __init__(self, step=None):
        self.step = step

    def on_step_start(self, state):
        if state.clock.step == self.step:
            raise ZeroDivisionError
