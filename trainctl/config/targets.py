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
    """Refuse what the target would not take, and make its paths absolute, in place. Returns the target.

    `supplied` are the arguments that we pass ourselves, or None if that is not known yet.
    """
    target = locate(node[TARGET], f"{key}.{TARGET}")
    taken, open_ended = _signature(target)
    for name, value in _arguments(node).items():
        where = f"{key}.{name}"
        if name not in taken and (not open_ended or where in invented):
            advice = f" To pass it on all the same, type +{where}." if open_ended else ""
            options = [option for option in taken if option not in ("params", "model")]
            remedy = _belongs_elsewhere(key, name, value) or suggest(name, options, f"{key}.")
            raise InputError(f"Unknown key '{where}': {node[TARGET]} does not take it.{advice} {remedy}")
        if value == "???":
            raise InputError(f"'{where}' is required. Set it with {where}=...")
        hint = taken[name].annotation if name in taken else Any
        if _has_target(value):
            if node.get("_recursive_", True):
                _check_nested(value, where, None if hint == Deferred else (), invented)
        elif not (value is None and (supplied is None or name in supplied)) and not secrets_in(str(value)):
            if hint is Any and name in taken and isinstance(taken[name].default, bool) and str(value).lower() in YES_NO:
                hint = bool  # as text, `no` would be true
            checked = coerce(value, hint, where)
            value = respelled(value, checked)
            # To another library, `str | Path` may also mean a name on a hub.
            foreign = not node[TARGET].startswith("trainctl.") and str in typing.get_args(hint)
            unsure = foreign and isinstance(checked, Path) and not name.endswith(("root", "dir", "folder"))
            node[name] = _stored(value, value, "path") if unsure else _stored(value, checked, name)
    _check_nested(node.get("_args_"), f"{key}._args_", (), invented)
    if supplied is not None and not node.get("_partial_") and "_args_" not in node:
        _require_all(target, node, key, supplied)
    if own_check := getattr(target, "check_config", None):
        own_check(**_arguments(node))
    return target


def build(node: Config, key: str, **offers: Any) -> Any:
    """Call the target. It gets those `offers` that it takes and that the config leaves unset."""
    bound = bind(node, key)
    _require_all(bound.func, bound.keywords, key, [*offers, *list(parameters(bound.func))[: len(bound.args)]])
    return call_with_offers(bound, **offers)


def bind(node: Config, key: str) -> partial[Any]:
    """The target with its arguments built, ready to be called."""
    target = locate(node[TARGET], f"{key}.{TARGET}")
    taken, keywords = _signature(target)[0], {}
    for name, value in _arguments(node).items():
        hint, where = taken[name].annotation if name in taken else Any, f"{key}.{name}"
        if _has_target(value):
            keywords[name] = _build_nested(value, where, hint == Deferred) if node.get("_recursive_", True) else value
        else:
            keywords[name] = None if value is None else _as_wanted(_build_nested(value, where, False), hint, where)
    return partial(target, *_build_nested(node.get("_args_", []), f"{key}._args_", False), **keywords)


def needs(node: Config, key: str, name: str) -> bool:
    """Whether the target can do nothing but be given argument `name`."""
    parameter = parameters(locate(node[TARGET], f"{key}.{TARGET}")).get(name)
    return (
        parameter is not None
        and node.get(name) is None
        and (name in node or parameter.default in (parameter.empty, None))
    )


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
    if isinstance(value, dict) and TARGET in value:
        check(value, key, supplied, invented)
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_nested(item, f"{key}.{name}", supplied, invented)


def _build_nested(value: Any, key: str, deferred: bool) -> Any:
    if isinstance(value, dict) and TARGET in value:
        return bind(value, key) if deferred or value.get("_partial_") else build(value, key)
    if isinstance(value, dict):
        return {name: _build_nested(item, f"{key}.{name}", deferred) for name, item in value.items()}
    if isinstance(value, list):
        return [_build_nested(item, f"{key}.{index}", deferred) for index, item in enumerate(value)]
    return reveal(value) if isinstance(value, str) else value


def _as_wanted(value: Any, hint: Any, key: str) -> Any:
    checked = coerce(value, hint, key)
    return value if isinstance(checked, Path) and str in typing.get_args(hint) else checked


def _stored(value: Any, checked: Any, name: str = "") -> Any:
    """`value` with its paths absolute: those so annotated, and text that looks like one and leads somewhere."""
    if isinstance(checked, Path):
        return str(checked)
    if isinstance(value, list) and isinstance(checked, list | tuple):
        return [_stored(item, each, name) for item, each in zip(value, checked, strict=True)]
    if isinstance(value, dict) and isinstance(checked, dict):
        return {key: _stored(item, checked[key], name) for key, item in value.items()}
    if isinstance(value, str) and value and (_PATH_NAME.search(name) or value.startswith(("~/", "./", "../"))):
        return str(absolute(value)) if os.path.exists(absolute(value)) else value  # noqa: PTH110  (it never raises)
    return value


def _require_all(target: Callable[..., Any], given: Config, key: str, supplied: Collection[str]) -> None:
    for name, parameter in parameters(target).items():
        if parameter.default is parameter.empty and parameter.kind not in _VARIADIC and name not in (*given, *supplied):
            raise InputError(f"'{key}.{name}' is required by {target.__name__}. Set it with {key}.{name}=...")


def _signature(target: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Named parameters with their annotations evaluated, and whether other names may do too.

    A class that takes `**kwargs` is assumed to hand them to its base.
    """
    taken: dict[str, inspect.Parameter] = {}
    bases = [base for base in getattr(target, "__mro__", ())[1:] if "__init__" in vars(base) and base is not object]
    for each in (target, *bases):
        found = parameters(each)
        function = each.__init__ if isinstance(each, type) else inspect.unwrap(each)  # type: ignore[misc]
        for name, parameter in found.items():
            if parameter.kind not in _VARIADIC:
                taken.setdefault(name, parameter.replace(annotation=_annotation(parameter, function)))
        if found and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in found.values()):
            # Its own **kwargs may be used up before they reach the base.
            return taken, each is not target
        if not found:
            return taken, each is not target or inspect.isbuiltin(target)
    return taken, True


def _annotation(parameter: inspect.Parameter, function: Any) -> Any:
    hint = parameter.annotation
    if isinstance(hint, str):
        module = sys.modules.get(getattr(function, "__module__", ""))
        try:
            holder = type("Holder", (), {"__annotations__": {"hint": hint}})
            hint = typing.get_type_hints(holder, vars(module) if module else {}, {}, include_extras=True)["hint"]
        except Exception:  # it names something that is imported only for type checkers
            return Any
    if hint is parameter.empty or hint == Deferred:
        return Any if hint is parameter.empty else hint
    return typing.Optional[hint] if parameter.default is None else hint  # noqa: UP045
