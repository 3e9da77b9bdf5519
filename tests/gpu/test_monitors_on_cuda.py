"""What only a GPU can show of the monitors. `make test-gpu` runs these."""

import json
from pathlib import Path

import pytest

from tests.gpu.device import needs_cuda
from tests.support import runs
from tests.support.commands import callback, cli, job

pytestmark = [pytest.mark.gpu, needs_cuda]

PROBES = """
import time, torch, toys, trainctl

class Spike(trainctl.Callback):
    '''Holds 1 GiB for a moment in step 2, and 0.25 GiB from step 4 on.'''
    def on_step_end(self, state):
        if state.clock.step == 2:
            torch.empty(2**30, dtype=torch.uint8, device=state.device)
        if state.clock.step == 4:
            self.held = torch.empty(2**28, dtype=torch.uint8, device=state.device)

class NoWaiting(trainctl.Callback):
    '''Any wait for the device raises, from the end of step 2 to the end of step 9.'''
    def on_step_end(self, state):
        torch.cuda.set_sync_debug_mode("error" if 2 <= state.clock.step < 9 else "default")
    def on_fit_end(self, state):
        torch.cuda.set_sync_debug_mode("default")

class Heavy(torch.nn.Linear):
    '''Keeps the GPU busy for a good part of a second in each forward pass.'''
    def __init__(self):
        super().__init__(6, 3)
    def forward(self, inputs):
        torch.cuda._sleep(5 * 10**8)
        return super().forward(inputs)

class Slow(toys.Noisy):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)
"""
HEAVY = [*job(model=None, train=160, val=0), "model._target_=probes.Heavy"]


@pytest.fixture(autouse=True)
def probes(project):
    (project / "probes.py").write_text(PROBES)


def fit(*overrides):
    return cli("fit", *overrides, "accelerator=cuda", "output_dir=run")


def test_memory_shows_a_peak_in_its_own_row_only():
    fit(*job(), "+callback=[gpu_memory]", *callback("spike", "probes.Spike"))
    peak, held, reserved = (runs.column("run", f"gpu_memory/{name}_gib") for name in ("peak", "allocated", "reserved"))
    assert peak[2] - held[2] == pytest.approx(1, abs=0.1)
    assert peak[3] - held[3] < 0.1
    assert held[4] - held[3] == pytest.approx(0.25, abs=0.01)
    assert reserved[2] >= peak[2]


@pytest.mark.parametrize("extra", [[], ["precision=amp_fp16"], ["callback.grad_norm.p=3"]])
def test_no_monitor_waits_for_the_device_between_log_points(extra):
    monitors = "learning_rate,speed,gpu_memory,cpu_memory,disk,network,grad_norm,predictions,profiler"
    chosen = [f"+callback=[{monitors}]", "callback.grad_norm.per_layer=true", "callback.profiler.trace_start=null"]
    fit(*chosen, *callback("probe", "probes.NoWaiting"), "max_duration=10ba", *extra)
    assert runs.column("run", "grad_norm/l3" if extra[-1:] == ["callback.grad_norm.p=3"] else "grad_norm/l2")[10] > 0


def test_the_gpus_time_goes_to_the_phase_that_queued_the_work():
    fit(*HEAVY, "+callback=[profiler]", "callback.profiler.trace_start=2ba", "log_interval=1ep", "max_duration=1ep")
    lines = Path("run/profile/phases.txt").read_text().splitlines()[1:]
    seconds = {line[:10].strip(): float(line[10:].split()[0]) for line in lines}
    assert seconds["forward"] > 3 * (seconds["backward"] + seconds["optimizer"])
    events = json.loads(Path("run/profile/trace-step-000003.json").read_text())["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)


def test_loading_behind_a_busy_gpu_is_no_wait():
    fit(*HEAVY, "data.train._target_=probes.Slow", "+callback=[speed]", "log_interval=1ep", "max_duration=1ep")
    assert runs.column("run", "speed/data_wait")[10] < 0.05
