"""Frozen linear layers with adapters, in as few operations and as little memory as they need.

A weight may be held in bf16 or in 4 bits. It is widened for each product, and that copy is not kept for the backward
pass. The layers stay peft's and torch's own, with their own names: only their `forward` is replaced.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from trainctl.utils.extras import require

_BLOCK = 64  # weights that share one scale in 4 bits
_ADAPTER = "default"  # peft's name for the only one


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _is_transposed(module)


def fuse_adapters(model: nn.Module) -> None:
    """Compute each adapter together with its frozen layer. This changes only the rounding."""
    for module in model.modules():
        if hasattr(module, "lora_A") and is_linear(module.get_submodule("base_layer")):
            module.forward = partial(_adapted_forward, module)


def compress_base(model: nn.Module, names: Iterable[str], form: str) -> None:
    """Hold the linear layers of these names in `bf16` or `4bit`, and all other weights in fp32."""
    compressed = set()
    for name in names:
        layer: Any = model.get_submodule(name)
        layer = getattr(layer, "base_layer", layer)
        weight = layer.weight.detach()
        if form == "4bit":
            layer.full_shape = weight.shape
            weight, scales = quantized(weight)
            layer.scales = nn.Parameter(scales, requires_grad=False)
        layer.weight = nn.Parameter(weight if form == "4bit" else weight.bfloat16(), requires_grad=False)
        layer.forward = partial(_frozen_forward, layer)
        compressed.add(layer.weight)
    for parameter in model.parameters():
        if parameter not in compressed:
            parameter.data = parameter.data.float()
    fuse_adapters(model)


def quantized(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a weight in 4 bits, two to a byte, and the scale of each block."""
    packed, state = _functional().quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
    return packed, state.absmax


def expand_base(model: nn.Module) -> None:
    """Give the layers back their own `forward`, and their weights in fp32."""
    for module in model.modules():
        replaced = getattr(vars(module).get("forward"), "func", None)
        if replaced is _frozen_forward:
            weight = _weight(module, torch.float32)
            module.weight = nn.Parameter(weight.T if _is_transposed(module) else weight, requires_grad=False)
            if hasattr(module, "scales"):
                del module.scales
        if replaced in (_frozen_forward, _adapted_forward):
            del module.forward


class _FrozenLinear(torch.autograd.Function):
    """`inputs @ weight.T + scaling * inputs @ down.T @ up.T`, on inputs of shape (rows, features).

    The low-rank product is added by the matrix product that makes it, both ways, so no tensor of the outputs' size is
    written only to be scaled or summed.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: Callable[[], torch.Tensor],
        down: torch.Tensor | None,
        up: torch.Tensor | None,
        scaling: float,
    ) -> torch.Tensor:
        ctx.weight = weight
        ctx.scaling = scaling
        outputs = inputs @ weight().T
        if down is not None and up is not None:
            narrow = inputs @ down.T
            outputs.addmm_(narrow, up.T, alpha=scaling)
            ctx.save_for_backward(inputs, narrow, down, up)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_inputs = gradient @ ctx.weight() if ctx.needs_input_grad[0] else None
        saved = ctx.saved_tensors
        if not saved:
            return of_inputs, None, None, None, None
        inputs, narrow, down, up = saved
        of_narrow = (up.T @ gradient.T).T.mul_(ctx.scaling)  # a CPU is over twice as fast in this order
        if of_inputs is not None:
            of_inputs.addmm_(of_narrow, down)
        of_up = (narrow.T @ gradient).mul_(ctx.scaling).T
        return of_inputs, None, of_narrow.T @ inputs, of_up, None


def _frozen_forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return _product(layer, inputs, None, None, 0.0)


def _adapted_forward(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    layer = module.base_layer
    down = module.lora_A[_ADAPTER]
    up = module.lora_B[_ADAPTER]
    dropout = module.lora_dropout[_ADAPTER]
    scaling = module.scaling[_ADAPTER]
    drops = module.training and getattr(dropout, "p", 0)
    # A compiler fuses the plain form by itself, and an exporter needs it.
    if drops or layer.weight.requires_grad or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return layer(inputs) + up(down(dropout(inputs))) * scaling
    return _product(layer, inputs, down.weight, up.weight, scaling)


def _product(
    layer: Any, inputs: torch.Tensor, down: torch.Tensor | None, up: torch.Tensor | None, scaling: float
) -> torch.Tensor:
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    adapter = [None if matrix is None else matrix.to(dtype) for matrix in (down, up)]
    outputs = _FrozenLinear.apply(rows, partial(_weight, layer, dtype), *adapter, scaling)
    if layer.bias is not None:
        outputs = outputs + layer.bias.to(dtype)
    return outputs.view(*inputs.shape[:-1], -1)


def _weight(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """Return a layer's weight in `dtype`, with the shape (outputs, inputs)."""
    weight = layer.weight
    if weight.dtype is torch.uint8:
        functional = _functional()
        state = functional.QuantState(layer.scales, layer.full_shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
        weight = functional.dequantize_4bit(weight, state)
    weight = weight.to(dtype)
    return weight.T if _is_transposed(layer) else weight


def _is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # GPT-2's linear layer


def _functional() -> Any:
    return require("bitsandbytes", "finetune").functional
