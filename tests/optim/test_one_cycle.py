"""Cycled momentum against torch's `OneCycleLR`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.imagenet.support import RECORDED, Recorder
from tests.support import runs
from tests.support.commands import cli, job, refused, sabotage

# torch reaches the peak and the floor one step before the share that it is given.
CYCLE = ["scheduler=one_cycle", "scheduler.cycle_momentum=true", "scheduler.warmup=2ba", "scheduler.length=9ba"]
COMMAND = ["fit", *job(), *CYCLE, "max_duration=10ba", "optimizer.lr=0.1"]


@pytest.mark.parametrize(
    ("name", "make"), [("sgd", partial(torch.optim.SGD, momentum=0.5)), ("adam", torch.optim.Adam)]
)
def test_it_gives_torchs_weights_and_resumes_exactly(name, make):
    cli(*COMMAND, f"optimizer={name}", *RECORDED, "output_dir=whole")
    model = Recorder.last.model
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    for inputs, labels in Recorder.last.batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()
    runs.assert_close(runs.tensors("whole"), dict(model.state_dict()), 1e-5)

    cli(*COMMAND, f"optimizer={name}", *sabotage("SIGTERM", 4), "output_dir=parts", status=143)
    cli("resume", "parts")
    runs.assert_same_ending("parts", "whole")


def test_between_updates_a_group_has_its_configured_momentum(project):
    (project / "own.py").write_text(
        "import trainctl\n"
        "class Check(trainctl.Callback):\n"
        "    def on_save(self, state):\n"
        "        print({group['momentum'] for group in state.optimizers[''].param_groups})\n"
    )
    printed = cli(*COMMAND, "optimizer=decoupled_sgdw", "+callback.check._target_=own.Check").out
    assert {line for line in printed.splitlines() if line.startswith("{")} == {"{0.9}"}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([*COMMAND, "optimizer=sgd", "optimizer.momentum=0"], "SGD has no momentum"),
        ([*COMMAND, "scheduler.max_momentum=0.8"], "at least the base_momentum"),
        (["fit", "scheduler=one_cycle", "scheduler.max_momentum=0.9"], "needs scheduler.cycle_momentum=true"),
    ],
)
def test_what_cannot_be_cycled_is_refused(overrides, words):
    assert words in refused(*overrides)
