"""An algorithm that requires the channels-last memory format."""

import torch
from torch import nn

from trainctl.core.hooks import Algorithm
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class ChannelsLast(Algorithm):
    """A check that the model runs in the channels-last memory format. It takes no arguments.

    The engine already uses that format where it can, and otherwise falls back. This makes the fallback an error.
    """

    rank = 60
    shardable = False

    def start(self, state: State) -> None:
        name = type(state.model).__name__
        weights = [layer.weight for layer in state.model.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
        if not weights:
            raise InputError(f"channels_last is for 2-D convolutions, and {name} has none.")
        if state.settings.channels_last is False:
            raise InputError("The algorithm channels_last contradicts channels_last=false. Keep one of them.")
        if all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights):
            return
        if state.device.type == "mps" and state.settings.channels_last == "auto":
            raise InputError("channels_last is off by default on MPS. Set channels_last=true as well.")
        raise InputError(f"{name} cannot run in the channels_last layout. Where it calls .view(), use .reshape().")
