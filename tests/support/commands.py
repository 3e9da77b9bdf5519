"""Running `trainctl` in this process, and the overrides of some tiny jobs."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from trainctl.cli import main

SGD = ["optimizer=sgd", "optimizer.lr=0.1", "scheduler.warmup=0ba"]


def job(dataset="points", model="mlp", train=40, val=21):
    """A job on `toys`: 3 steps an epoch for 2 epochs, logging each. Later overrides win."""
    return [
        "data=torch_dataset",
        *(f"data.train._target_=toys.{dataset}", f"data.train.size={train}"),
        *([f"data.val._target_=toys.{dataset}", f"data.val.size={val}", "data.val.seed=1"] if val else []),
        *([f"model._target_=toys.{model}"] if model else []),
        *("batch_size=16", "max_duration=2ep", "log_interval=1ba", "accelerator=cpu", "loader.num_workers=0"),
    ]


def callback(name, target, **arguments):
    return [f"+callback.{name}._target_={target}", *(f"+callback.{name}.{k}={v}" for k, v in arguments.items())]


def sabotage(action, step, **arguments):
    return callback("sabotage", "toys.Sabotage", action=action, step=step, **arguments)


@dataclass
class Result:
    status: int
    out: str
    err: str


def cli(*arguments, status=0):
    """Asserts the exit status, unless `status` is None."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        result = Result(main([str(argument) for argument in arguments]), "", "")
    result.out, result.err = out.getvalue(), err.getvalue()
    assert status is None or result.status == status, f"status {result.status}\n{result.err}"
    return result


def refused(*arguments):
    """The message of a command that must end with status 2."""
    return cli(*arguments, status=2).err
