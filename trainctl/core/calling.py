"""Calling a user's function with the arguments that it takes, out of those on offer."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

T = TypeVar("T")

Deferred = Annotated[Any, "deferred"]
"""Marks an argument whose `_target_`s arrive as `partial`s, to be called once more is known."""


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Its parameters by name; none for a callable that has no signature."""
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def call_with_offers(function: Callable[..., T], /, *args: Any, **offers: Any) -> T:
    """Pass on the offers that `function` names, unless it is a `partial` that already has a value for them."""
    taken, given = parameters(function), getattr(function, "keywords", {})
    return function(*args, **{name: offers[name] for name in offers if name in taken and given.get(name) is None})
