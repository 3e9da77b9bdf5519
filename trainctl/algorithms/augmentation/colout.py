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

LocalBatch = Annotated[float, Range(0, 0.99)]


class ColOut(Algorithm):
    """Deletes random rows and columns of pixels: the same for the whole batch or, without `batch`, each image's own."""

    rank = 350

    def __init__(
        self, p_row: LocalBatch = 0.15, p_col: LocalBatch = 0.15, batch: bool = True, fixed_targets: bool = False
    ) -> None:
        self.fixed_targets = fixed_targets
        self.p_row, self.p_col, self.batch = p_row, p_col, batch

    def start(self, state: State) -> None:
        height, width = self._size(require_images(state, "colout"))
        require_movable(state, "colout", self.fixed_targets)
        smaller = map_pixels(lambda pixels: pixels[..., :height, :width].contiguous(), state.example)
        try_batch(state, smaller, f"colout needs a model that takes {height}x{width} images too")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        images = images_in(batch)
        rows, columns = (
            self._kept(size, count, draws) for size, count in zip(images.shape[2:], self._size(images), strict=True)
        )
        rows, columns = to_device_of(images, rows), to_device_of(images, columns)

        def cut(pixels: torch.Tensor) -> torch.Tensor:
            if self.batch:
                return pixels.index_select(-2, rows).index_select(-1, columns)
            leading = (len(pixels), *[1] * (pixels.ndim - 3))
            shorter = pixels.gather(-2, rows.view(*leading, -1, 1).expand(*pixels.shape[:-2], -1, pixels.shape[-1]))
            return shorter.gather(-1, columns.view(*leading, 1, -1).expand(*shorter.shape[:-1], -1))

        return map_pixels(cut, batch)

    def _size(self, images: torch.Tensor) -> tuple[int, int]:
        height, width = images.shape[2:]
        return max(1, int((1 - self.p_row) * height + 1e-9)), max(1, int((1 - self.p_col) * width + 1e-9))

    def _kept(self, size: int, count: int, draws: Draws) -> torch.Tensor:
        keys = torch.from_numpy(draws.shared.random(size)) if self.batch else draws.uniform(size)
        return keys.argsort(dim=-1, stable=True)[..., :count].sort().values
