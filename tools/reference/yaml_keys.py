"""Reading a config file's keys together with their comments, which a YAML loader drops."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml


@dataclass(frozen=True)
class Key:
    """One key of a config file.

    Attributes:
        name: Its dotted path in the file.
        value: Its value as it is written, or None for a key that only holds other keys.
        comment: The comment at the end of its line, if there is one.
    """

    name: str
    value: str | None
    comment: str


class ConfigFile:
    """A YAML file under `configs/` or `recipes/`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = path.read_text(encoding="utf-8")
        self._lines = self._text.splitlines()
        self.content = yaml.safe_load(self._text)

    @property
    def summary(self) -> str:
        """The comment on the first line, which `trainctl list` shows too."""
        return self._lines[0].removeprefix("# ") if self._lines[0].startswith("# ") else ""

    @property
    def notes(self) -> str:
        """The other comments that have a line to themselves."""
        return " ".join(line.strip().removeprefix("# ") for line in self._lines[1:] if line.strip().startswith("# "))

    def read_keys(self) -> list[Key]:
        """Return the keys in the file's order, without Hydra's `defaults` and the file's own `_target_`."""
        found = self._keys_in(yaml.compose(self._text), "")
        return [key for key in found if key.name not in ("defaults", "_target_")]

    def _keys_in(self, mapping: yaml.MappingNode, prefix: str) -> Iterator[Key]:
        for key, value in mapping.value:
            name = prefix + key.value
            ends_on_its_line = value.end_mark.line == key.start_mark.line
            column = value.end_mark.column if ends_on_its_line else key.end_mark.column
            comment = self._lines[key.start_mark.line][column:].partition(" # ")[2]
            if isinstance(value, yaml.MappingNode) and not value.flow_style:
                yield Key(name, None, comment)
                yield from self._keys_in(value, f"{name}.")
            else:
                yield Key(name, self._source(value), comment)

    def _source(self, node: yaml.Node) -> str:
        """Return a value as it is written, on one line."""
        if isinstance(node, yaml.SequenceNode) and not node.flow_style:
            return f"[{', '.join(self._source(item) for item in node.value)}]"
        return " ".join(self._text[node.start_mark.index : node.end_mark.index].split())
