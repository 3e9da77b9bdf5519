"""Describing built objects as config nodes, so that a run from Python records what it was made of.

An object that its node can rebuild gets a `_target_`. Any other gets `python`, with the name of its class.
"""

import dataclasses
import inspect
import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from trainctl.config.groups import TARGET, Config
from trainctl.core.duration import Duration
from trainctl.core.hooks import Schedule
from trainctl.core.schema import absolute
from trainctl.utils.calling import parameters

PYTHON = "python"
_MAX_ITEMS = 1000
_UNKNOWN = object()


def plain(value: Any) -> Any:
    """Convert a value to the types that YAML has. What cannot be converted is named by its class."""
    if isinstance(value, np.generic):
        value = value.item()
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is None:
        return None
    if isinstance(value, Duration):
        return str(value)
    if isinstance(value, os.PathLike):
        return str(absolute(value))
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("trainctl.") and not callable(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range) and len(value) <= _MAX_ITEMS:
        return [plain(item) for item in value]
    if isinstance(value, torch.Tensor) and value.numel() <= _MAX_ITEMS:
        return {PYTHON: "torch.Tensor", "values": value.tolist()}
    if isinstance(value, partial | type) or inspect.isroutine(value):
        node = function_node(value)
        return node | {"_partial_": True} if TARGET in node else node
    return object_node(value) if isinstance(value, Schedule) else {PYTHON: name_of(type(value))}


def object_node(part: Any, **known: Any) -> Config:
    """Describe an object, reading each constructor argument from `known` or else from the attribute of its name."""
    arguments = {name: known.get(name, read_attribute(part, name)) for name in constructor_parameters(type(part))}
    node = {name: plain(value) for name, value in arguments.items() if value is not _UNKNOWN}
    return with_target(type(part), node, complete=len(node) == len(arguments))


def function_node(function: Any) -> Config:
    """Describe a class or a function, with the arguments that a `partial` gives it."""
    if not isinstance(function, partial):
        return with_target(function, {})
    return with_target(function.func, plain(function.keywords), complete=not function.args)


def with_target(target: Any, arguments: Config, complete: bool = True) -> Config:
    """Return a node for `target` with these arguments.

    It has a `_target_` if the target can be imported and the arguments are `complete` and rebuildable.
    """
    name = name_of(target)
    importable = not name.startswith("__main__.") and all(part.isidentifier() for part in name.split("."))
    key = TARGET if importable and complete and rebuildable(arguments) else PYTHON
    return {key: name, **arguments}


def rebuildable(node: Any) -> bool:
    """Return whether a node can be built, which it can if no part of it is marked `python`."""
    if isinstance(node, dict):
        return PYTHON not in node and rebuildable(list(node.values()))
    return not isinstance(node, list) or all(map(rebuildable, node))


def name_of(target: Any) -> str:
    """Return the shortest dotted name of a class or function, which stays valid when a library moves its files."""
    module = getattr(target, "__module__", None) or type(target).__module__
    name = getattr(target, "__qualname__", type(target).__qualname__)
    if module == "torch._C._nn":
        module = "torch.nn.functional"
    parts = module.split(".")
    for package in (".".join(parts[:depth]) for depth in range(1, len(parts))):
        if getattr(sys.modules.get(package), name, None) is target:
            return f"{package}.{name}"
    return f"{'__main__' if module == '__mp_main__' else module}.{name}"


def constructor_parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Return the parameters of a class's constructor, without `*args` and `**kwargs`."""
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {name: parameter for name, parameter in parameters(kind).items() if parameter.kind not in variadic}


def read_attribute(part: Any, name: str, default: Any = _UNKNOWN) -> Any:
    """Return `part.name` or `part._name`, ignoring a method that happens to have that name."""
    for candidate in (name, f"_{name}"):
        value = getattr(part, candidate, _UNKNOWN)
        if value is not _UNKNOWN and getattr(value, "__self__", None) is not part:
            return value
    return default
