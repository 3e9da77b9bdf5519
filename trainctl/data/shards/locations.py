"""From what a user types for a split, such as a brace range, a glob, a folder or a list of those, to its shards."""

import glob
import math
import os
import re
import stat
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trainctl.core.schema import absolute
from trainctl.data.io.folders import is_hidden, split_name
from trainctl.data.labelled.label_text import natural_order
from trainctl.data.shards.source import THREADS, Shard, file_system, retrying, shown
from trainctl.utils.errors import InputError

Locations = Path | str | list[Path | str]
"""A path or URL, which may have braces or wildcards or be a folder, or a list of them."""

MAX_SHARDS = 100_000

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[]")
_WEB = ("http://", "https://")
# What fsspec's back ends call the entries that change with a file's contents, the most reliable first.
_VERSION_KEYS = (
    *("ETag", "etag", "md5Hash", "Content-MD5", "Digest", "blob_id", "sha", "generation"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "modificationTime", "created"),
)


def find_shards(locations: Locations, key: str) -> list[Shard]:
    """Return the shards that the config's `key` names, in order. Each must exist, and be named only once."""
    shards: list[Shard] = []
    pool = ThreadPoolExecutor(THREADS, thread_name_prefix="trainctl-shards")
    try:
        for pattern in _patterns(locations):
            names = [pattern] if os.path.lexists(pattern) else expand_braces(pattern)
            for found in pool.map(partial(_shards_at, pattern=pattern), names):
                shards += found
    except InputError as error:
        raise InputError(f"'{key}': {error}") from None
    finally:
        pool.shutdown(cancel_futures=True)
    if not shards:
        raise InputError(f"'{key}' is an empty list. Name at least one shard.")
    counts = Counter((shard.name, shard.path) for shard in shards)
    (name, _), count = counts.most_common(1)[0]
    if count > 1:
        raise InputError(f"'{key}' names {name} {count} times. Each sample is seen once an epoch, so name it once.")
    return shards


def describe_locations(locations: Locations) -> str:
    """Return what to call a split's shards in a message."""
    first, *others = _patterns(locations)
    return shown(first) + (f" and {len(others):,} more" if others else "")


def expand_braces(pattern: str) -> list[str]:
    """Expand each `{000..127}` and `{a,b}`, as a shell does."""
    parts = _BRACES.split(pattern)  # the braces' contents are at the odd indices
    groups = parts[1::2]
    choices = [_choices(group) for group in groups]
    if math.prod(map(len, choices)) > MAX_SHARDS:
        raise InputError(f"{shown(pattern)} names more than the limit of {MAX_SHARDS:,} shards.")
    widths = [_padded_width(group) for group in groups]
    names = []
    for chosen in product(*choices):
        parts[1::2] = [str(choice).zfill(width) for choice, width in zip(chosen, widths, strict=True)]
        names.append("".join(parts))
    return names


def _choices(group: str) -> Sequence[int | str]:
    if "," in group:
        return group.split(",")
    first, last = map(int, group.split(".."))
    step = 1 if first <= last else -1
    return range(first, last + step, step)


def _padded_width(group: str) -> int:
    """Return the number of digits in a range that is written with leading zeros, and otherwise 0."""
    ends = [] if "," in group else group.split("..")
    return max(map(len, ends)) if any(re.match(r"0\d", end) for end in ends) else 0


def _patterns(locations: Locations) -> list[str]:
    """Return each location as a URL or an absolute path."""
    patterns = []
    for location in locations if isinstance(locations, list) else [locations]:
        text = str(location).removeprefix("file://")
        if re.search("(^|/)pipe:", text):
            raise InputError("trainctl runs no pipe: commands. Give the shards' own URL, such as s3://bucket/name.tar.")
        if re.search(r"::[^\]]*$", text):  # but an IPv6 address may have them
            raise InputError("Shards cannot be joined or chained by '::'. Write several as a list: [a.tar,b.tar].")
        patterns.append(text if "://" in text else str(absolute(text)))
    return patterns


def _shards_at(location: str, pattern: str) -> list[Shard]:
    """Return the shards of one file, folder or glob, which came from expanding the braces in `pattern`."""
    find = partial(_remote_shards, location, pattern) if "://" in location else partial(_local_shards, location)
    shards = retrying(find, shown(location), at_start=True)
    if not shards:
        raise InputError(f"{shown(location)} has no shards. They are files that end in {', '.join(_SUFFIXES)}.")
    return sorted(shards, key=lambda shard: natural_order(shard.path))


def _local_shards(location: str) -> list[Shard]:
    path = Path(location)
    if path.is_dir():
        paths = _shards_in_folder(location, [str(child) for child in path.iterdir()])
    elif _WILDCARD.search(location) and not path.exists():
        folder = next(parent for parent in path.parents if parent.is_dir())  # whose own name may have brackets
        matches = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
        paths = _tars_among([str(folder / match) for match in matches])
    else:
        paths = [location]
    return list(map(_local_shard, paths))


def _local_shard(path: str) -> Shard:
    status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file.")
    # A copy can keep a file's size and modification time, but not its ctime.
    return Shard(path, path, None, status.st_size, f"{status.st_mtime_ns}/{status.st_ctime_ns}")


def _remote_shards(url: str, pattern: str) -> list[Shard]:
    system, _ = file_system(pattern)
    path = system._strip_protocol(url)
    is_web = url.startswith(_WEB)
    if _WILDCARD.search(urlsplit(url).path if is_web else path):
        infos = system.glob(path, detail=True)
        paths = _tars_among(list(infos))
    elif not url.endswith("/") and (info := system.info(path))["type"] != "directory":
        return [_remote_shard(url, path, pattern, info)]
    else:
        infos = {info["name"]: info for info in system.ls(path, detail=True)}
        paths = _shards_in_folder(url, list(infos))
    if is_web:  # a page of links has no sizes
        return [_remote_shard(found, found, pattern, system.info(found)) for found in paths]
    prefix = url.rstrip("/").removesuffix(path.strip("/"))
    return [_remote_shard(prefix + found.lstrip("/"), found, pattern, infos[found]) for found in paths]


def _remote_shard(url: str, path: str, server: str, info: dict[str, Any]) -> Shard:
    if info.get("size") is None:
        raise InputError(f"The server does not give the size of {shown(url)}. Download the shards, and name those.")
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Shard(shown(url), path, server, int(info["size"]), version)


def _tars_among(paths: list[str]) -> list[str]:
    return [path for path in paths if path.lower().endswith(_SUFFIXES) and not is_hidden(path.rpartition("/")[2])]


def _shards_in_folder(folder: str, paths: list[str]) -> list[str]:
    """Return the shards among a folder's files. Refuse a folder of several splits, which would be mixed."""
    paths = _tars_among(paths)
    word_by_split: dict[str, str] = {}
    for path in sorted(paths):
        words = re.findall("[A-Za-z]+", path.rpartition("/")[2])
        splits = {split: word for word in words if (split := split_name(word))}
        if len(splits) == 1:
            word_by_split |= splits
    if len(word_by_split) > 1:
        words = list(word_by_split.values())
        example = f"{shown(folder).rstrip('/')}/*{word_by_split.get('train', words[0])}*"
        raise InputError(f"{shown(folder)} has shards of {' and '.join(words)}. Name one split's, as in '{example}'.")
    return paths
