"""Reading and finding the files of an annotated data set."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.data.io.cache_folder import cache_folder
from trainctl.data.io.encoding import encoding_of
from trainctl.data.io.folders import split_name, subfolders
from trainctl.data.io.hashing import hash_text
from trainctl.runtime.device import cores
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

MAX_TEXT_BYTES = 100_000_000
_MIN_FILES_FOR_NOTICE = 5000


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Return a file's contents, or raise `InputError` if it cannot be read or has more than `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than the limit of {limit:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path, encoding: str | None = None, limit: int = MAX_TEXT_BYTES) -> str:
    """Return a text file's contents, without a byte order mark. The encoding is detected unless it is given."""
    contents = read_bytes(path, limit)
    try:
        return contents.decode(encoding or encoding_of(path)).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise InputError(f"Cannot read {path}: {error}. Save it as UTF-8, or set data.encoding.") from None


def read_lines(path: Path, encoding: str | None = None, limit: int = MAX_TEXT_BYTES) -> list[tuple[int, str]]:
    """Return the number and the stripped text of each line that is not blank."""
    lines = enumerate(map(str.strip, read_text(path, encoding, limit).splitlines()), start=1)
    return [(number, line) for number, line in lines if line]


def child(folder: Path, *names: str) -> Path | None:
    """Return the entry of `folder` with the first of these names that it has, in any letter case."""
    try:
        entries = {name.casefold(): name for name in sorted(os.listdir(folder))}  # noqa: PTH208
    except OSError:
        return None
    return next((folder / entries[name.casefold()] for name in names if name.casefold() in entries), None)


def by_split(candidates: Iterable[tuple[str | None, Path]]) -> dict[str, Path]:
    """Return the paths that have a split's name, by that name, and refuse two of one name."""
    splits: dict[str, Path] = {}
    for split, path in candidates:
        if split in splits:
            raise InputError(f"Both {splits[split]} and {path} are the {split} split. Rename or remove one.")
        if split:
            splits[split] = path
    return splits


def split_subfolders(folder: Path) -> dict[str, Path]:
    """Return the folders in `folder` that are named as splits, such as `valid` or `train2017`."""
    return by_split((split_name(re.sub(r"\d{4}$", "", path.name)), path) for path in subfolders(folder))


def pairing_key(path: str, folder: Path) -> str:
    """Return a file's path within `folder`, without its suffix and its letter case."""
    return normalised(os.path.splitext(os.path.relpath(path, folder))[0])  # noqa: PTH122  (once per sample)


def normalised(name: str) -> str:
    """Return a file's name as it compares with those written on other systems."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def by_pairing_key(paths: Iterable[str], folder: Path) -> dict[str, str]:
    """Return files by their `pairing_key`, and refuse two that would be paired with the same annotation or image."""
    files: dict[str, str] = {}
    for path in paths:
        key = pairing_key(path, folder)
        if key in files:
            raise InputError(f"{files[key]} and {path} differ only in suffix or letter case. Rename or remove one.")
        files[key] = path
    return files


def scan_files(
    read: Callable[[str], Any], paths: Sequence[str], hashes: np.ndarray, purpose: str, source: Path
) -> list[Any]:
    """Return `read` of each file, or as a str the message of its `InputError`. Results are cached by contents.

    Args:
        read: Returns a list of plain JSON values.
        paths: The files.
        hashes: The hash of each file's contents.
        purpose: Names `read` and all that its results depend on.
        source: What lists the files.
    """
    entry = cache_folder("hashes") / f"{hash_text(f'{purpose} {source}'):016x}-scan.json"
    known: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        known = json.loads(entry.read_bytes())
    keys = [f"{value:016x}" for value in hashes.tolist()]
    results = [known.get(key) for key in keys]
    missing = [index for index, result in enumerate(results) if result is None]
    if not missing:
        return results
    if len(missing) >= _MIN_FILES_FOR_NOTICE:
        log.info(f"Scanning {len(missing):,} files of {source}. Later starts read only those that have changed.")

    def attempt(index: int) -> Any:
        try:
            return read(paths[index])
        except InputError as error:
            return str(error)

    pool = ThreadPoolExecutor(min(8, cores()))  # Pillow releases the GIL
    try:
        for index, result in zip(missing, pool.map(attempt, missing), strict=True):
            results[index] = result
    finally:
        pool.shutdown(cancel_futures=True)
    readable = {key: result for key, result in zip(keys, results, strict=True) if not isinstance(result, str)}
    with suppress(OSError):  # a file that is cut short is not valid JSON, and only costs another scan
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps(readable))
    return results
