"""Compiled jobs against eager ones. They take longest, so the file's name puts them last."""

from pathlib import Path

import pytest

from tests.gpu.device import EXACT, needs_cuda, needs_device
from tests.support import runs
from tests.support.commands import SGD, cli, job
from tests.support.tiny_recipes import tiny

pytestmark = [pytest.mark.gpu, needs_device]


@pytest.mark.parametrize("mode", ["true", pytest.param("reduce-overhead", marks=needs_cuda)])
def test_compile_gives_the_same_weights_and_logged_losses(mode):
    overrides = [*job(), *SGD, *EXACT, "max_duration=4ep", "log_interval=1ep"]
    cli("fit", *overrides, "output_dir=eager")
    cli("fit", *overrides, f"compile={mode}", "output_dir=compiled")
    runs.assert_close(runs.tensors("compiled"), runs.tensors("eager"), 1e-5)
    assert runs.column("compiled", "train/loss") == pytest.approx(runs.column("eager", "train/loss"), rel=1e-4)


@needs_cuda
def test_a_language_model_evaluates_and_generates_between_cuda_graphs():
    steps = ["max_duration=12ba", "eval_interval=4ba", "optimizer.lr=0.01"]
    graphs = ["accelerator=cuda", "compile=reduce-overhead", "microbatch_size=null"]
    cli("fit", *tiny("gpt2_text"), *steps, *graphs, "output_dir=run")
    losses = runs.column("run", "val/loss")
    assert losses[12] < losses[4]
    assert len(list(Path("run/samples").iterdir())) == 3
