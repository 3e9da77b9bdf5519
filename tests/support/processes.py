"""`trainctl` as a real process in a group of its own. It is forked from a server that has imported torch."""

import os
import tempfile
import time
from pathlib import Path

from tests.support.commands import Result
from trainctl.runtime import processes

_started = []


class Process:
    def __init__(self, *arguments, env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="trainctl-test-")
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        self._out.touch(), self._err.touch()
        self._process = processes.start(_main, [str(each) for each in arguments], self._out, self._err, env=env)
        self.pid = self._process.pid
        _started.append(self)

    @property
    def err(self):
        return self._err.read_text()

    @property
    def alive(self):
        return self._process.is_alive()

    def send(self, signum, group=False):
        (os.killpg if group else os.kill)(self.pid, signum)

    def until(self, condition, timeout=120):
        """Wait for `condition()`, which must come true while the process lives."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert (self.alive and time.monotonic() < deadline) or condition(), self.err
            time.sleep(0.01)

    def wait(self, status=0, timeout=240):
        """Asserts the exit status, unless `status` is None. Death by signal N is -N."""
        self._process.join(timeout)
        result = Result(self._process.exitcode, self._out.read_text(), self.err)
        assert result.status is not None, f"still running\n{result.err}"
        assert status is None or result.status == status, f"status {result.status}\n{result.err}"
        return result

    def end(self):
        self._process.kill()
        self._process.join()
        self._folder.cleanup()


def spawn(*arguments, status=0, env=None):
    return Process(*arguments, env=env).wait(status)


def end_all():
    while _started:
        _started.pop().end()


def _main(arguments, out, err):
    from trainctl.cli import main

    for number, path in enumerate((out, err), start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    return main(arguments)
