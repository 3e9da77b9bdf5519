"""Kaiming initialisation (arXiv 1502.01852), as Composer's ResNet recipes use it."""

from collections.abc import Callable, Iterable
from typing import Literal

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainctl.core.batch import Batch
from trainctl.core.hooks import Algorithm
from trainctl.utils.errors import InputError

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


class KaimingInit(Algorithm):
    """Draws the weights of every convolution and linear layer anew, from Kaiming's normal distribution for ReLU.

    Args:
        mode: `fan_in` keeps the variance of the activations, and `fan_out` that of the gradients.
        uniform_batchnorm: Also draw BatchNorm's gains uniformly from 0 to 1.
    """

    rank = 65  # before the other initialisations, which overwrite a part of it

    def __init__(self, mode: Literal["fan_in", "fan_out"] = "fan_in", uniform_batchnorm: bool = False) -> None:
        self.mode = mode
        self.uniform_batchnorm = uniform_batchnorm

    def initialise(self, model: nn.Module, samples: Callable[[int], Iterable[Batch]]) -> None:
        name = type(model).__name__
        if any(hasattr(part, "preprocessing") or getattr(part, "name_or_path", "") for part in model.modules()):
            raise InputError(
                f"kaiming_init would discard the pretrained weights of {name}. Remove it: '~algorithm.kaiming_init'"
            )
        layers = [module for module in model.modules() if isinstance(module, _LAYERS) and _has_plain_weight(module)]
        if not layers:
            raise InputError(f"kaiming_init needs a convolution or a linear layer, and {name} has none.")
        norms = [module for module in model.modules() if isinstance(module, _BatchNorm) and _has_plain_weight(module)]
        if self.uniform_batchnorm and not norms:
            raise InputError(f"'algorithm.kaiming_init.uniform_batchnorm' is true, but {name} has no BatchNorm layer.")
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, mode=self.mode, nonlinearity="relu")
        if self.uniform_batchnorm:
            for norm in norms:
                nn.init.uniform_(norm.weight)


def _has_plain_weight(layer: nn.Module) -> bool:
    """Return False for a weight that is absent, has no shape yet, or is computed from other parameters."""
    return isinstance(layer.weight, nn.Parameter) and not nn.parameter.is_lazy(layer.weight)
