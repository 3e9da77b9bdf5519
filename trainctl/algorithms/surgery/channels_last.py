"""The channels-last memory layout, as a demand."""

import torch
from torch import nn

from trainctl.core.hooks import Algorithm
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class ChannelsLast(Algorithm):
    """The engine uses the layout wherever it can and otherwise does without. With this, doing without is an error."""

    rank = 60
    shardable = False

    def start(self, state: State) -> None:
        name = type(state.model).__name__
        weights = [each.weight for each in state.model.modules() if isinstance(each, nn.Conv2d | nn.ConvTranspose2d)]
        if not weights:
            raise InputError(f"channels_last is for 2-D convolutions, and {name} has none.")
        if state.settings.channels_last is False:
            raise InputError("The algorithm channels_last contradicts channels_last=false. Keep one of them.")
        if not all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights):
            raise InputError(
                "channels_last is off by default on MPS. Set channels_last=true as well."
                if state.device.type == "mps" and state.settings.channels_last == "auto"
                else f"{name} cannot run in the channels_last layout. Where it calls .view(), use .reshape()."
            )
