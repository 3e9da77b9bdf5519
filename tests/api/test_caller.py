"""What a program that calls `trainctl.Trainer` can rely on."""

import ast
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import trainctl
from tests.api.support import mlp, trainer
from tests.support import runs, toys

REPOSITORY = Path(trainctl.__file__).parents[1]


def global_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    switches = torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled(), torch.is_grad_enabled()
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return handlers, switches, generators, torch.get_num_threads()


def test_the_callers_global_state_is_left_alone():
    model, data = mlp(dropout=0.5).eval(), toys.Noisy()
    with torch.no_grad():
        before = global_state()
        made = trainer(model, data, deterministic=True, debug={"detect_anomaly": True})
        made.save_checkpoint("saved"), made.fit(), made.evaluate(), made.predict("val"), trainctl.load("run")
        assert global_state() == before
    assert not model.training and not model[3].training and model[0].weight.grad is None


@pytest.mark.slow
def test_naming_the_trainer_neither_draws_nor_imports_hydra():
    code = "import random, sys, trainctl; a = random.getstate(); trainctl.Trainer"
    code += "; print(a == random.getstate(), 'hydra' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]


def test_it_works_off_the_main_thread():
    trainer(output_dir="main").fit()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(trainer(output_dir="aside").fit).result()
    runs.assert_same_ending("main", "aside")


@pytest.mark.parametrize(("name", "raised"), [("SIGINT", KeyboardInterrupt), ("SIGTERM", SystemExit)])
def test_a_signal_saves_then_reaches_the_programs_handler(name, raised):
    made, heard = trainer(callbacks=[toys.Sabotage(name, 2)]), []
    usual = signal.signal(signal.Signals[name], lambda *_: heard.append(runs.summary("run")))
    try:
        with pytest.raises(raised):
            made.fit()
    finally:
        signal.signal(signal.Signals[name], usual)
    assert [(summary["status"], summary["step"]) for summary in heard] == [("stopped", 2)]
    made.fit()
    trainer(output_dir="whole").fit()
    runs.assert_same_ending("run", "whole")


def test_a_callback_cannot_call_its_trainer():
    class Meddler(trainctl.Callback):
        def on_step_end(self, state):
            made.save_checkpoint("saved")

    made = trainer(callbacks=[Meddler()])
    with pytest.raises(trainctl.InputError, match="request_save"):
        made.fit()


def test_type_checkers_see_the_names_that_are_imported_lazily():
    stub = ast.parse(Path(trainctl.__file__).with_suffix(".pyi").read_text())
    declared = {node.names[0].asname: node.module for node in stub.body if isinstance(node, ast.ImportFrom)}
    assert declared == {name: getattr(trainctl, name).__module__ for name in trainctl.__all__}


SCRIPT = f"""
import json, sys
sys.path.insert(0, {str(REPOSITORY)!r})
import trainctl
assert "torch" not in sys.modules
import torch
from tests.api.support import mlp, trainer

made = trainer(output_dir=sys.argv[1], strategy=sys.argv[2])
made.fit(max_duration="1ep")
made.evaluate()
made.fit(max_duration="2ep")
made.save_checkpoint(sys.argv[1] + "-saved")
with open(sys.argv[1] + ".json", "w") as file:
    file.write(json.dumps([made.evaluate()["val/loss"], *(row["confidence"] for row in made.predict("val"))]))
assert "hydra" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_script_under_torchrun_gives_the_run_of_one_process_without_hydra(strategy):
    Path("train.py").write_text(SCRIPT)
    launcher = ["torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [sys.executable, "-m", *launcher, "--nproc-per-node=2", "train.py", "two", strategy],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    (made := trainer()).fit()
    runs.assert_close(dict(trainctl.load("two-saved").model.state_dict()), runs.tensors("run"), 1e-6)
    expected = [made.evaluate()["val/loss"], *(row["confidence"] for row in made.predict("val"))]
    assert ast.literal_eval(Path("two.json").read_text()) == pytest.approx(expected, abs=1e-5)
