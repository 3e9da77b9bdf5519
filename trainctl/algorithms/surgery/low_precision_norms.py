"""LayerNorm and GroupNorm in the 16-bit type of mixed precision."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from trainctl.algorithms.batches import try_batch
from trainctl.algorithms.surgery.layers import StepForwards, forward_with
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class _LowPrecisionNorm(StepForwards):
    """Runs the layers of one `kind` in 16 bits during training steps."""

    rank = 45
    kind: ClassVar[type[nn.Module]]

    def start(self, state: State) -> None:
        name = f"low_precision_{self.kind.__name__.lower()}"
        layers = [layer for layer in state.model.modules() if isinstance(layer, self.kind)]
        if not layers:
            raise InputError(f"{name} finds no {self.kind.__name__} layer in {type(state.model).__name__}.")
        if state.precision == "fp32":
            raise InputError(f"{name} changes nothing in fp32. Set precision=amp_bf16, or leave it out.")
        self.forwards = {layer: partial(_low_precision_forward, layer) for layer in layers}
        self.before_step(state)
        try:
            try_batch(state, state.example, f"{name} needs a model that works with those layers in 16 bits")
        finally:
            self.after_step(state)


class LowPrecisionLayerNorm(_LowPrecisionNorm):
    """Low-precision LayerNorm: in training, each `LayerNorm` reads and writes 16 bits. It takes no arguments.

    CUDA's autocast would widen its input to float32. The stored weights stay in float32, and evaluation is unchanged.
    """

    kind = nn.LayerNorm


class LowPrecisionGroupNorm(_LowPrecisionNorm):
    """Low-precision GroupNorm: in training, each `GroupNorm` reads and writes 16 bits. It takes no arguments.

    CUDA's autocast would widen its input to float32. The stored weights stay in float32, and evaluation is unchanged.
    """

    kind = nn.GroupNorm


def _low_precision_forward(layer: Any, features: torch.Tensor) -> torch.Tensor:
    device = features.device.type
    if not torch.is_autocast_enabled(device):  # the model keeps this part in float32 on purpose
        return type(layer).forward(layer, features)
    dtype = torch.get_autocast_dtype(device)
    parameters = {name: value.to(dtype) for name, value in layer._parameters.items() if value is not None}
    with torch.autocast(device, enabled=False):
        return forward_with(layer, parameters, features.to(dtype))
