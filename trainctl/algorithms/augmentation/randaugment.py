"""RandAugment (arXiv 1909.13719), with the operations and strengths of Composer."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch

from trainctl.algorithms.augmentation import image_operations
from trainctl.algorithms.augmentation.positions import require_movable
from trainctl.algorithms.batches import images_in, is_aligned, require_images, to_device_of, with_images
from trainctl.core.batch import Batch, columns
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Positive, PositiveInt, Range
from trainctl.core.state import State
from trainctl.utils.errors import InputError

WARPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
SAFE = ("autocontrast", "equalize", "posterize", "solarize", *WARPS)
ENHANCEMENTS = ("color", "contrast", "brightness", "sharpness")


class RandAugment(Algorithm):
    """RandAugment: each image gets its own random operations, each at its own random strength.

    Use it for a large model in a long run. It takes grey or RGB images without segmentation masks, and runs after the
    data's own crop and flip. Paper: arXiv 1909.13719.

    The `safe` operations are autocontrast, equalize, posterize, solarize, rotation, shear and translation. `mean` and
    `std` are needed only if the data does not state its normalisation and the pixels are not in [0, 1]. The random
    numbers are generated on the CPU, so images are grouped by operation without reading from the device.

    Args:
        severity: From 0 to 10. Each strength is sampled uniformly up to this.
        depth: Operations per image, sampled with replacement.
        augmentation_set: `safe` has autocontrast, equalize, posterize, solarize and the warps. `original` adds colour,
            contrast, brightness and sharpness with factors from 0.1 to 1.9, and `all` with factors up to `severity`.
        mean: The mean of the normalisation to undo and redo. None takes it from the data.
        std: Its standard deviation. Give both or neither.
        fixed_targets: Declares that nothing else in a batch depends on where the pixels are.
    """

    name = "randaugment"  # in messages
    rank = 200

    def __init__(
        self,
        severity: Annotated[float, Range(0, 10)] = 9,
        depth: PositiveInt = 2,
        augmentation_set: Literal["all", "original", "safe"] = "all",
        mean: float | Sequence[float] | None = None,
        std: Positive | Sequence[Positive] | None = None,
        fixed_targets: bool = False,
    ) -> None:
        if (mean is None) != (std is None):
            raise InputError(f"{self.name}: give both 'mean' and 'std', or neither.")
        self.severity = severity
        self.depth = depth
        self.augmentation_set = augmentation_set
        self.mean = mean
        self.std = std
        self.fixed_targets = fixed_targets
        self._operations = SAFE if augmentation_set == "safe" else SAFE + ENHANCEMENTS

    def start(self, state: State) -> None:
        images = require_images(state, self.name)
        channels = images.shape[1]
        if channels not in (1, 3):
            raise InputError(f"{self.name} needs grey or RGB images, but these have {channels} channels.")
        if len([column for column in columns(state.example) if is_aligned(column, images)]) > 1:
            raise InputError(
                f"{self.name} cannot work with a label for each pixel, which would not move with the image."
            )
        require_movable(state, self.name, self.fixed_targets)
        mean = self.mean
        std = self.std
        if mean is None:
            mean = state.info.preprocessing.get("mean")
            std = state.info.preprocessing.get("std")
        if mean is None or std is None:
            if not images.is_meta and (images.min() < 0 or images.max() > 1):
                raise InputError(
                    f"{self.name} has to undo the images' normalisation, which the data does not state. Set "
                    f"'algorithm.{self.name}.mean' and 'std' to what was applied to pixels in [0, 1]."
                )
            mean = 0.0
            std = 1.0
        self._offset = to_device_of(images, 255 * torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self._scale = to_device_of(images, 255 * torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))
        if {len(self._offset), len(self._scale)} - {1, channels}:
            raise InputError(f"{self.name}: 'mean' and 'std' need one number, or one for each of {channels} channels.")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        images = images_in(batch)
        pixels = (images.float() * self._scale + self._offset).round_().clamp_(0, 255)
        for uniforms in draws.uniform(self.depth, 3).unbind(1):
            pixels = self.augment(pixels, uniforms)
        return with_images(batch, ((pixels - self._offset) / self._scale).to(images.dtype))

    def augment(self, pixels: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
        """Apply one operation to each image.

        Args:
            pixels: (batch, channels, height, width) floats that hold whole numbers from 0 to 255.
            uniforms: (batch, 3) numbers in [0, 1) on the CPU, which choose the operation, its strength and its
                direction.

        Returns:
            The changed images, in the same order and format.
        """
        names = self._operations
        chosen = (uniforms[:, 0] * len(names)).long().clamp_(max=len(names) - 1)
        order = chosen.argsort(stable=True)
        counts = chosen.bincount(minlength=len(names)).tolist()
        pixel_groups = pixels[to_device_of(pixels, order)].split(counts)
        uniform_groups = uniforms[order].split(counts)
        augmented = []
        for name, group, numbers in zip(names, pixel_groups, uniform_groups, strict=True):
            if len(group):
                augmented.append(self._apply(name, group, amount=numbers[:, 1], down=numbers[:, 2] < 0.5))
        return torch.cat(augmented)[to_device_of(pixels, order.argsort())]

    def _apply(self, name: str, pixels: torch.Tensor, amount: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
        level = (0.1 + amount * (self.severity - 0.1)) / 10
        if name in WARPS:
            matrices = _matrices(name, level, torch.where(down, -1.0, 1.0), *pixels.shape[2:])
            return image_operations.warp(pixels, to_device_of(pixels, matrices))
        if name == "posterize":
            strength = 4 - (4 * level).floor()
        elif name == "solarize":
            strength = 256 - (256 * level).floor()
        elif self.augmentation_set == "original":
            strength = 0.1 + 1.8 * level
        else:
            up = (1 + amount * max(0, self.severity - 1)) * (0.75 if name == "brightness" else 1)
            strength = torch.where(down, 1 - amount * 0.09 * self.severity, up)
        return getattr(image_operations, name)(pixels, to_device_of(pixels, strength.view(-1, 1, 1, 1)))


def _matrices(name: str, level: torch.Tensor, sign: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Return a warp's (batch, 2, 3) matrices. A rotation is about the centre, a shear about the top left corner."""
    matrices = torch.eye(2, 3).repeat(len(level), 1, 1)
    axis = 1 if name.endswith("_y") else 0
    if name == "rotate":
        angle = torch.deg2rad(sign * (30 * level).floor())
        cos = angle.cos()
        sin = angle.sin()
        x = width / 2
        y = height / 2
        return torch.stack([cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y], 1).view(-1, 2, 3)
    if name.startswith("shear"):
        matrices[:, axis, 1 - axis] = sign * 0.3 * level
    else:
        matrices[:, axis, 2] = sign * (level * (width, height)[axis] / 3).floor()
    return matrices
