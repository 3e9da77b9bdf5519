"""Patch whitening as a network's first layer, after Page and Jordan (arXiv 2404.00498)."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.algorithms.batches import require_images_in
from trainctl.algorithms.timing import require_countable
from trainctl.core.batch import Batch
from trainctl.core.duration import Duration
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Positive, PositiveInt
from trainctl.core.state import State
from trainctl.utils.errors import InputError

_MAX_PATCH_VALUES = 4096  # in a patch; the eigenvectors of more take minutes
_CHUNK_VALUES = 2**21  # values of patches held at once


class Whitening(Algorithm):
    """Patch whitening: the first convolution becomes a fixed filter that decorrelates image patches.

    Use it to shorten a run from scratch. Half of the filters are the strongest eigenvectors of the training patches'
    second moments, each divided by `sqrt(eigenvalue + epsilon)`. The other half are their negatives. Paper: arXiv
    2404.00498.

    The layer needs an even number of filters, at most two for each value of a patch. A patch may have up to 4,096
    values. The images are evenly spaced in the training set, or are the first of a stream. Only a new run computes the
    filters, and `load_weights` replaces them.

    Args:
        images: How many training images to take the statistics from.
        epsilon: Added to each eigenvalue. A larger one amplifies the weak directions less.
        bias_duration: How long the layer's bias trains, starting from zero.
    """

    rank = 80  # after identity_init, whose first layer it overwrites

    def __init__(
        self, images: PositiveInt = 5000, epsilon: Positive = 5e-4, bias_duration: Duration | str = "1dur"
    ) -> None:
        self.images = images
        self.epsilon = epsilon
        self.bias_duration = Duration.parse(bias_duration)

    @torch.no_grad()
    def initialise(self, model: nn.Module, samples: Callable[[int], Iterable[Batch]]) -> None:
        name, layer = _first_convolution(model)
        size = layer.weight[0].numel()
        moments = torch.zeros(size, size, dtype=torch.float64)
        count = 0
        for batch in samples(self.images):
            images = require_images_in(batch, "whitening")
            if images.shape[1] != layer.in_channels:
                raise InputError(
                    "whitening needs the model's first convolution to take the images, but they have "
                    f"{images.shape[1]} channels and '{name}' takes {layer.in_channels}."
                )
            height, width = (
                (side - 1) * dilation + 1 for side, dilation in zip(layer.kernel_size, layer.dilation, strict=True)
            )
            if images.shape[2] < height or images.shape[3] < width:
                raise InputError(f"whitening: the images are smaller than the {height}x{width} patches of '{name}'.")
            for part in images.split(max(1, _CHUNK_VALUES // (size * images[0, 0].numel()))):
                patches = F.unfold(part.float(), layer.kernel_size, layer.dilation, 0, layer.stride)
                moments += (patches @ patches.mT).sum(0, dtype=torch.float64)
                count += len(patches) * patches.shape[2]
        if not count:
            raise InputError("The training split is empty.")
        if not moments.isfinite().all():
            raise InputError("whitening found NaN or infinity in the training images.")
        filters = whitening_filters(moments / count, layer.out_channels // 2, self.epsilon)
        # With both signs, the activation that follows loses nothing.
        layer.weight.copy_(torch.cat([filters, -filters]).view(layer.weight.shape))
        if layer.bias is not None:
            layer.bias.zero_()

    def start(self, state: State) -> None:
        require_countable(state, "whitening", bias_duration=self.bias_duration)
        _, self._layer = _first_convolution(state.model)

    def before_step(self, state: State) -> None:
        """Freeze the filters, and the bias after `bias_duration`, for this step only.

        Once both are frozen, the backward pass ends a layer earlier. Between steps the model is as it was.
        """
        parameters = [self._layer.weight]
        if self._layer.bias is not None and state.clock.reached(self.bias_duration):
            parameters.append(self._layer.bias)
        self._frozen_for_step = [parameter for parameter in parameters if parameter.requires_grad]
        for parameter in self._frozen_for_step:
            parameter.requires_grad_(False)

    def after_step(self, state: State) -> None:
        for parameter in self._frozen_for_step:
            parameter.requires_grad_(True)


def whitening_filters(moments: torch.Tensor, count: int, epsilon: float) -> torch.Tensor:
    """Return the `count` strongest eigenvectors as rows, each scaled to give outputs of unit mean square."""
    values, vectors = torch.linalg.eigh(moments)
    values = values.flip(0)[:count]
    rows = vectors.T.flip(0)[:count]
    # LAPACK may return either sign, and ranks on different machines must agree.
    signs = rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()
    return rows * signs / (values.clamp(min=0) + epsilon).sqrt()[:, None]


def _first_convolution(model: nn.Module) -> tuple[str, nn.Conv2d]:
    """Return the model's first `Conv2d` with its name, or raise `InputError` if it cannot be whitened."""
    convolutions = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Conv2d)]
    if not convolutions:
        raise InputError(f"whitening is for a first 2-D convolution, and {type(model).__name__} has none.")
    name, layer = convolutions[0]
    if layer.groups > 1 or nn.parameter.is_lazy(layer.weight) or not isinstance(layer.weight, nn.Parameter):
        raise InputError(f"whitening needs a plain convolution, but '{name}' is grouped, lazy or parametrized.")
    size = layer.weight.shape[1:].numel()
    if size > _MAX_PATCH_VALUES:
        raise InputError(f"whitening takes patches of up to {_MAX_PATCH_VALUES:,} values, and '{name}' sees {size:,}.")
    if layer.out_channels % 2 or layer.out_channels > 2 * size:
        raise InputError(
            f"whitening makes filters in pairs, at most {2 * size} from patches of {size} values, "
            f"but '{name}' has {layer.out_channels}. Change that layer's width, or use model=airbench."
        )
    return name, layer
