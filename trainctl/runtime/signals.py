"""SIGINT, SIGTERM, SIGHUP and SIGUSR1 ask a run to save and stop. A second Ctrl-C ends the process at once."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from trainctl.runtime import terminal
from trainctl.utils.errors import Stopped

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
# Wrappers such as `timeout` pass on the Ctrl-C that the whole process group has already had.
_ECHO_SECONDS = 0.05


class _SignalState:
    """What the handler, the listening thread and the rest of the process share."""

    def __init__(self) -> None:
        self.received = 0
        self.deferred = False
        self.active = False
        self.quiet = False
        self.exits = True
        self.first = 0.0  # when the first signal was handled


_state = _SignalState()


def heeded() -> list[signal.Signals]:
    """Return the stop signals to handle. SIGHUP is left out where it is ignored, as under `nohup`."""
    return [signum for signum in STOP_SIGNALS if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN]


def received() -> int:
    """Return the first stop signal's number, or 0."""
    return _state.received


@contextmanager
def watching(quiet: bool = False, exits: bool = True) -> Iterator[None]:
    """Handle stop signals: one raises `Stopped`, or inside `deferred` is only noted. This can be nested.

    Args:
        quiet: Whether to print nothing when a signal arrives.
        exits: Whether a second Ctrl-C ends the process. If not, it raises `KeyboardInterrupt`, which spares a
            notebook's kernel.
    """
    if _state.active or threading.current_thread() is not threading.main_thread():
        yield
        return
    terminal.tolerate_hang_up()
    # Python runs a handler only between bytecodes, which a long kernel delays. A thread sees the signal at once.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    listener = threading.Thread(target=_listen, args=(reader,), daemon=True, name="trainctl-signals")
    listener.start()
    _state.received = 0
    _state.active = True
    _state.quiet = quiet
    _state.exits = exits
    wakeup = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    handlers = {signum: signal.signal(signum, _handle) for signum in heeded()}
    try:
        yield
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)  # None: one that C code set
        signal.set_wakeup_fd(wakeup)
        os.write(writer, b"\0")
        listener.join()
        os.close(writer)
        os.close(reader)
        _state.received = 0
        _state.active = False


@contextmanager
def deferred() -> Iterator[None]:
    """Only note stop signals, for work that must not be interrupted. The caller checks `received` when it can stop."""
    before = _state.deferred
    _state.deferred = True
    try:
        yield
    finally:
        _state.deferred = before


def deferring() -> bool:
    return _state.deferred


@contextmanager
def blocked() -> Iterator[None]:
    """Block stop signals. Processes started meanwhile keep them blocked until they call `ignore` or `unblock`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def ignore() -> None:
    """Ignore stop signals, as a loader's worker must: the step has to finish after a signal to the process group."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    unblock()


def _handle(signum: int, frame: FrameType | None) -> None:
    if _state.received:
        if signum == signal.SIGINT and not _state.exits and time.monotonic() - _state.first > _ECHO_SECONDS:
            raise KeyboardInterrupt
        return
    _state.received = signum
    _state.first = time.monotonic()
    if not _state.deferred:
        raise Stopped(signum)


def _listen(reader: int) -> None:
    """Read signal numbers from the wakeup pipe until a 0 arrives, tell the user, and exit on a second Ctrl-C."""
    first = None
    while signum := os.read(reader, 1)[0]:
        if signum not in STOP_SIGNALS:
            continue
        if signum == signal.SIGHUP:
            terminal.leave_if_closed()
        if first is None:
            first = time.monotonic()
            if _state.deferred:
                name = signal.Signals(signum).name
                _write_to_stderr(f"\n{name}: finishing the step and saving. Ctrl-C again quits at once.\n")
        elif signum == signal.SIGINT and _state.exits and time.monotonic() - first > _ECHO_SECONDS:
            show_cursor = "\x1b[?25h" if os.isatty(2) else ""
            _write_to_stderr(f"{show_cursor}\nQuit without saving. The last checkpoint is intact.\n")
            os._exit(128 + signum)


def _write_to_stderr(text: str) -> None:
    if not _state.quiet:
        with suppress(OSError):
            os.write(2, text.encode())


def _reset_after_fork() -> None:
    """Stop watching in a forked child, which has no listener and must not report its signals to its parent's."""
    if _state.active:
        _state.__init__()  # type: ignore[misc]
        signal.set_wakeup_fd(-1)
        for signum in heeded():
            signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)


os.register_at_fork(after_in_child=_reset_after_fork)
