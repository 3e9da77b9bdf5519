"""Child processes that start quickly and never outlive their parent."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import forkserver, reduction, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from trainctl.runtime import signals

# Children are forked from a server that has imported these and run nothing, so they are both cheap and clean.
_PRELOAD = ["torch", "torch._dynamo", "trainctl.runner.launch"]
# Slurm sends submitit's SIGUSR2 to every process of a job.
_BLOCKED_SIGNALS = (*signals.STOP_SIGNALS, signal.SIGUSR2)


def preload(modules: Iterable[str]) -> None:
    """Have the fork server import these modules too, unless it has started already."""
    _PRELOAD.extend(name for name in modules if name not in _PRELOAD)


def die_with(pid: int) -> None:
    """End this process soon after process `pid` has ended, even by `kill -9`."""

    def watch() -> None:
        try:
            parent = psutil.Process(pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        except psutil.NoSuchProcess:
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True, name="trainctl-orphan-watch").start()


def start(function: Callable[..., int], *args: Any, env: Mapping[str, str] | None = None) -> BaseProcess:
    """Run `function(*args)` in a new process, whose exit status is its result.

    The child has our streams, folder and environment plus `env`, and its own process group, so that it gets a Ctrl-C
    only when we pass it on.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    # The server reports how its children end, so a signal to our whole group must not end it. It inherits the mask.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    environment = {**os.environ, **(env or {})}
    streams = [_InheritedDescriptor(1), _InheritedDescriptor(2)]
    process = context.Process(target=_child, args=(os.getpid(), environment, streams, function, args))
    process.start()
    return process


def fate(status: int) -> str:
    """Describe how a child ended, from its exit code."""
    if status >= 0:
        return f"exited with status {status}"
    guess = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{guess}"


class _InheritedDescriptor:
    """A file descriptor that reaches the child as a duplicate."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (reduction.DupFd(self.descriptor),)


def _detach(duplicate: Any) -> int:
    return duplicate.detach()


def _child(parent: int, env: dict[str, str], streams: list[int], function: Callable[..., int], args: Any) -> None:
    gc.freeze()  # a collection would go through all of the server's objects, and so copy their pages
    os.setsid()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _BLOCKED_SIGNALS)
    die_with(parent)
    for number, descriptor in enumerate(streams, start=1):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would in a process of its own
    if threads := env.get("OMP_NUM_THREADS"):
        import torch

        torch.set_num_threads(int(threads.partition(",")[0]))
    sys.exit(function(*args))
