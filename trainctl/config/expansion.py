"""Refusing a config whose interpolations would expand too far, before any is resolved."""

import re
from collections.abc import Iterator
from typing import Any

from trainctl.config.groups import Config
from trainctl.utils.errors import InputError

MAX_INTERPOLATIONS = 10_000
MAX_CHARACTERS = 10_000_000

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.\w+(?:\.\w+)?\s*:\s*)?(\.*)([\w.\[\]-]*)")
_Key = tuple[str, ...]


def check_expansion(config: Config) -> None:
    """Refuse a config that takes too many interpolations to resolve, or whose result would be too long."""
    nodes = dict(_nodes(config, ()))
    costs: dict[_Key, tuple[int, int]] = {}

    def cost(key: _Key) -> tuple[int, int]:
        """Return the number of interpolations that a node takes, and its resolved size in characters."""
        if key not in costs and key in nodes:
            costs[key] = (0, 0)  # a cycle is left for the resolver to report
            node = nodes[key]
            references = list(_references(node, key)) if isinstance(node, str) else []
            children = [child_key for child_key, _ in _children(node, key)]
            count = len(references)
            size = len(node) if isinstance(node, str) else 1
            for other in (*references, *children):
                other_count, other_size = cost(other)
                count += other_count
                size += other_size
            if count > MAX_INTERPOLATIONS or (count and size > MAX_CHARACTERS):
                raise InputError(
                    f"'{'.'.join(key) or 'The config'}' expands too far. A config may take {MAX_INTERPOLATIONS:,} "
                    f"interpolations, and grow to {MAX_CHARACTERS:,} characters by them."
                )
            costs[key] = (count, size)
        return costs.get(key, (0, 0))

    try:
        cost(())
    except RecursionError:
        raise InputError("The config's interpolations refer to one another in too long a chain.") from None


def _children(node: Any, key: _Key) -> list[tuple[_Key, Any]]:
    if isinstance(node, dict):
        return [((*key, str(name)), child) for name, child in node.items()]
    if isinstance(node, list):
        return [((*key, str(index)), child) for index, child in enumerate(node)]
    return []


def _nodes(node: Any, key: _Key) -> Iterator[tuple[_Key, Any]]:
    yield key, node
    for child_key, child in _children(node, key):
        yield from _nodes(child, child_key)


def _references(text: str, key: _Key) -> Iterator[_Key]:
    """Yield the keys that `text` refers to. Leading dots make a reference relative to `key`."""
    for dots, path in _REFERENCE.findall(text):
        base = key[: -len(dots)] if dots else ()
        yield (*base, *re.findall(r"[\w-]+", path or "-"))
