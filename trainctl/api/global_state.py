"""Protecting the calling program's global state: its RNGs, gradient mode and signal handlers."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from trainctl.core.draws import generators_kept
from trainctl.core.modes import modes_kept
from trainctl.runtime import signals
from trainctl.utils.errors import Stopped


@contextmanager
def preserve_global_state(task: nn.Module, device: torch.device) -> Iterator[None]:
    """Enable gradients, and afterwards restore the RNG states, the gradient mode and each module's training flag."""
    with (
        modes_kept(task),
        generators_kept(device),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def interruptible(quiet: bool) -> Iterator[None]:
    """Let a stop signal save the run, and then pass it on to the program's own handler.

    The call then ends as Python would end it, with `KeyboardInterrupt` or `SystemExit`.
    """
    try:
        with signals.watching(quiet=quiet, exits=False):
            yield
    except Stopped as stop:
        signum = stop.signum
        status = stop.status
    else:
        return
    handler = signal.getsignal(signum)
    if callable(handler):
        handler(signum, None)
    raise KeyboardInterrupt if signum == signal.SIGINT else SystemExit(status)
