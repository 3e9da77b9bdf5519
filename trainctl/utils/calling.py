"""Calling a user's function with only those keyword arguments that it takes."""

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
    """Return the function's parameters by name, or none for a callable that has no signature."""
    try:
        return dict(inspect.signature(function, **_LAZY).parameters)
    except (TypeError, ValueError):
        return {}


def call_with_offers(function: Callable[..., T], /, *args: Any, **offers: Any) -> T:
    """Call `function` with `args`, and with those keyword arguments in `offers` that it has parameters for.

    A `partial` keeps the values that it already has.
    """
    accepted = parameters(function)
    bound = getattr(function, "keywords", {})
    kwargs = {name: value for name, value in offers.items() if name in accepted and bound.get(name) is None}
    return function(*args, **kwargs)
