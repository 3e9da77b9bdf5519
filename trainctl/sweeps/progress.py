"""A line for each trial that ends, and on a terminal what the running ones last said. All on standard error."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from trainctl.reports.record import log_file
from trainctl.reports.results import Result
from trainctl.reports.tables import score
from trainctl.sweeps.plan import described
from trainctl.utils.messages import log
from trainctl.utils.text import printable

_REFRESH_SECONDS = 0.5
_TAIL_BYTES = 1 << 20


class Progress:
    def __init__(self, folder: Path, done: int, total: int | None) -> None:
        self._folder, self._done, self._total = folder, done, total
        self._warned: set[str] = set()
        self._next = 0.0
        console = Console(stderr=True, highlight=False)
        live = sys.stderr.isatty() and not console.is_dumb_terminal
        self._live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) if live else None

    def running(self, names: Iterable[str]) -> None:
        if self._live and time.monotonic() > self._next:
            self._next = time.monotonic() + _REFRESH_SECONDS
            lines = [f"{name}  {printable(''.join(self._tail(name, 1000)[-1:]))}" for name in names]
            self._live.start()
            self._live.update(Text("\n".join(lines), "dim", no_wrap=True, overflow="ellipsis"), refresh=True)

    def ended(self, result: Result) -> None:
        # What a run would have warned of must not be lost in its log, nor be said once per trial.
        for line in self._tail(result.name, _TAIL_BYTES):
            if line.startswith("Warning: ") and line not in self._warned:
                self._warned.add(line)
                log.warning(f"{result.name}: {printable(line.removeprefix('Warning: '))}")
        self._done += 1
        count = f"[{self._done}/{self._total}]" if self._total else f"[{self._done}]"
        outcome = "" if result.best is None else f"{result.metric} {score(result.best)}"
        if result.status == "failed":
            cause = (result.error or "").strip().partition("\n")[0]
            outcome = f"failed: {cause}  (see {nearby(log_file(self._folder, result.name))})"
        elif result.status != "finished":
            outcome = f"{outcome}  {result.status}".strip()
        log.info(printable("  ".join(filter(None, (count, result.name, described(result.values), outcome)))))
        self._next = 0

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _tail(self, name: str, size: int) -> list[str]:
        with suppress(OSError), log_file(self._folder, name).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace").splitlines()
        return []


def nearby(path: Path) -> str:
    """The path for a command or a message: relative, if it lies in the working directory."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f"./{text}" if text.startswith(("-", "~")) else text
