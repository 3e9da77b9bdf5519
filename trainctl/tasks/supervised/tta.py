"""Test-time augmentation: logits averaged over mirrored and shifted views of an image, as in arXiv 2404.00498."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F

from trainctl.utils.errors import InputError

Views = Literal["mirror", "mirror_shift"]
Logits = Callable[[torch.Tensor], torch.Tensor]


def average_over_views(
    views: Views, images: Any, plain: Any, logits: Logits, below: float | None = None, may_skip: bool = True
) -> torch.Tensor:
    """Average the logits over the views of each image.

    Args:
        views: Which views to take.
        images: The inputs, of shape (batch, channels, height, width).
        plain: `logits(images)`, of shape (batch, classes).
        logits: Runs the model on a batch of images.
        below: If given, an image whose top probability in `plain` is at least this keeps those logits. That depends
            on the image alone, and not on the others in its batch.
        may_skip: Whether forward passes may be skipped. With a sharded model every rank must run the same ones.

    Returns:
        Float32 logits of shape (batch, classes).
    """
    if not (isinstance(images, torch.Tensor) and images.ndim == 4):
        raise InputError("'task.tta' needs each input to be one image, [channels, height, width]. Set it to null.")
    if not (isinstance(plain, torch.Tensor) and plain.ndim == 2):
        raise InputError("'task.tta' needs one row of logits per image, since it moves the pixels. Set it to null.")
    plain = plain.float()
    if below is None:
        return _averaged(views, images, plain, logits)

    confidence = plain.softmax(1).amax(1)
    unsure = confidence < below
    if not may_skip or torch.compiler.is_exporting() or torch.jit.is_tracing():  # a graph cannot leave images out
        return torch.where(unsure[:, None], _averaged(views, images, plain, logits), plain)
    count = int(unsure.sum())
    if not count:
        return plain
    # cuDNN tunes its kernels anew for each batch size, so the count is rounded up to a power of two.
    chosen = confidence.argsort()[: 1 << (count - 1).bit_length()]
    averaged = _averaged(views, images[chosen], plain[chosen], logits)
    return plain.index_copy(0, chosen[:count], averaged[:count])


def _averaged(views: Views, images: torch.Tensor, plain: torch.Tensor, logits: Logits) -> torch.Tensor:
    """Average the logits over all the views. The two one-pixel diagonal shifts together weigh as much as the image."""
    centre = (plain + logits(images.flip(3))) / 2
    if views == "mirror":
        return centre
    padded = F.pad(images, (1, 1, 1, 1), mode="reflect")
    shifted = [padded[:, :, :-2, :-2].contiguous(), padded[:, :, 2:, 2:].contiguous()]
    return centre / 2 + sum(logits(view).float() + logits(view.flip(3)) for view in shifted) / 8
