"""Errors that are shown as a few lines with no traceback, each with its exit status."""

import difflib
import signal
from collections.abc import Iterable

from trainctl.utils.secrets import redact


class TrainctlError(Exception):
    """A failure whose message says all there is to say."""

    status = 1

    def __init__(self, *args: object) -> None:
        # Now, since a rank pickles its error for a parent that has read no secret.
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


class InputError(TrainctlError):
    """A mistake in the config, the command or the user's files."""

    status = 2


class RunError(TrainctlError):
    """A run that cannot go on: a non-finite loss, a full disk, no memory."""


class Stopped(BaseException):
    """A signal ended the run. Not an `Exception`, so that users' `except` clauses let it through."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum
        self.status = 128 + signum

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signum).name}"


def suggest(word: object, options: Iterable[object], prefix: str = "") -> str:
    """A sentence naming the options closest to `word`, or all of them when none is close."""
    names = {str(option).lower(): str(option) for option in options}
    typed = str(word).lower()
    close = difflib.get_close_matches(typed, names, n=2, cutoff=0.65)
    close = close or [name for name in names if len(typed) > 2 and len(name) > 2 and (typed in name or name in typed)]
    if close:
        return "Did you mean " + " or ".join(f"'{prefix}{names[name]}'" for name in close[:3]) + "?"
    return f"Choose from: {abridge(sorted(names.values()), 40)}." if names else ""


def abridge(items: Iterable[object], limit: int = 8) -> str:
    """`a, b, c and 97 more`."""
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def describe(error: BaseException) -> str:
    """The cause of a failure, as recorded in a run's summary."""
    return str(error) if isinstance(error, TrainctlError | Stopped) else redact(f"{type(error).__name__}: {error}")
