"""Large JSON files of annotations, which are reduced to a few columns and cached.

CACHE/annotations/DIGEST.json     for one file: its stamp, and the columns
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainctl.data.io.cache_folder import cache_folder
from trainctl.data.io.hashing import hash_text
from trainctl.storage.files import write_atomically
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

MAX_BYTES = 600_000_000
_CACHED_FROM_BYTES = 1_000_000
_VERSION = 1  # of the columns that any reader keeps
_TYPE_NAMES = {int: "a whole number", str: "a text", list: "a list"}

Columns = dict[str, list[Any]]


def cached_columns(path: Path, read: Callable[[Path], Columns]) -> Columns:
    """Return `read(path)`, from the cache while the file keeps its size and its times."""
    try:
        stat = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if stat.st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    if stat.st_size < _CACHED_FROM_BYTES:
        return read(path)
    entry = cache_folder("annotations") / f"{hash_text(str(path.resolve())):016x}.json"
    stamp = [_VERSION, read.__name__, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    with suppress(OSError, ValueError):
        stored_stamp, columns = json.loads(entry.read_bytes())
        if stored_stamp == stamp:
            return columns
    log.info(f"Reading {path}. Later starts take it from the cache.")
    columns = read(path)
    with suppress(OSError):  # which costs only the time to read the file again
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, json.dumps([stamp, columns]))
    return columns


def listed_records(
    path: Path, key: str, fields: Mapping[str, type], shrink: Callable[[dict[str, Any]], Any] | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the objects that a JSON file lists under `key`, each with its number from 1.

    Args:
        path: The file.
        key: The name of the list.
        fields: The fields that each object must have, with their types.
        shrink: Replaces each object as it is parsed, so that what is not needed never fills the memory.
    """
    try:
        content = json.loads(path.read_bytes(), object_hook=shrink)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not in UTF-8, as JSON must be.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    records = content.get(key) if isinstance(content, dict) else None
    if not isinstance(records, list):
        raise InputError(f"{path} must hold a JSON object with a list '{key}'.")
    for number, record in enumerate(records, start=1):
        for name, kind in fields.items():
            if not isinstance(record, dict) or type(record.get(name)) is not kind:
                raise InputError(f"{path}, row {number} of '{key}', needs '{name}' as {_TYPE_NAMES[kind]}.")
        yield number, record
