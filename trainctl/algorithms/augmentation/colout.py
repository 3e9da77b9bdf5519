"""ColOut, from MosaicML."""

from typing import Annotated

import torch

from trainctl.algorithms.augmentation.positions import require_movable
from trainctl.algorithms.batches import images_in, map_pixels, require_images, to_device_of, try_batch
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Range
from trainctl.core.state import State

DropRate = Annotated[float, Range(0, 0.99)]


class ColOut(Algorithm):
    """ColOut: random rows and columns of pixels are deleted from the images and their segmentation masks.

    At the defaults, 32x32 becomes 27x27, which trades a little accuracy for cheaper steps. The model must take images
    of any size. A segmentation mask loses the same rows and columns. The method is MosaicML's.

    Args:
        p_row: The fraction of the rows to delete.
        p_col: The fraction of the columns to delete.
        batch: Delete the same ones in the whole batch. False chooses them for each image.
        fixed_targets: Declares that nothing else in a batch depends on where the pixels are.
    """

    rank = 350

    def __init__(
        self, p_row: DropRate = 0.15, p_col: DropRate = 0.15, batch: bool = True, fixed_targets: bool = False
    ) -> None:
        self.fixed_targets = fixed_targets
        self.p_row = p_row
        self.p_col = p_col
        self.batch = batch

    def start(self, state: State) -> None:
        height, width = self._output_size(require_images(state, "colout"))
        require_movable(state, "colout", self.fixed_targets)
        smaller = map_pixels(lambda pixels: pixels[..., :height, :width].contiguous(), state.example)
        try_batch(state, smaller, f"colout needs a model that takes {height}x{width} images too")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        images = images_in(batch)
        height, width = self._output_size(images)
        rows = to_device_of(images, self._sample_indices(images.shape[2], height, draws))
        columns = to_device_of(images, self._sample_indices(images.shape[3], width, draws))

        def cut(pixels: torch.Tensor) -> torch.Tensor:
            if self.batch:
                return pixels.index_select(-2, rows).index_select(-1, columns)
            leading = (len(pixels), *[1] * (pixels.ndim - 3))
            shorter = pixels.gather(-2, rows.view(*leading, -1, 1).expand(*pixels.shape[:-2], -1, pixels.shape[-1]))
            return shorter.gather(-1, columns.view(*leading, 1, -1).expand(*shorter.shape[:-1], -1))

        return map_pixels(cut, batch)

    def _output_size(self, images: torch.Tensor) -> tuple[int, int]:
        height, width = images.shape[2:]
        return max(1, int((1 - self.p_row) * height + 1e-9)), max(1, int((1 - self.p_col) * width + 1e-9))

    def _sample_indices(self, size: int, count: int, draws: Draws) -> torch.Tensor:
        """Choose `count` of `size` indices in rising order: (count,), or (batch, count) for each image's own."""
        keys = torch.from_numpy(draws.shared.random(size)) if self.batch else draws.uniform(size)
        return keys.argsort(dim=-1, stable=True)[..., :count].sort().values
