"""Leaving the calling program as it was found."""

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
def undisturbed(task: nn.Module, device: torch.device) -> Iterator[None]:
    """The random generators, the gradient mode and each module's training flag are put back."""
    with (
        modes_kept(task),
        generators_kept(device),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def interruptible(quiet: bool) -> Iterator[None]:
    """A stop signal saves the run. It then reaches the program's own handler, and ends the call as Python would."""
    try:
        with signals.watching(quiet=quiet, exits=False):
            yield
    except Stopped as stop:
        signum, status = stop.signum, stop.status
    else:
        return
    if callable(handler := signal.getsignal(signum)):
        handler(signum, None)
    raise KeyboardInterrupt if signum == signal.SIGINT else SystemExit(status)
