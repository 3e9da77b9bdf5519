"""Refusing a config whose interpolations multiply, before any is resolved."""

import re
from collections.abc import Iterator
from typing import Any

from trainctl.config.groups import Config
from trainctl.utils.errors import InputError

MAX_INTERPOLATIONS = 10_000
MAX_CHARACTERS = 10_000_000

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.\w+(?:\.\w+)?\s*:\s*)?(\.*)([\w.\[\]-]*)")
_Key = tuple[str, ...]


def refuse_vast_expansion(config: Config) -> None:
    """Count how many interpolations resolving would take, and how long their results would be."""
    nodes = dict(_nodes(config, ()))
    costs: dict[_Key, tuple[int, int]] = {}

    def cost(key: _Key) -> tuple[int, int]:
        if key not in costs and key in nodes:
            costs[key] = 0, 0  # a circle is left for the resolver to name
            node = nodes[key]
            references = list(_references(node, key)) if isinstance(node, str) else []
            parts = [cost(each) for each in (*references, *(child for child, _ in _children(node, key)))]
            count = len(references) + sum(count for count, _ in parts)
            size = (len(node) if isinstance(node, str) else 1) + sum(size for _, size in parts)
            if count > MAX_INTERPOLATIONS or (count and size > MAX_CHARACTERS):
                raise InputError(
                    f"'{'.'.join(key) or 'The config'}' expands too far. A config may take {MAX_INTERPOLATIONS:,} "
                    f"interpolations, and grow to {MAX_CHARACTERS:,} characters by them."
                )
            costs[key] = count, size
        return costs.get(key, (0, 0))

    try:
        cost(())
    except RecursionError:
        raise InputError("The config's interpolations refer to one another in too long a chain.") from None


def _children(node: Any, key: _Key) -> list[tuple[_Key, Any]]:
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [((*key, str(name)), child) for name, child in items]


def _nodes(node: Any, key: _Key) -> Iterator[tuple[_Key, Any]]:
    yield key, node
    for child_key, child in _children(node, key):
        yield from _nodes(child, child_key)


def _references(text: str, key: _Key) -> Iterator[_Key]:
    for dots, path in _REFERENCE.findall(text):
        yield (*(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", path or "-"))
