"""What the loggers for tracking services share: a run's name there, whether it is a copy, and how long to wait."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainctl.core.duration import Duration
from trainctl.storage.run import SWEEP, read_summary, same_folder
from trainctl.utils.errors import InputError

URGENT_SECONDS = 10
"""The longest wait once a run is stopping or has failed, when a scheduler or its other ranks are about to kill it."""


def check_timeout(timeout: Any, key: str) -> None:
    """Raise `InputError` unless `timeout` is a wall-clock time of at most a day."""
    wait = Duration.parse(timeout)
    if wait.unit != "sec" or not 0 < wait.value <= 86_400:
        raise InputError(f"'{key}' is {wait}, but must be a time up to 24hr, such as 30sec or 5min.")


def longest_wait(config: dict[str, Any]) -> float:
    """Return the seconds that rank 0 may wait for a service, before the other ranks would give up on it."""
    import torch

    rank_timeout = config.get("distributed", {}).get("timeout")
    if rank_timeout and torch.distributed.is_initialized():
        return Duration.parse(rank_timeout).value / 2
    return math.inf


def is_copy(folder: Path, home: Path, run_id: str) -> bool:
    """Return whether the run that last logged from `home` is still there, so that `folder` is a copy and no move."""
    with suppress(InputError, OSError):
        return not same_folder(home, folder) and (read_summary(home) or {}).get("run_id") == run_id
    return False


def sweep_name(folder: Path, config: dict[str, Any]) -> str | None:
    """Return the display name of the sweep that the run in `folder` is a trial of, if any."""
    return _folder_name(folder.parent, config) if (folder.parent / SWEEP).is_file() else None


def run_name(folder: Path, config: dict[str, Any], chosen: str | None) -> str:
    """Return a run's display name: the `chosen` one or its folder's. A trial adds its number."""
    if sweep := sweep_name(folder, config):
        return f"{chosen or sweep}/{folder.name}"
    return chosen or _folder_name(folder, config)


def path_safe(name: str) -> str:
    """Return `name` in a form that is safe in a path, since the services name files after metrics and media."""
    return re.sub(r"\.\.+|[^\w./ -]", "_", name).strip("/")


def _folder_name(folder: Path, config: dict[str, Any]) -> str:
    """Return a display name for a folder. A default folder is named only after the time, so the job's name is added."""
    return f"{folder.parent.name}-{folder.name}" if folder.parent.name == config.get("name") else folder.name
