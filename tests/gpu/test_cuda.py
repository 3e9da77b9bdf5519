"""What only a GPU can show. `make test-gpu` runs these."""

import json
from pathlib import Path

import pytest

from tests.gpu.device import EXACT, ON_DEVICE, needs_cuda, needs_device, needs_two_gpus
from tests.support import runs
from tests.support.commands import SGD, callback, cli, job, sabotage

pytestmark = [pytest.mark.gpu, needs_device]

STACK = [
    "+algorithm=[mixup,label_smoothing,progressive_resizing,ema]",
    "data.augment.crop=true",
    "data.augment.flip=true",
]

PROBES = """
import torch, trainctl

class NoWaiting(trainctl.Callback):
    '''From the third step on, any wait for the device inside a step raises.'''
    def on_step_start(self, state):
        torch.cuda.set_sync_debug_mode("error" if state.clock.step >= 2 else "default")
    def on_step_end(self, state):
        torch.cuda.set_sync_debug_mode("default")
    on_fit_end = on_step_end

class Hungry(torch.nn.Linear):
    '''Each sample asks for a fifth of the device's memory.'''
    def __init__(self):
        super().__init__(6, 3)
    def forward(self, inputs):
        torch.empty(len(inputs), torch.cuda.mem_get_info()[1] // 5, dtype=torch.uint8, device=inputs.device)
        return super().forward(inputs)
"""


@pytest.fixture(autouse=True)
def probes(project):
    (project / "probes.py").write_text(PROBES)


@needs_cuda
@pytest.mark.parametrize("precision", ["auto", "amp_fp16"])
def test_the_quickstart(precision):
    cli("fit", *ON_DEVICE, f"precision={precision}", "output_dir=run")
    best = runs.summary("run")["best"]["value"]
    assert best >= 0.85
    assert json.loads(cli("eval", "run", "accelerator=cpu", "precision=fp32", "--json").out)[
        "val/accuracy"
    ] == pytest.approx(best, abs=0.01)


def test_cuda_gives_the_cpus_weights_with_workers_and_microbatches():
    cli("fit", *job("Noisy"), *SGD, "output_dir=cpu")
    cli("fit", *job("Noisy"), *SGD, *EXACT, "loader.num_workers=2", "microbatch_size=5", "output_dir=cuda")
    runs.assert_close(runs.tensors("cuda"), runs.tensors("cpu"), 1e-5)


@pytest.mark.parametrize("precision", ["auto", pytest.param("amp_fp16", marks=needs_cuda)])
def test_a_deterministic_run_resumes_exactly(precision):
    overrides = [*EXACT, *STACK, f"precision={precision}", "max_duration=40ba", *sabotage("SIGTERM", 17)]
    cli("fit", *overrides, "output_dir=broken", status=143)
    cli("resume", "broken")
    cli("fit", *overrides, "output_dir=whole")
    runs.assert_same_ending("broken", "whole")


@needs_cuda
@pytest.mark.parametrize("extra", [[], ["precision=amp_fp16", "optimizer=decoupled_sgdw"], ["microbatch_size=24"]])
def test_the_step_never_waits_for_the_device(extra):
    watched = [*callback("probe", "probes.NoWaiting"), "grad_clip.threshold=1", "max_duration=10ba"]
    cli("fit", *ON_DEVICE, *STACK, *watched, *extra, "output_dir=run")
    assert runs.summary("run")["step"] == 10


@needs_cuda
def test_running_out_of_memory_halves_the_microbatch():
    hungry = [*job(model=None), "model._target_=probes.Hungry", *SGD, *EXACT]
    cli("fit", *hungry, "microbatch_size=auto", "output_dir=auto")
    cli("fit", *hungry, "microbatch_size=2", "output_dir=fixed")
    assert "microbatch_size=4" in Path("auto/train.log").read_text()
    runs.assert_close(runs.tensors("auto"), runs.tensors("fixed"), 1e-6)


def test_a_nan_is_found_at_its_step():
    poisoned = [*job(), *ON_DEVICE, "log_interval=50ba", *sabotage("nan", 3, hook="on_gradients"), "output_dir=run"]
    assert "at step 5" in cli("fit", *poisoned, status=1).err
    assert runs.checkpoints("run") == ["step-000003"]


@needs_cuda
def test_resnet50_with_the_cifar_recipes_settings():
    cli("fit", "+recipe=cifar10_resnet50", "data=fashion_sample", *ON_DEVICE, "max_duration=10ep", "output_dir=run")
    losses = list(runs.column("run", "train/loss").values())
    assert losses[-1] < losses[0] and runs.summary("run")["best"]["value"] > 0.25  # chance is 0.1


@needs_cuda
@pytest.mark.parametrize(
    "layout",
    [
        "devices=1 strategy=fsdp",
        pytest.param("devices=2 strategy=ddp distributed.sync_batchnorm=true", marks=needs_two_gpus),
        pytest.param("devices=2 strategy=fsdp distributed.sync_batchnorm=true", marks=needs_two_gpus),
    ],
)
def test_nccl_gives_the_weights_of_one_gpu_and_resumes_exactly(layout):
    overrides = [*job("pictures", "convnet"), "+model.batchnorm=true", *SGD, *EXACT, *sabotage("SIGTERM", 4)]
    cli("fit", *overrides, *layout.split(), "output_dir=broken", status=143)
    cli("resume", "broken")
    cli("fit", *overrides, *layout.split(), "output_dir=whole")
    cli("fit", *overrides, "output_dir=one")
    runs.assert_same_ending("broken", "whole")
    runs.assert_close(runs.tensors("whole"), runs.tensors("one"), 1e-5)
