"""Checking a `_target_`'s arguments against its signature, and calling it."""

import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from trainctl.config.groups import SINGLE_GROUPS, TARGET, Config
from trainctl.config.imports import locate
from trainctl.config.interpolation import reveal, secrets_in
from trainctl.config.migration import describe_hint, find_hint
from trainctl.core.schema import YES_NO, absolute, coerce, respelled
from trainctl.utils.calling import Deferred, call_with_offers, parameters
from trainctl.utils.errors import InputError, suggest

_SPECIAL = (TARGET, "_partial_", "_args_", "_convert_", "_recursive_")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_PATH_NAME = re.compile(r"(^|_)(root|path|dir|folder|file|filename|csv)$")


def check(node: Config, key: str, supplied: Collection[str] | None = (), invented: Collection[str] = ()) -> Any:
    """Refuse arguments that the target would not take, and make its paths absolute, in place.

    Args:
        node: A `_target_` and its arguments.
        key: The node's dotted key, for messages.
        supplied: The arguments that trainctl passes itself, or None if that is not known yet.
        invented: The keys that were typed without `+` and that no file has. `**kwargs` does not take these.

    Returns:
        The class or function that `_target_` names.
    """
    target = locate(node[TARGET], f"{key}.{TARGET}")
    accepted, takes_kwargs = _signature(target)
    for name, value in _arguments(node).items():
        where = f"{key}.{name}"
        if name not in accepted and (not takes_kwargs or where in invented):
            advice = f" To pass it on all the same, type +{where}." if takes_kwargs else ""
            options = [option for option in accepted if option not in ("params", "model")]
            remedy = _belongs_elsewhere(key, name, value) or suggest(name, options, f"{key}.")
            raise InputError(f"Unknown key '{where}': {node[TARGET]} does not take it.{advice} {remedy}")
        if value == "???":
            raise InputError(f"'{where}' is required. Set it with {where}=...")
        parameter = accepted.get(name)
        filled_in_later = value is None and (supplied is None or name in supplied)
        if _has_target(value):
            if node.get("_recursive_", True):
                deferred = parameter is not None and parameter.annotation == Deferred
                _check_nested(value, where, None if deferred else (), invented)
        elif not filled_in_later and not secrets_in(str(value)):
            node[name] = _check_value(value, parameter, node[TARGET], name, where)
    _check_nested(node.get("_args_"), f"{key}._args_", (), invented)
    if supplied is not None and not node.get("_partial_") and "_args_" not in node:
        _require_all(target, node, key, supplied)
    if check_config := getattr(target, "check_config", None):
        check_config(**_arguments(node))
    return target


def build(node: Config, key: str, **offers: Any) -> Any:
    """Call the target, passing those `offers` that it takes and that the config leaves unset."""
    bound = bind(node, key)
    positional = list(parameters(bound.func))[: len(bound.args)]
    _require_all(bound.func, bound.keywords, key, [*offers, *positional])
    return call_with_offers(bound, **offers)


def bind(node: Config, key: str) -> partial[Any]:
    """Return the target with its arguments built, ready to be called."""
    target = locate(node[TARGET], f"{key}.{TARGET}")
    accepted, _ = _signature(target)
    keywords = {}
    for name, value in _arguments(node).items():
        hint = accepted[name].annotation if name in accepted else Any
        where = f"{key}.{name}"
        if _has_target(value):
            keywords[name] = _build_nested(value, where, hint == Deferred) if node.get("_recursive_", True) else value
        elif value is None:
            keywords[name] = None
        else:
            keywords[name] = _coerce_argument(_build_nested(value, where, deferred=False), hint, where)
    positional = _build_nested(node.get("_args_", []), f"{key}._args_", deferred=False)
    return partial(target, *positional, **keywords)


def needs(node: Config, key: str, name: str) -> bool:
    """Return whether the target takes the argument `name`, and has no value for it from the config or a default."""
    parameter = parameters(locate(node[TARGET], f"{key}.{TARGET}")).get(name)
    return (
        parameter is not None
        and node.get(name) is None
        and (name in node or parameter.default in (parameter.empty, None))
    )


def _check_value(value: Any, parameter: inspect.Parameter | None, target: str, name: str, key: str) -> Any:
    """Check a plain argument against its annotation, and return it in the form that the config stores."""
    hint = Any if parameter is None else parameter.annotation
    if hint is Any and parameter is not None and isinstance(parameter.default, bool) and str(value).lower() in YES_NO:
        hint = bool  # as text, `no` would be true
    checked = coerce(value, hint, key)
    value = respelled(value, checked)
    # To another library, `str | Path` may also mean a name on a hub, so it is a path only if it exists.
    may_be_name = not target.startswith("trainctl.") and str in typing.get_args(hint)
    if may_be_name and isinstance(checked, Path) and not name.endswith(("root", "dir", "folder")):
        return _with_absolute_paths(value, value, "path")
    return _with_absolute_paths(value, checked, name)


def _belongs_elsewhere(key: str, name: str, value: Any) -> str:
    """Return a hint for a setting that trainctl keeps outside the part `key`, or "".

    Lightning projects keep the batch size with their data, and the learning rate with their model.
    """
    if key not in SINGLE_GROUPS:
        return ""
    if name == "batch_size":
        return "It is a top-level key: batch_size=VALUE"
    hint = find_hint(str(name), value)
    if hint is None or "=" not in hint.example:
        return ""
    # Such an example would repeat the refused key, or replace the part that the user has chosen.
    if hint.example.lstrip("'").startswith((f"{key}.{name}=", f"{key}=", "+recipe=")):
        return ""
    return describe_hint(hint)


def _arguments(node: Config) -> Config:
    return {name: value for name, value in node.items() if name not in _SPECIAL}


def _has_target(value: Any) -> bool:
    if isinstance(value, dict):
        return TARGET in value or any(map(_has_target, value.values()))
    return isinstance(value, list) and any(map(_has_target, value))


def _check_nested(value: Any, key: str, supplied: Collection[str] | None, invented: Collection[str]) -> None:
    """Check every `_target_` inside `value`."""
    if isinstance(value, dict) and TARGET in value:
        check(value, key, supplied, invented)
    elif isinstance(value, dict):
        for name, item in value.items():
            _check_nested(item, f"{key}.{name}", supplied, invented)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check_nested(item, f"{key}.{index}", supplied, invented)


def _build_nested(value: Any, key: str, deferred: bool) -> Any:
    """Return `value` with its `_target_`s built, or only bound if `deferred`, and its secrets revealed."""
    if isinstance(value, dict) and TARGET in value:
        return bind(value, key) if deferred or value.get("_partial_") else build(value, key)
    if isinstance(value, dict):
        return {name: _build_nested(item, f"{key}.{name}", deferred) for name, item in value.items()}
    if isinstance(value, list):
        return [_build_nested(item, f"{key}.{index}", deferred) for index, item in enumerate(value)]
    return reveal(value) if isinstance(value, str) else value


def _coerce_argument(value: Any, hint: Any, key: str) -> Any:
    """Convert a value to its annotated type. Where both text and a path will do, text stays text."""
    checked = coerce(value, hint, key)
    return value if isinstance(checked, Path) and str in typing.get_args(hint) else checked


def _with_absolute_paths(value: Any, checked: Any, name: str = "") -> Any:
    """Return `value` with its paths absolute: those so annotated, and text that looks like a path and exists."""
    if isinstance(checked, Path):
        return str(checked)
    if isinstance(value, list) and isinstance(checked, list | tuple):
        return [
            _with_absolute_paths(item, checked_item, name) for item, checked_item in zip(value, checked, strict=True)
        ]
    if isinstance(value, dict) and isinstance(checked, dict):
        return {key: _with_absolute_paths(item, checked[key], name) for key, item in value.items()}
    if isinstance(value, str) and value and (_PATH_NAME.search(name) or value.startswith(("~/", "./", "../"))):
        return str(absolute(value)) if os.path.exists(absolute(value)) else value  # noqa: PTH110  (it never raises)
    return value


def _require_all(target: Callable[..., Any], arguments: Config, key: str, supplied: Collection[str]) -> None:
    """Refuse a call that lacks a required argument."""
    for name, parameter in parameters(target).items():
        required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
        if required and name not in arguments and name not in supplied:
            raise InputError(f"'{key}.{name}' is required by {target.__name__}. Set it with {key}.{name}=...")


def _signature(target: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the target's named parameters, with annotations evaluated, and whether it may take other names too.

    A class that takes `**kwargs` is assumed to pass them to its base.
    """
    accepted: dict[str, inspect.Parameter] = {}
    bases = [base for base in getattr(target, "__mro__", ())[1:] if "__init__" in vars(base) and base is not object]
    for owner in (target, *bases):
        declared = parameters(owner)
        function = owner.__init__ if isinstance(owner, type) else inspect.unwrap(owner)  # type: ignore[misc]
        for name, parameter in declared.items():
            if parameter.kind not in _VARIADIC:
                accepted.setdefault(name, parameter.replace(annotation=_annotation(parameter, function)))
        if not declared:
            return accepted, owner is not target or inspect.isbuiltin(target)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values()):
            # The target's own **kwargs may be used up before they reach the base.
            return accepted, owner is not target
    return accepted, True


def _annotation(parameter: inspect.Parameter, function: Any) -> Any:
    """Return a parameter's evaluated annotation: optional if its default is None, and `Any` if it is unknown."""
    hint = parameter.annotation
    if isinstance(hint, str):
        module = sys.modules.get(getattr(function, "__module__", ""))
        try:
            holder = type("Holder", (), {"__annotations__": {"hint": hint}})
            hint = typing.get_type_hints(holder, vars(module) if module else {}, {}, include_extras=True)["hint"]
        except Exception:  # it names something that is imported only for type checkers
            return Any
    if hint is parameter.empty:
        return Any
    if hint == Deferred:
        return hint
    return typing.Optional[hint] if parameter.default is None else hint  # noqa: UP045
