"""Errors that are shown as a few lines with no traceback, each with its exit status."""

import difflib
import signal
from collections.abc import Iterable

from trainctl.utils.secrets import redact


class TrainctlError(Exception):
    """A failure that its message explains in full, so that no traceback is shown."""

    status = 1

    def __init__(self, *args: object) -> None:
        # Redact now: a rank pickles its error for a parent process that does not know the secrets.
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(TrainctlError):
    """A mistake in the config, the command or the user's files."""

    status = 2


class RunError(TrainctlError):
    """A failure that ends a run: a non-finite loss, a full disk, no memory."""


class Stopped(BaseException):
    """The end of a run by a signal. It is not an `Exception`, so that users' `except` clauses let it through."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum
        self.status = 128 + signum

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signum).name}"


class OutOfTime(Stopped):
    """The end of an attempt at `time_limit`, once the run is saved."""

    status = 124  # as from the `timeout` command

    def __init__(self, limit: str) -> None:
        BaseException.__init__(self, limit)
        self.limit = limit

    def __str__(self) -> str:
        return f"stopped at time_limit={self.limit}"


def suggest(word: object, options: Iterable[object], prefix: str = "") -> str:
    """Return a sentence naming the options closest to `word`, or all of them when none is close."""
    names = {str(option).lower(): str(option) for option in options}
    typed = str(word).lower()
    close = difflib.get_close_matches(typed, names, n=2, cutoff=0.65)
    if not close:
        close = [name for name in names if len(typed) > 2 and len(name) > 2 and (typed in name or name in typed)]
    if close:
        return "Did you mean " + " or ".join(f"'{prefix}{names[name]}'" for name in close[:3]) + "?"
    return f"Choose from: {abridge(sorted(names.values()), 40)}." if names else ""


def abridge(items: Iterable[object], limit: int = 8) -> str:
    """Join the first `limit` items, as in "a, b, c and 97 more"."""
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def describe(error: BaseException) -> str:
    """Return the cause of a failure, as recorded in a run's summary."""
    return str(error) if isinstance(error, TrainctlError | Stopped) else redact(f"{type(error).__name__}: {error}")
