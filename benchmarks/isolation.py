"""Running a measurement in a process of its own, which keeps its memory, threads and crashes from the others."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from benchmarks.harness import CHECKOUT, with_checkout


class Ending(NamedTuple):
    status: int | None
    """None if the time ran out."""
    failure: str
    """In words, or empty."""
    messages: str
    """The last lines of its standard error."""


def run_isolated(module: Sequence[object], seconds: float | None, write: Callable[[str], None]) -> Ending:
    """Run `python -m MODULE...` for at most `seconds`, and hand each line that it prints to `write`."""
    with tempfile.TemporaryDirectory(prefix="trainctl-bench-") as scratch, tempfile.TemporaryFile() as messages:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, module)],
            cwd=CHECKOUT,
            env=with_checkout() | {"TMPDIR": scratch},
            stdout=subprocess.PIPE,
            stderr=messages,
            encoding="utf-8",
            process_group=0,
            stdin=subprocess.DEVNULL,
        )

        def relay() -> None:
            for line in process.stdout:
                write(line.removesuffix("\n"))

        reader = threading.Thread(target=relay)
        reader.start()
        try:
            status = process.wait(seconds)
            failure = f"It ended with status {status}" if status else ""
        except subprocess.TimeoutExpired:
            status, failure = None, f"It was ended after {max(0, seconds):.0f} s"
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            reader.join()
        messages.seek(0)
        return Ending(status, failure, "\n".join(messages.read().decode(errors="replace").splitlines()[-30:]))
