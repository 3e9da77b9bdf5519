"""A dataset gives `(input, label)`. trainctl shuffles, batches and resumes it."""

import torch
from torch.utils.data import Dataset

SIDE = 16


class Shapes(Dataset[tuple[torch.Tensor, int]]):
    """Small noisy pictures, generated as they are read. Put the reading of your own files here.

    Args:
        size: The number of pictures.
        seed: Another seed gives other pictures.
        augment: Whether to mirror half of them.
    """

    classes = ("circle", "square", "cross")

    def __init__(self, size: int, seed: int = 0, augment: bool = False) -> None:
        self.size = size
        self.seed = seed
        self.augment = augment

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        """Return an image of shape (1, SIDE, SIDE), and the index of its class."""
        generator = torch.Generator().manual_seed(self.seed * 1_000_003 + index)
        label = index % len(self.classes)
        top, left, radius = torch.rand(3, generator=generator) * 3 + torch.tensor([6, 6, 3])
        down = (torch.arange(SIDE)[:, None] - top).abs()
        across = (torch.arange(SIDE) - left).abs()
        inside = down.maximum(across) < radius
        shape = (down.hypot(across) < radius, inside, inside & (down.minimum(across) < 1))[label]
        image = shape[None] + 0.3 * torch.randn(1, SIDE, SIDE, generator=generator)
        # Use the global RNGs freely: trainctl seeds them for each sample, so a resumed run gets the same numbers.
        if self.augment and torch.rand(()) < 0.5:
            image = image.flip(2)
        return image, label
