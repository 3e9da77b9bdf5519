"""Describing a built module as a config node, which gets a `_target_` only if building it gives an equal module."""

import inspect
import re
import warnings
import zlib
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from trainctl.api.object_config import (
    PYTHON,
    constructor_parameters,
    name_of,
    object_node,
    plain,
    read_attribute,
    rebuildable,
    with_target,
)
from trainctl.config import targets
from trainctl.config.groups import TARGET, Config
from trainctl.core.data import DataModule
from trainctl.utils.errors import InputError

_IGNORED_ATTRIBUTES = ("training", "_modules", "_flat_weight_refs", "_surgeries", "_initialised")
# For each model that a trainer has used: its node before surgery, the surgery, and its checksum afterwards.
_trained: WeakKeyDictionary[nn.Module, tuple[Config, Config, str]] = WeakKeyDictionary()


def model_node(model: nn.Module, surgery: Config) -> Config:
    """Describe the model as it was before `surgery`, which holds the nodes of the algorithms that modify it."""
    node, applied, checksum = _trained.get(model, ({}, {}, ""))
    for name in applied:
        if name in surgery and surgery[name] != applied[name]:
            raise InputError(f"'{name}' has already changed this model, with other arguments. Build the model anew.")
    if checksum == _layers_checksum(model) and applied.keys() <= surgery.keys():
        return node
    if rebuildable(surgery):
        node = _guess_node(model)
        if _rebuilds(node, model):
            return node
    return {PYTHON: name_of(type(model)), "layers": _layers_checksum(model)}


def remember(model: nn.Module, node: Config, surgery: Config) -> None:
    """Record the model's node and surgery, so that another trainer can resume the run with the model as it is now."""
    _trained[model] = node, surgery, _layers_checksum(model)


def data_node(data: Any) -> Config:
    """Describe a data module, or any other data by the name of its class.

    A data module's constructor only stores its arguments, so a rebuilt one with the same attributes is the same.
    """
    if not isinstance(data, DataModule):
        return {PYTHON: name_of(type(data))}
    node = object_node(data)
    with suppress(Exception):
        original = plain(vars(data))
        rebuilt = plain(vars(targets.build(node, "data")))
        if all(original.get(name) == value for name, value in rebuilt.items()):
            return node
    return _without_target(node)


def loss_node(loss: Any) -> Any:
    """Describe a loss, which may be a module or a function."""
    if not isinstance(loss, nn.Module):
        return plain(loss)
    node = _guess_node(loss, nested=True)
    return node if _rebuilds(node, loss) else _without_target(node)


def _without_target(node: Config) -> Config:
    return {PYTHON if key == TARGET else key: value for key, value in node.items()}


def _guess_node(module: nn.Module, nested: bool = False) -> Config:
    """Guess a module's constructor arguments from its attributes.

    An argument with no attribute of its name is inferred from the layers, or else assumed to have had its default.
    """
    if type(module) is nn.Sequential:
        return with_target(nn.Sequential, {"_args_": [_guess_node(layer, nested=True) for layer in module]})
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    shapes = [layer.weight.shape for layer in layers if not nn.parameter.is_lazy(layer.weight)]
    inferred = {"in_channels": shapes[0][1], "num_classes": shapes[-1][0]} if shapes else {}
    arguments = {}
    complete = True
    for name, parameter in constructor_parameters(type(module)).items():
        fallback = inferred.get(name, parameter.default)
        value = fallback if name in ("device", "dtype") else read_attribute(module, name, fallback)
        if isinstance(parameter.default, bool) and isinstance(value, torch.Tensor | None):
            value = value is not None  # as with a layer's `bias`
        elif isinstance(value, nn.Dropout) and isinstance(parameter.default, float):
            value = value.p
        if value is inspect.Parameter.empty:
            complete = False
        described = _guess_node(value, nested=True) if isinstance(value, nn.Module) else plain(value)
        # The outermost module also records its numeric defaults, which would otherwise be taken from the data.
        if value is not parameter.default or (not nested and isinstance(value, int | float)):
            arguments[name] = described
    return with_target(type(module), arguments, complete)


def _rebuilds(node: Config, module: nn.Module) -> bool:
    """Return whether building `node` gives a module with the same structure as `module`."""
    if TARGET not in node:
        return False
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # no memory is allocated
            targets.check(plain(node), "model", None)
            rebuilt = targets.build(node, "model")
        submodules = dict(module.named_modules())
        rebuilt_submodules = dict(rebuilt.named_modules())
        same_tying = len(list(module.parameters())) == len(list(rebuilt.parameters()))
        if not same_tying or submodules.keys() != rebuilt_submodules.keys():
            return False
        return all(_same_module(submodules[name], rebuilt_submodules[name]) for name in submodules)
    except Exception:  # whatever the constructor rejected, the node cannot be used
        return False


def _same_module(module: nn.Module, rebuilt: nn.Module) -> bool:
    """Compare the types and attributes of two modules, without their submodules.

    A tensor that checkpoints store needs only the same shape and dtype. Any other tensor counts as different, since
    its values cannot be compared on the meta device.
    """
    saved = {id(tensor) for name, tensor in module._buffers.items() if name not in module._non_persistent_buffers_set}

    def same(one: Any, other: Any) -> bool:
        if isinstance(one, torch.Tensor):
            stored = isinstance(one, nn.Parameter) or id(one) in saved
            return stored and one.shape == other.shape and one.dtype == other.dtype
        if isinstance(one, dict):
            return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
        if isinstance(one, list | tuple):
            return len(one) == len(other) and all(map(same, one, other))
        return bool(one == other)

    return type(module) is type(rebuilt) and same(_attributes(module), _attributes(rebuilt))


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _IGNORED_ATTRIBUTES}


def _layers_checksum(model: nn.Module) -> str:
    """Return a checksum of the model's `repr`, which shows most changes to its layers."""
    text = re.sub(r" at 0x[0-9a-f]+", "", repr(model))
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
