"""Nested mappings as flat ones."""

from typing import Any


def flatten(node: Any, prefix: str = "") -> dict[str, Any]:
    """Return a config's values by dotted key. A list is one value."""
    if not isinstance(node, dict) or not node:
        return {prefix: node}
    values: dict[str, Any] = {}
    for name, child in node.items():
        values |= flatten(child, f"{prefix}.{name}".lstrip("."))
    return values
