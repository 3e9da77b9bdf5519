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

from trainctl.utils.errors import InputError, RunError, TrainctlError
from trainctl.utils.messages import log

T = TypeVar("T")

FORMAT = 2
"""Of run folders and checkpoints alike. `docs/checkpoints.md` describes it."""

FIRST_RETRY_SECONDS = 0.5
_MOST_VALUES = 1_000_000


class Unreachable(InputError):
    """A folder that cannot be read or written: a mistake at the start, and worth another try later on."""


def reachable(given: str | Path) -> Path:
    """A path that the user typed. It need not exist, but asking whether it does will not raise."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111  (it never raises)
    try:
        os.stat(f"{path}/.")  # noqa: PTH116  (a folder must also let us look inside)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise InputError(f"Cannot use {given}: {cause(error)}.") from None
    return path


def write_atomically(path: Path, text: str) -> None:
    aside = path.with_name(f".{path.name}.partial")
    try:
        aside.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        sync(aside)
        aside.replace(path)
        sync(path.parent)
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
    if isinstance(error, Unreachable) and error.__cause__:
        error = error.__cause__
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


def to_json(value: Any) -> str:
    """Strict JSON, in which NaN and infinity become null."""
    return json.dumps(_finite(value), indent=2, ensure_ascii=False, default=str) + "\n"


def to_yaml(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def from_yaml(path: Path, location: object = None) -> dict[str, Any]:
    """A stored config, which may have been edited by hand or have come from a stranger."""
    location = location or path
    try:
        config = yaml.load(data := path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        odd = " YAML takes no tabs or no-break spaces in place of spaces." * (b"\t" in data or b"\xc2\xa0" in data)
        raise InputError(f"{location}{line}: {error.problem}.{odd}") from None
    except yaml.reader.ReaderError:
        raise InputError(f"{location} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {location}: {cause(error)}.") from None
    if not isinstance(config, dict):
        raise InputError(f"{location} is not a config. Each checkpoint holds a copy to restore it from.")
    waiting: list[Any] = [config]
    for _ in range(_MOST_VALUES):  # aliases let a small file stand for an endless one
        if not waiting or len(waiting) > _MOST_VALUES:
            break
        node = waiting.pop()
        waiting += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    if waiting:
        raise InputError(f"{location} expands to more than the {_MOST_VALUES:,} values that a config may have.")
    return config


class _Loader(yaml.SafeLoader):
    """Reads as OmegaConf does: `1e-3` is a number, a date is text, and a key stands once."""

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
    """Quotes text such as `1e3`, which OmegaConf would read back as a number, and writes no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _each in (_Loader, _Dumper):
    _each.add_implicit_resolver(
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
