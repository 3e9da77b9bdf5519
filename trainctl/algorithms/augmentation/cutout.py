"""CutOut (arXiv 1708.04552)."""

from trainctl.algorithms.augmentation.boxes import draw_span
from trainctl.algorithms.batches import images_in, require_images, with_images
from trainctl.core.batch import Batch
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import Fraction, PositiveInt
from trainctl.core.state import State
from trainctl.utils.errors import InputError


class CutOut(Algorithm):
    """CutOut: squares of the images are set to zero, which after normalisation is the mean colour.

    The squares are set to zero, the mean colour after normalisation, at the same positions in the whole batch. Paper:
    arXiv 1708.04552.

    Args:
        num_holes: Squares per step.
        length: A square's side, as a fraction of the image's shorter side.
        uniform_sampling: Hide pixels at the edge as often as those in the middle.
    """

    rank = 400

    def __init__(self, num_holes: PositiveInt = 1, length: Fraction = 0.5, uniform_sampling: bool = False) -> None:
        self.num_holes = num_holes
        self.length = length
        self.uniform_sampling = uniform_sampling

    def start(self, state: State) -> None:
        height, width = require_images(state, "cutout").shape[2:]
        if self.length and self._side(height, width) < 2:
            raise InputError(
                f"cutout would hide nothing of a {height}x{width} image, since a hole is at least 2 pixels wide. "
                "Raise 'algorithm.cutout.length'."
            )

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        images = images_in(batch).clone()
        side = self._side(*images.shape[2:])
        for _ in range(self.num_holes):
            rows, columns = (draw_span(draws.shared, size, side, self.uniform_sampling) for size in images.shape[2:])
            images[..., rows, columns].zero_()
        return with_images(batch, images)

    def _side(self, height: int, width: int) -> int:
        return int(self.length * min(height, width) + 1e-9)
