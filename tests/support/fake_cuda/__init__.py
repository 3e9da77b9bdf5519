"""The real `trainctl fit` on a CUDA device that is not there.

Tensors on the device are torch's fake tensors, which have a shape, strides and a type but no values. Tensors on the CPU
stay real. So a job takes its CUDA branches: autocast, loss scaling, fused optimizers and data held on the device. An
operation that mixes the two devices fails, and every wait of the host for the device is noted with its place.

These cannot run on fake tensors:

- Torch's backward engine, which asks the driver for a context. The graph's nodes are called from Python instead.
- Attention and cuDNN's LSTM, which ask the driver for a kernel. Stand-ins give the same shapes and types.
- Fused optimizers and loss scaling, which have no fake kernels. Only their devices and strides are checked.
- Loader workers, which pin memory. The data is read in the training process.

It cannot show values, memory, speed, the choice of kernels, NCCL, compiled graphs or CUDA graphs. `tests/gpu` does.
"""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

from tests.support.commands import cli
from tests.support.fake_cuda.driver import pretend_driver
from tests.support.fake_cuda.mode import FakeCuda
from trainctl import Callback

WARM_UP_STEPS = 2
WATCHED_STEPS = 2


@dataclass
class Watched:
    """What the device was asked between the warm-up and the last step's end, loading included."""

    waits: Counter = field(default_factory=Counter)
    """By `file:function`."""
    operations: list = field(default_factory=list)

    @property
    def launches(self):
        """Operations a step that run a kernel or a copy."""
        return len(self.operations) / WATCHED_STEPS

    def dtypes(self, name):
        """The types of the first argument of every operation by that name."""
        return {operation.dtype for operation in self.operations if operation.name == name}


class Watcher(Callback):
    mode = None

    def on_step_end(self, state):
        step = state.clock.step
        self.mode.recording = WARM_UP_STEPS <= step < WARM_UP_STEPS + WATCHED_STEPS


def fake_fit(*overrides):
    """Train a few steps, evaluate and save. No log point falls among the watched steps."""
    mode = FakeCuda()
    steps = WARM_UP_STEPS + WATCHED_STEPS
    fixed = [
        *("accelerator=cuda", "loader.num_workers=0", "display=none", "logger=[csv]"),
        *(f"max_duration={steps}ba", "eval_interval=null", "log_interval=100ba", "checkpoint.interval=100ba"),
        "eval_batch_size=256",  # a fake operation takes as long at any size
        f"+callback.watcher._target_={__name__}.Watcher",
    ]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Watcher, "mode", mode))
        stack.enter_context(pretend_driver())
        stack.enter_context(mode)
        cli("fit", *overrides, *fixed)
    return Watched(mode.waits, mode.operations)
