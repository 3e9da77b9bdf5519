"""Calls to the `wandb` library that cannot hang the process or change its global state."""

import math
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from typing import Any

import psutil

from trainctl.loggers.remote import URGENT_SECONDS
from trainctl.runtime import signals
from trainctl.utils.messages import FILE_ONLY, human_time, log

FLUSH_SECONDS = 0.02
"""How often wandb-core writes its record. The default would lose 15 seconds of rows to a kill."""

_CLOSE_SECONDS = 2
_MIN_LOCAL_SECONDS = 30  # `timeout` is meant for the network, and may be too short for a busy machine


class Client:
    """The `wandb` library, its helper process `wandb-core`, and one open W&B run."""

    def __init__(self, timeout: float) -> None:
        self.run: Any = None
        self.seconds = timeout  # the default limit of a call
        self.max_seconds = math.inf  # a cap on every limit
        self.urgent = False
        self._core: list[psutil.Process] = []  # empty if the user's code started wandb-core, which is then left alone
        self._messages = _Messages()

    def call(self, function: Callable[[], Any], seconds: float | None = None) -> Any:
        """Return `function()`, run in a thread that is abandoned with a `TimeoutError` after `seconds`."""
        seconds = seconds or self.seconds
        future: Future[Any] = Future()

        def work() -> None:
            try:
                future.set_result(function())
            except BaseException as error:  # wandb calls sys.exit if wandb-core has failed
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

        rng_state = random.getstate()
        thread = threading.Thread(target=work, daemon=True, name="trainctl-wandb")
        started = time.monotonic()
        thread.start()
        while thread.is_alive():
            if self.urgent or signals.received():
                seconds = min(seconds, URGENT_SECONDS)
            if time.monotonic() - started > min(seconds, self.max_seconds):
                break
            thread.join(0.05)
        random.setstate(rng_state)
        if not future.done():
            raise TimeoutError(f"no answer within {human_time(time.monotonic() - started)} (logger.wandb.timeout)")
        if self._messages.fatal:
            raise ConnectionError("the server refused the run's data")
        return future.result()

    def open(self, offline: bool, **arguments: Any) -> None:
        """Start or resume a W&B run, passing `arguments` to `wandb.init`."""
        # wandb's telemetry runs in the background on OpenTelemetry, which consumes the global `random`.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = self.call(lambda: import_module("wandb"), math.inf)
        children = set(psutil.Process().children())
        original = (sys.argv, sys.exit, sys.excepthook)  # wandb replaces the last two, and prints errors unredacted
        sys.argv = sys.argv[:1]  # wandb records the command line, which may hold secrets
        try:
            defaults = self.call(
                lambda: wandb.setup(wandb.Settings(silent=True)).settings, max(self.seconds, _MIN_LOCAL_SECONDS)
            )
            if defaults.mode == "disabled":
                return
            wandb.termsetup(wandb.Settings(silent=True), self._messages)
            offline = offline or defaults.mode in ("offline", "dryrun")
            if offline:
                self.seconds = max(self.seconds, _MIN_LOCAL_SECONDS)
            # Without this check `wandb.init` would prompt. It cannot be made while the user's own run is open.
            elif not wandb.run and not self.call(lambda: wandb.login(prompt=False, verify=False)):
                raise PermissionError("no login; run `wandb login`, or set WANDB_API_KEY")
            arguments["project"] = arguments["project"] or defaults.project or "trainctl"
            self.run = self.call(lambda: _init(wandb, offline, self.seconds, arguments))
        finally:
            sys.argv, sys.exit, sys.excepthook = original
            self._core = [child for child in psutil.Process().children() if child not in children and _is_core(child)]

    def close(self) -> None:
        """Drop the run and end wandb-core, killing it if need be. wandb's exit hook would wait for it without limit."""
        wandb: Any = sys.modules.get("wandb")
        if self.run is not None:
            with suppress(Exception):  # it does nothing if the run is finished
                self.call(lambda: self.run.finish(exit_code=1), _CLOSE_SECONDS)
            if wandb.run is self.run:
                wandb.run = None
        for core in self._core:
            with suppress(Exception):
                self.call(wandb.teardown, _CLOSE_SECONDS)
            with suppress(psutil.Error):
                for process in (*core.children(recursive=True), core):
                    process.kill()
        self.run = None
        self._core = []
        self._messages = _Messages()


class _Messages:
    """A sink for what `wandb` would print. When the server refuses data for good, wandb says so but raises nothing."""

    fatal = False

    def info(self, text: str) -> None:
        """Drop progress messages."""

    def warning(self, text: str) -> None:
        log.info(text, extra=FILE_ONLY)
        if "Fatal error" in text:
            self.fatal = True

    error = warning


def _init(wandb: Any, offline: bool, seconds: float, arguments: dict[str, Any]) -> Any:
    settings = wandb.Settings(
        console="off",  # it would record the output unredacted
        silent=True,
        symlink=False,
        use_dot_wandb=False,
        save_code=False,
        program="trainctl",
        init_timeout=seconds,
        finish_timeout=seconds,
        finish_timeout_raises=True,
        stop_fn=_stop_training,
        x_transaction_log_flush_interval=FLUSH_SECONDS,
    )
    mode = "offline" if offline else "online"
    # A run that the user's code has opened stays `wandb.run`.
    reinit = "create_new" if wandb.run else "default"
    run = wandb.init(**arguments, mode=mode, resume="allow", reinit=reinit, settings=settings)
    run.define_metric("step", hidden=True)
    run.define_metric("*", step_metric="step")
    return run


def _stop_training() -> None:
    """Handle the Stop button on the run's page as a SIGTERM."""
    if signals.deferring() and callable(signal.getsignal(signal.SIGTERM)):
        log.info("The run was stopped from its W&B page.")
        os.kill(os.getpid(), signal.SIGTERM)


def _is_core(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == "wandb-core"
    return False
