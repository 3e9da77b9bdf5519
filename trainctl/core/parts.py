"""Mistakes in a user's algorithm, callback or logger that would otherwise do nothing, silently."""

import difflib
import inspect
from collections.abc import Iterator, Mapping

from trainctl.core.hooks import Algorithm, Callback, Logger
from trainctl.utils.messages import log

_STATE_METHODS = ("state_dict", "load_state_dict")


def warn_of_idle_methods(base: type, parts: Mapping[str, object]) -> None:
    """Warn of methods that look like hooks of `base` but are never called, and of a lone `state_dict`.

    These are not errors, because a method that looks like a hook may be called by the part's own code.
    """
    for name, part in parts.items():
        for problem in _problems(base, part):
            log.warning(f"{base.__name__.lower()}.{name}: {problem}")


def _problems(base: type, part: object) -> Iterator[str]:
    if hasattr(part, "state_dict") != hasattr(part, "load_state_dict"):
        yield f"{type(part).__name__} needs both state_dict and load_state_dict, or a resume cannot restore it."
    hooks = _hooks(base)
    all_hooks = {hook for kind in (Algorithm, Callback, Logger) for hook in _hooks(kind)}
    for cls in type(part).__mro__:
        if not issubclass(cls, base) or cls.__module__.startswith("trainctl."):
            continue
        for method in _hooks(cls):
            if method in hooks or method in _STATE_METHODS or _is_used(method, type(part)):
                continue
            close = difflib.get_close_matches(method, [*hooks, *_STATE_METHODS], n=1, cutoff=0.8)
            if close or method in all_hooks or method.startswith(("on_", "before_", "after_")):
                hint = f"Did you mean {close[0]}?" if close else f"Its hooks are {', '.join(hooks)}."
                yield f"{cls.__name__}.{method} is never called, as trainctl.{base.__name__} has no such hook. {hint}"


def _hooks(cls: type) -> list[str]:
    return [name for name, value in vars(cls).items() if inspect.isfunction(value) and not name.startswith("_")]


def _is_used(method: str, cls: type) -> bool:
    """Return whether another of the class's methods names `method`."""
    members = (inspect.unwrap(member) for _, member in inspect.getmembers(cls, inspect.isfunction))
    return any(method in member.__code__.co_names for member in members if member.__name__ != method)
