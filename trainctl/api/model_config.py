"""A built module as a config node. It gets a `_target_` only if a trial shows that the node rebuilds it."""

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
    attribute,
    name_of,
    named_parameters,
    object_node,
    plain,
    rebuildable,
    with_target,
)
from trainctl.config import targets
from trainctl.config.groups import TARGET, Config
from trainctl.core.data import DataModule
from trainctl.utils.errors import InputError

_NOT_STRUCTURE = ("training", "_modules", "_flat_weight_refs", "_surgeries", "_initialised")
# What a model was before a trainer changed it, the surgery that it got, and the outline that this left.
_trained: WeakKeyDictionary[nn.Module, tuple[Config, Config, str]] = WeakKeyDictionary()


def model_node(model: nn.Module, surgery: Config) -> Config:
    """The model before `surgery`, which holds the nodes of the algorithms that change it."""
    node, done, outline = _trained.get(model, ({}, {}, ""))
    if again := [name for name in done if surgery.get(name, done[name]) != done[name]]:
        raise InputError(f"'{again[0]}' has already changed this model, with other arguments. Build the model anew.")
    if outline == _outline(model) and done.keys() <= surgery.keys():
        return node
    if rebuildable(surgery) and _rebuilds(node := _guess(model), model):
        return node
    return {PYTHON: name_of(type(model)), "layers": _outline(model)}


def remember(model: nn.Module, node: Config, surgery: Config) -> None:
    """Another trainer may be given this model as it is now, to go on with the same run."""
    _trained[model] = node, surgery, _outline(model)


def data_node(data: Any) -> Config:
    """A data module's constructor only stores its arguments, so a twin with the same attributes is the same."""
    if not isinstance(data, DataModule):
        return {PYTHON: name_of(type(data))}
    node = object_node(data)
    with suppress(Exception):
        own, twin = plain(vars(data)), plain(vars(targets.build(node, "data")))
        if all(own.get(name) == value for name, value in twin.items()):
            return node
    return _untargeted(node)


def loss_node(loss: Any) -> Any:
    if not isinstance(loss, nn.Module):
        return plain(loss)
    node = _guess(loss, nested=True)
    return node if _rebuilds(node, loss) else _untargeted(node)


def _untargeted(node: Config) -> Config:
    return {PYTHON if key == TARGET else key: value for key, value in node.items()}


def _guess(module: nn.Module, nested: bool = False) -> Config:
    """An argument with no attribute of its name is read off the layers, or else taken to have had its default."""
    if type(module) is nn.Sequential:
        return with_target(nn.Sequential, {"_args_": [_guess(layer, nested=True) for layer in module]})
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    shapes = [layer.weight.shape for layer in layers if not nn.parameter.is_lazy(layer.weight)]
    evident = {"in_channels": shapes[0][1], "num_classes": shapes[-1][0]} if shapes else {}
    arguments, whole = {}, True
    for name, parameter in named_parameters(type(module)).items():
        fallback = evident.get(name, parameter.default)
        value = fallback if name in ("device", "dtype") else attribute(module, name, fallback)
        if isinstance(parameter.default, bool) and isinstance(value, torch.Tensor | None):
            value = value is not None  # as with a layer's `bias`
        elif isinstance(value, nn.Dropout) and isinstance(parameter.default, float):
            value = value.p
        whole &= value is not inspect.Parameter.empty
        given = _guess(value, nested=True) if isinstance(value, nn.Module) else plain(value)
        # The outermost keeps its defaults, or the data would be asked for them.
        if value is not parameter.default or (not nested and isinstance(value, int | float)):
            arguments[name] = given
    return with_target(type(module), arguments, whole)


def _rebuilds(node: Config, module: nn.Module) -> bool:
    if TARGET not in node:
        return False
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # no memory is taken
            targets.check(plain(node), "model", None)
            twin = targets.build(node, "model")
        own, other = dict(module.named_modules()), dict(twin.named_modules())
        tied_alike = len(list(module.parameters())) == len(list(twin.parameters()))
        return tied_alike and own.keys() == other.keys() and all(_alike(own[name], other[name]) for name in own)
    except Exception:  # whatever the constructor minded, the node will not do
        return False


def _alike(module: nn.Module, twin: nn.Module) -> bool:
    """Tensors that a checkpoint holds need only the same shape. Any other could differ unseen."""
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

    own, twins = ({key: v for key, v in vars(each).items() if key not in _NOT_STRUCTURE} for each in (module, twin))
    return type(module) is type(twin) and same(own, twins)


def _outline(model: nn.Module) -> str:
    """A checksum of how the model prints, which shows most changes to its layers."""
    return f"{zlib.crc32(re.sub(r' at 0x[0-9a-f]+', '', repr(model)).encode(errors='replace')):08x}"
