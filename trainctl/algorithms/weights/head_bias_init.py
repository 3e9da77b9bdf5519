"""The starting bias of a classifier that is trained with binary cross-entropy (arXiv 1708.02002, section 3.3)."""

import math
from collections.abc import Callable, Iterable

from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.hooks import Algorithm
from trainctl.models.parts import head
from trainctl.utils.errors import InputError


class HeadBiasInit(Algorithm):
    """Starts the output layer's bias at -ln(classes). It takes no arguments.

    Each class's sigmoid then starts near one over the number of classes and not at a half, which spares binary
    cross-entropy a huge first gradient. A softmax is not changed by it.
    """

    rank = 75

    def initialise(self, model: nn.Module, samples: Callable[[int], Iterable[Batch]]) -> None:
        layers = [layer for part in head(model) for layer in part.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        bias = layers[-1].bias if layers else None
        if bias is None or nn.parameter.is_lazy(bias):
            name = type(model).__name__
            raise InputError(f"head_bias_init needs an output layer with a bias that is not lazy, and {name} has none.")
        nn.init.constant_(bias, -math.log(len(bias)))
