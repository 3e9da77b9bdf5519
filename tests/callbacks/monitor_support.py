"""Overrides for the jobs in `watched`."""

from tests.support.commands import cli, job

EVERY = "learning_rate,speed,gpu_memory,cpu_memory,disk,network,grad_norm,predictions,model_summary,profiler"
HEARD = "+logger.heard._target_=watched.Heard"


def fit(*overrides, status=0, run="run"):
    return cli("fit", *overrides, f"output_dir={run}", status=status)


def timed(dataset="Slow", sample=0.0, val=16, **model):
    """4 steps of 16 an epoch. A sample takes `sample` seconds, and `model` has the times of `Costly`."""
    return [
        *job(model=None, train=64, val=val),
        *(f"data.train._target_=watched.{dataset}", f"data.train.seconds={sample}", "model._target_=watched.Costly"),
        *(f"+model.{name}={seconds}" for name, seconds in model.items()),
        *("logger=[csv]", "checkpoint.interval=null"),
    ]
