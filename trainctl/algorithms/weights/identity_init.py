"""Partial identity initialisation (arXiv 2404.00498)."""

from collections.abc import Callable, Iterable

from torch import nn

from trainctl.core.batch import Batch
from trainctl.core.hooks import Algorithm
from trainctl.utils.errors import InputError


class IdentityInit(Algorithm):
    """Partial identity initialisation of each ungrouped `Conv2d` larger than 1x1. It takes no arguments.

    In each ungrouped `Conv2d` larger than 1x1, the first filters start by passing on one input channel each. Filters
    beyond the number of inputs stay random. Paper: arXiv 2404.00498.

    Use it for a CNN without skip connections that trains from scratch. It overwrites a model's pretrained filters, but
    not those from `load_weights`.
    """

    rank = 70

    def initialise(self, model: nn.Module, samples: Callable[[int], Iterable[Batch]]) -> None:
        layers = [module for module in model.modules() if isinstance(module, nn.Conv2d) and _is_eligible(module)]
        if not layers:
            name = type(model).__name__
            raise InputError(f"identity_init needs an ungrouped 2-D convolution larger than 1x1, and {name} has none.")
        for layer in layers:
            nn.init.dirac_(layer.weight.detach()[: layer.in_channels])


def _is_eligible(layer: nn.Conv2d) -> bool:
    plain = layer.groups == 1 and isinstance(layer.weight, nn.Parameter) and not nn.parameter.is_lazy(layer.weight)
    return plain and max(layer.kernel_size) > 1
