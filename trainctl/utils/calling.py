"""Calling a user's function with the arguments that it takes, out of those on offer."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

T = TypeVar("T")

# From Python 3.14 an annotation may name what is imported only for type checkers, and is evaluated when asked for.
_LAZY: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    _LAZY["annotation_format"] = importlib.import_module("annotationlib").Format.FORWARDREF

Deferred = Annotated[Any, "deferred"]
"""Marks an argument whose `_target_`s arrive as `partial`s, to be called once more is known."""


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Its parameters by name; none for a callable that has no signature."""
    try:
        return dict(inspect.signature(function, **_LAZY).parameters)
    except (TypeError, ValueError):
        return {}


def call_with_offers(function: Callable[..., T], /, *args: Any, **offers: Any) -> T:
    """Pass on the offers that `function` names, unless it is a `partial` that already has a value for them."""
    taken, given = parameters(function), getattr(function, "keywords", {})
    return function(*args, **{name: offers[name] for name in offers if name in taken and given.get(name) is None})
