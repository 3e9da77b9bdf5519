"""Running torch's LSTM, GRU and RNN layers on cuDNN without two of its problems.

Under autocast cuDNN computes in fp16 even when bf16 was asked for, and then no loss scaling protects the gradients.
Such a layer runs in fp32 here.

The dropout between stacked layers has a state inside cuDNN. Seeding a step makes cuDNN wait for the device and build
that state again, so here the layers run one at a time, with torch's own dropout between them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from trainctl.utils.tree import map_leaves


@contextmanager
def recurrent_layers_adapted(model: nn.Module, unstack: bool) -> Iterator[None]:
    """Replace the `forward` of each recurrent layer. `unstack` is false where parameters get replaced, as by FSDP."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase) and "forward" not in vars(module)]
    for layer in layers:
        singles = _single_layers(layer) if unstack and _has_plain_dropout(layer) else []
        layer.forward = MethodType(_Forward(layer, singles), layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
            layer.flatten_parameters()


class _Forward:
    """The replacement for a layer's `forward`.

    It is bound as a method, so that a deep copy of the model uses the copy's own weights.
    """

    def __init__(self, layer: nn.RNNBase, singles: list[nn.RNNBase]) -> None:
        self.__name__ = "forward"  # by which a bound method is pickled
        self._layer = layer
        self._singles = singles

    def __call__(self, layer: nn.RNNBase, *arguments: Any, **named: Any) -> Any:
        weight = next(layer.parameters())
        device = weight.device.type
        in_bf16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.bfloat16
        if in_bf16:
            arguments, named = map_leaves(partial(_cast, dtype=weight.dtype), (arguments, named))
        with torch.autocast(device, enabled=False) if in_bf16 else nullcontext():
            if self._singles and layer is self._layer:
                return self._one_at_a_time(*arguments, **named)
            return type(layer).forward(layer, *arguments, **named)

    def _one_at_a_time(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        features = input
        directions = 2 if self._layer.bidirectional else 1
        states = []
        for index, single in enumerate(self._singles):
            if index:
                features = self._dropout(features)
            features, after = single(features, _rows(hx, slice(index * directions, (index + 1) * directions)))
            states.append(after)
        if isinstance(self._layer, nn.LSTM):
            return features, tuple(torch.cat(parts) for parts in zip(*states, strict=True))
        return features, torch.cat(states)

    def _dropout(self, features: Any) -> Any:
        if isinstance(features, PackedSequence):
            return features._replace(data=self._dropout(features.data))
        return F.dropout(features, self._layer.dropout, self._layer.training)


def _has_plain_dropout(layer: nn.RNNBase) -> bool:
    """Return whether it has dropout between layers, and nothing recomputes its weights in each pass."""
    is_plain = type(layer) in (nn.LSTM, nn.GRU, nn.RNN) and not layer._forward_pre_hooks
    has_plain_weights = all(isinstance(weight, nn.Parameter) for weights in layer.all_weights for weight in weights)
    return is_plain and has_plain_weights and layer.num_layers > 1 and layer.dropout > 0


def _single_layers(stack: nn.RNNBase) -> list[nn.RNNBase]:
    """Make a module for each layer of the stack, with the very same parameters."""
    options: dict[str, Any] = {"bias": stack.bias, "batch_first": stack.batch_first}
    options["bidirectional"] = stack.bidirectional
    if stack.proj_size:
        options["proj_size"] = stack.proj_size
    if isinstance(stack, nn.RNN):
        options["nonlinearity"] = stack.nonlinearity
    singles = []
    for index in range(stack.num_layers):
        inputs = getattr(stack, f"weight_ih_l{index}").shape[1]
        single = type(stack)(inputs, stack.hidden_size, device="meta", **options)  # type: ignore[arg-type,call-arg]
        for name, _ in list(single.named_parameters()):
            setattr(single, name, getattr(stack, name.replace("_l0", f"_l{index}")))
        single.flatten_parameters()
        singles.append(single)
    return singles


def _rows(state: Any, rows: slice) -> Any:
    if state is None:
        return None
    return state[rows] if isinstance(state, torch.Tensor) else tuple(part[rows] for part in state)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    values = value.data if isinstance(value, PackedSequence) else value
    return value.to(dtype) if isinstance(values, torch.Tensor) and values.is_floating_point() else value
