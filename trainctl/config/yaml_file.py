"""Reading a YAML config, whatever its encoding and line endings, within limits on its size."""

import codecs
import copy
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainctl.config.groups import TEXT_KEYS
from trainctl.utils.errors import InputError

MAX_BYTES = 1_000_000
_MAX_NODES = 100_000
_MAX_DEPTH = 32
_WHOLE = r"(0|[1-9](_?[0-9])*)"
_POINT = rf"({_WHOLE}\.|{_WHOLE}?\.[0-9](_?[0-9])*)"
_SCALARS = {
    "null": r"(?i:null)|~|",
    "bool": r"(?i:true|false)",
    "int": rf"[-+]?{_WHOLE}",
    "float": rf"[-+]?({_POINT}|({_WHOLE}|{_POINT})[eE][-+]?[0-9](_?[0-9])*|\.?(?i:inf|nan))",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads a plain value as the command line does.

    So `no` and `12:30` are text, and `032` is not octal.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{form})\Z")) for tag, form in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"found duplicate key {key.value}", problem_mark=key.start_mark)
                seen.add(key.value)
            if key.value in TEXT_KEYS and value.tag.endswith((":int", ":float")):
                value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> tuple[dict[str, Any], str]:
    """Return a config file's contents, and its text."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES // 1_000_000} MB that a config may be.")
    text = _decode(path)
    return copy.deepcopy(_parse(text, path)), text


@lru_cache(maxsize=256)  # Hydra asks for each file twice, and a sweep for every trial
def _parse(text: str, path: Path) -> Any:
    try:
        _refuse_deep(text, path)
        root = yaml.compose(text, _Loader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise InputError(
                f"{path} must hold keys and values, such as 'batch_size: 64'. Is a space after ':' missing?"
            )
        _refuse_huge(root, path)
        return OmegaConf.to_container(OmegaConf.create(yaml.load(text, _Loader) or {}))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tab = "\t" in "".join(text.splitlines()[line : line + 1])
        problem = "YAML does not allow a tab here. Use spaces" if tab else error.problem
        raise InputError(f"{path}, line {line + 1}: {problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from None


def _decode(path: Path) -> str:
    """Return a UTF-8 or UTF-16 file's text, with plain line endings and indentation."""
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        # An accent in a comment does no harm. In a value, its encoding would be a guess.
        text = data.decode("utf-8-sig", errors="replace")
        for number, line in enumerate(text.splitlines(), start=1):
            if "\ufffd" in line.partition("#")[0]:
                raise InputError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.") from None
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return "\n".join(map(_normalize_spaces, lines))


def _normalize_spaces(line: str) -> str:
    # Indentation pasted from a web page has no-break spaces, which YAML would take for the start of a key.
    content = line.lstrip(" \xa0")
    return " " * (len(line) - len(content)) + content.rstrip(" \t\xa0")


def _refuse_deep(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        if depth > _MAX_DEPTH:
            raise InputError(f"{path} is nested more deeply than the {_MAX_DEPTH} levels that a config may have.")


def _refuse_huge(root: yaml.Node | None, path: Path) -> None:
    """Refuse a document with too many nodes. Aliases let a small file stand for a huge or endless one."""
    pending = [root]
    for _ in range(_MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            pending += [item[1] if isinstance(item, tuple) else item for item in node.value]
    raise InputError(f"{path} expands to more than the {_MAX_NODES:,} values that a config may have.")
