"""Showing a sweep's progress on standard error."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from trainctl.reports.tables import format_overrides, format_score
from trainctl.storage.results import RunResult
from trainctl.storage.run import read_summary, what_is_saved
from trainctl.storage.sweep import log_file
from trainctl.utils.commands import display_path
from trainctl.utils.messages import log
from trainctl.utils.text import printable

_REFRESH_SECONDS = 0.5
_TAIL_BYTES = 1 << 20


class SweepProgress:
    """A line for each trial that ends and, on a terminal, the last log line of each running trial."""

    def __init__(self, folder: Path, done: int, total: int | None) -> None:
        self._folder = folder
        self._done = done
        self._total = total
        self._shown_warnings: set[str] = set()
        self._next_refresh = 0.0
        self._live: Live | None = None
        console = Console(stderr=True, highlight=False)
        if sys.stderr.isatty() and not console.is_dumb_terminal:
            self._live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)

    def show_running(self, names: Iterable[str]) -> None:
        """Refresh the lines of the running trials, at most every `_REFRESH_SECONDS`."""
        if not self._live or time.monotonic() <= self._next_refresh:
            return
        self._next_refresh = time.monotonic() + _REFRESH_SECONDS
        lines = []
        for name in names:
            tail = self._log_tail(name, 1000)
            lines.append(f"{name}  {printable(tail[-1]) if tail else ''}")
        self._live.start()
        self._live.update(Text("\n".join(lines), "dim", no_wrap=True, overflow="ellipsis"), refresh=True)

    def show_result(self, result: RunResult) -> None:
        """Print the line of a trial that has ended, after any new warnings from its log."""
        # A run's warnings must not be lost in its log, nor be repeated for every trial.
        for line in self._log_tail(result.name, _TAIL_BYTES):
            if line.startswith("Warning: ") and line not in self._shown_warnings:
                self._shown_warnings.add(line)
                log.warning(f"{result.name}: {printable(line.removeprefix('Warning: '))}")
        self._done += 1
        count = f"[{self._done}/{self._total}]" if self._total else f"[{self._done}]"
        outcome = "" if result.best is None else f"{result.metric} {format_score(result.best)}"
        if result.status == "failed":
            cause = (result.error or "").strip().partition("\n")[0]
            outcome = f"failed: {cause}  (see {display_path(log_file(self._folder, result.name))})"
        elif result.status == "stopped":
            outcome = f"{outcome}  stopped. {what_is_saved(read_summary(result.folder) or {})}".strip()
        elif result.status != "finished":
            outcome = f"{outcome}  {result.status}".strip()
        fields = [count, result.name, format_overrides(result.values), outcome]
        log.info(printable("  ".join(field for field in fields if field)))
        self._next_refresh = 0

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _log_tail(self, name: str, num_bytes: int) -> list[str]:
        with suppress(OSError), log_file(self._folder, name).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - num_bytes))
            return file.read().decode(errors="replace").splitlines()
        return []
