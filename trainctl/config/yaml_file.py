"""Reading a YAML file as people save it."""

import codecs
import copy
import io
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainctl.core.errors import InputError

MAX_BYTES = 1_000_000
_MAX_NODES = 100_000


def read_yaml(path: Path) -> tuple[dict[str, Any], str]:
    """The file's keys, and its text."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES // 1_000_000} MB that a config may be.")
    text = _decode(path)
    return copy.deepcopy(_parse(text, path)), text


@lru_cache(maxsize=256)  # Hydra asks for each file twice, and a sweep for every trial
def _parse(text: str, path: Path) -> Any:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise InputError(
                f"{path} must hold keys and values, such as 'batch_size: 64'. Is a space after ':' missing?"
            )
        _refuse_huge(root, path)
        return OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tab = "\t" in "".join(text.splitlines()[line : line + 1])
        problem = "YAML does not allow a tab here. Use spaces" if tab else error.problem
        raise InputError(f"{path}, line {line + 1}: {problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from None


def _decode(path: Path) -> str:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        # An accent in a comment does no harm. In a value, its encoding would be a guess.
        text = data.decode("utf-8-sig", errors="replace")
        for number, line in enumerate(text.splitlines(), start=1):
            if "\ufffd" in line.partition("#")[0]:
                raise InputError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.") from None
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    # Indentation pasted from a web page has no-break spaces, which YAML would take for the start of a key.
    indents = [len(line) - len(line.lstrip(" \xa0")) for line in lines]
    return "\n".join(" " * n + line[n:].rstrip(" \t\xa0") for n, line in zip(indents, lines, strict=True))


def _refuse_huge(root: yaml.Node | None, path: Path) -> None:
    """Aliases let a small file stand for a vast or endless one."""
    waiting = [root]
    for _ in range(_MAX_NODES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            waiting += [item[1] if isinstance(item, tuple) else item for item in node.value]
    raise InputError(f"{path} expands to more than the {_MAX_NODES:,} values that a config may have.")
