"""The wall-clock time against which `time_limit` counts."""

from time import monotonic

from trainctl.core.duration import Duration


class Attempt:
    """One command's, or one call's, turn at training. It begins when it is created.

    It may be sent to other processes of the same machine, such as ranks that are restarted or a sweep's trials.
    """

    def __init__(self) -> None:
        self._started = monotonic()

    def has_lasted(self, limit: Duration | None) -> bool:
        """Return whether the wall-clock time `limit` has passed. None never does."""
        return limit is not None and monotonic() - self._started >= limit.value
