"""Test-time augmentation: logits averaged over mirrored and shifted views of an image, as in arXiv 2404.00498."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F

from trainctl.core.errors import InputError

Views = Literal["mirror", "mirror_shift"]


def over_views(views: Views, images: Any, plain: Any, logits: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`plain` is `logits(images)`. The two diagonal shifts by a pixel together count as much as the image itself."""
    if not (isinstance(images, torch.Tensor) and images.ndim == 4):
        raise InputError("'task.tta' needs each input to be one image, [channels, height, width]. Set it to null.")
    if not (isinstance(plain, torch.Tensor) and plain.ndim == 2):
        raise InputError("'task.tta' needs one row of logits per image, since it moves the pixels. Set it to null.")

    def with_mirror(view: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        kept = outputs.to(torch.float32, copy=True)  # a CUDA graph's next replay overwrites its outputs
        return kept + logits(view.flip(3))

    centre = with_mirror(images, plain) / 2
    if views == "mirror":
        return centre
    padded = F.pad(images, (1, 1, 1, 1), mode="reflect")
    shifted = [padded[:, :, :-2, :-2].contiguous(), padded[:, :, 2:, 2:].contiguous()]
    return centre / 2 + sum(with_mirror(view, logits(view)) for view in shifted) / 8
