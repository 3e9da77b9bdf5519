"""Reading and writing a run's files, so that a crash or a full disk never leaves half of one."""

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

from trainctl.utils.errors import InputError, RunError, TrainctlError
from trainctl.utils.messages import log

T = TypeVar("T")

FORMAT = 2
"""The format version of both run folders and checkpoints. `docs/checkpoints.md` describes it."""

FIRST_RETRY_SECONDS = 0.5
_MAX_VALUES = 1_000_000


class Unreachable(InputError):
    """A folder that cannot be read or written: an input error at the start, and worth a retry later on."""


def reachable(typed: str | Path) -> Path:
    """Expand a path that the user typed, and raise `InputError` if it cannot be accessed. It need not exist."""
    path = Path(os.path.expanduser(typed))  # noqa: PTH111  (it never raises)
    try:
        os.stat(f"{path}/.")  # noqa: PTH116  (a folder must also let us look inside)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise InputError(f"Cannot use {typed}: {cause(error)}.") from None
    return path


def write_atomically(path: Path, text: str) -> None:
    """Replace the file at `path`, so that after a crash it has either the old text or the new."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        with suppress(OSError):
            temporary.unlink(missing_ok=True)


def append(path: Path, data: bytes) -> None:
    """Append all of `data` or none, so that a retry after a full disk does not follow half a record."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        rest = memoryview(data)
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
    """Call `write`, and retry each failure with exponential backoff. `write` must be safe to repeat."""
    attempt = 0
    while True:
        try:
            return write()
        except Exception as error:  # safetensors and each of fsspec's back ends have classes of their own
            if isinstance(error, TrainctlError) and not isinstance(error, Unreachable):
                raise
            if attempt == retries:
                raise RunError(f"Could not write {path}: {cause(error)}.") from error
            delay = min(60, FIRST_RETRY_SECONDS * 2**attempt)
            log.warning(f"Could not write {path}: {cause(error)}. Trying again in {delay:g}s.")
            time.sleep(delay)
            attempt += 1


def cause(error: BaseException) -> str:
    """Return the reason for an error, as a phrase to put in a message."""
    if isinstance(error, Unreachable) and error.__cause__:
        error = error.__cause__
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


def to_json(value: Any) -> str:
    """Return strict JSON, in which NaN and infinity become null."""
    return json.dumps(_finite(value), indent=2, ensure_ascii=False, default=str) + "\n"


def to_yaml(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def from_yaml(path: Path, location: object = None) -> dict[str, Any]:
    """Read a stored config, which may have been edited by hand or have come from an untrusted source."""
    location = location or path
    try:
        data = path.read_bytes()
        config = yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ""
        if b"\t" in data or b"\xc2\xa0" in data:
            hint = " YAML takes no tabs or no-break spaces in place of spaces."
        raise InputError(f"{location}{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError:
        raise InputError(f"{location} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {location}: {cause(error)}.") from None
    if not isinstance(config, dict):
        raise InputError(f"{location} is not a config. Each checkpoint holds a copy to restore it from.")
    unvisited: list[Any] = [config]
    for _ in range(_MAX_VALUES):  # aliases let a small file stand for an endless one
        if not unvisited or len(unvisited) > _MAX_VALUES:
            break
        node = unvisited.pop()
        if isinstance(node, dict):
            unvisited += node.values()
        elif isinstance(node, list):
            unvisited += node
    if unvisited:
        raise InputError(f"{location} expands to more than the {_MAX_VALUES:,} values that a config may have.")
    return config


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads as OmegaConf does: `1e-3` is a number, a date is text, and keys must be unique."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if (key.tag, key.value) in seen or key.tag.endswith(":merge"):
                    problem = "'<<' is not supported here" if key.value == "<<" else f"'{key.value}' is set twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add((key.tag, key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes no anchors, and quotes text such as `1e3` that OmegaConf would read as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
    )
yaml.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str, _Loader)
for _tag in ("omap", "pairs", "set", "binary"):  # a config has only mappings, lists and plain values
    yaml.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_undefined, _Loader)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
