"""`trainctl eval`."""

import json

from tests.support import runs
from tests.support.commands import cli, job


def scores(*arguments):
    return json.loads(cli("eval", *arguments, "--json").out)


def test_it_gives_the_numbers_that_training_logged():
    cli("fit", *job(), "output_dir=run")
    step = runs.summary("run")["best"]["step"]
    assert scores("run") == {name: runs.column("run", name)[step] for name in ("val/loss", "val/accuracy")}
    import torch

    from trainctl.runner.restore import load

    assert len(load("run").predict(torch.zeros(2, 6))) == 2
