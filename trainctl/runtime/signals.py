"""SIGINT, SIGTERM, SIGHUP and SIGUSR1 ask a run to save and stop. A second Ctrl-C ends the process at once."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from trainctl.utils.errors import Stopped

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
# Wrappers such as `timeout` pass on the Ctrl-C that the whole process group has already had.
_ECHO_SECONDS = 0.05


class _Watch:
    def __init__(self) -> None:
        self.received = 0
        self.deferred = False
        self.active = False
        self.quiet = False
        self.exits = True
        self.first = 0.0  # when the first signal was handled


_watch = _Watch()


def heeded() -> list[signal.Signals]:
    """The stop signals to handle. SIGHUP stays ignored where it is, as under `nohup`."""
    return [each for each in STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]


def received() -> int:
    """The first stop signal's number, or 0."""
    return _watch.received


@contextmanager
def watching(quiet: bool = False, exits: bool = True) -> Iterator[None]:
    """Within this, a stop signal raises `Stopped`, or inside `deferred` is only noted. It can be nested.

    Unless it `exits`, a second Ctrl-C raises `KeyboardInterrupt`, which spares a notebook's kernel.
    """
    if _watch.active or threading.current_thread() is not threading.main_thread():
        yield
        return
    # Python runs a handler only between bytecodes, which a long kernel delays. A thread hears the signal at once.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    listener = threading.Thread(target=_listen, args=(reader,), daemon=True, name="trainctl-signals")
    listener.start()
    _watch.received, _watch.active, _watch.quiet, _watch.exits = 0, True, quiet, exits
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
        _watch.received, _watch.active = 0, False


@contextmanager
def deferred() -> Iterator[None]:
    """For work that must not be cut short. The caller asks `received` when it can stop."""
    before, _watch.deferred = _watch.deferred, True
    try:
        yield
    finally:
        _watch.deferred = before


def deferring() -> bool:
    return _watch.deferred


@contextmanager
def blocked() -> Iterator[None]:
    """Processes started within this hold stop signals back until they call `ignore` or `unblock`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def ignore() -> None:
    """For a loader's worker, which must outlive a signal to the process group so that the step can finish."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    unblock()


def _handle(signum: int, frame: FrameType | None) -> None:
    if _watch.received:
        if signum == signal.SIGINT and not _watch.exits and time.monotonic() - _watch.first > _ECHO_SECONDS:
            raise KeyboardInterrupt
        return
    _watch.received, _watch.first = signum, time.monotonic()
    if not _watch.deferred:
        raise Stopped(signum)


def _listen(reader: int) -> None:
    first = None
    while signum := os.read(reader, 1)[0]:
        if signum not in STOP_SIGNALS:
            continue
        if signum == signal.SIGHUP:
            leave_closed_terminal()
        if first is None:
            first = time.monotonic()
            if _watch.deferred:
                _say(f"\n{signal.Signals(signum).name}: finishing the step and saving. Ctrl-C again quits at once.\n")
        elif signum == signal.SIGINT and _watch.exits and time.monotonic() - first > _ECHO_SECONDS:
            show_cursor = "\x1b[?25h" if os.isatty(2) else ""
            _say(f"{show_cursor}\nQuit without saving. The last checkpoint is whole.\n")
            os._exit(128 + signum)


def leave_closed_terminal() -> None:
    """Every write to a terminal that has hung up fails, and a user's `print` would end the run before it is saved."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), descriptor)


def _say(text: str) -> None:
    if not _watch.quiet:
        with suppress(OSError):
            os.write(2, text.encode())


def _forget() -> None:
    """A forked child has no listener, and must not report its own signals to its parent's."""
    if _watch.active:
        _watch.__init__()  # type: ignore[misc]
        signal.set_wakeup_fd(-1)
        for signum in heeded():
            signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget)
