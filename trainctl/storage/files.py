"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml

from trainctl.core.errors import RunError, TrainctlError
from trainctl.core.messages import log

T = TypeVar("T")

FORMAT = 1
"""Of run folders and checkpoints alike. `docs/checkpoints.md` describes it."""

FIRST_RETRY_SECONDS = 0.5


def write_atomically(path: Path, text: str) -> None:
    aside = path.with_name(f".{path.name}.partial")
    try:
        aside.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        sync(aside)
        aside.replace(path)
    finally:
        with suppress(OSError):
            aside.unlink(missing_ok=True)


def append(path: Path, data: bytes) -> None:
    """All of `data` or none, so that a retry after a full disk does not follow half a record."""
    with path.open("ab", buffering=0) as file:
        size, rest = file.tell(), memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def retrying(write: Callable[[], T], path: object, retries: int = 5) -> T:
    """Try again after each failure, waiting twice as long each time. `write` must be safe to repeat."""
    attempt = 0
    while True:
        try:
            return write()
        except TrainctlError:
            raise
        except Exception as error:  # safetensors and each of fsspec's back ends have classes of their own
            if attempt == retries:
                raise RunError(f"Could not write {path}: {cause(error)}.") from error
            delay = min(60, FIRST_RETRY_SECONDS * 2**attempt)
            log.warning(f"Could not write {path}: {cause(error)}. Trying again in {delay:g}s.")
            time.sleep(delay)
            attempt += 1


def cause(error: BaseException) -> str:
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


def to_json(value: Any) -> str:
    """Strict JSON, in which NaN and infinity become null."""
    return json.dumps(_finite(value), indent=2, ensure_ascii=False, default=str) + "\n"


def to_yaml(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e3`, which OmegaConf would read back as a number, and writes no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+0123456789.")
)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
