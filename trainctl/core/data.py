"""The interface between data and the engine."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import default_collate

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo, SplitBy


class DataModule:
    """Datasets by split. Order, sharding, workers and resume are the engine's business.

    The constructor only stores its arguments; files are read in `setup`.
    """

    info: DataInfo
    datasets: dict[str, Any]
    """Set by `setup`. The keys are `train`, and any number that start with `val` or `test`.

    A `TensorDataset` is the fast path: a batch is one index operation, on the device where the tensors fit.
    """
    collate_only_stacks: bool = False
    """An own `collate` turns that fast path off, unless this says that it does nothing more to tensors."""
    resumed: DataInfo | None = None
    """Set before `setup` when a run goes on from a checkpoint: that checkpoint's description of the data."""
    split_by: SplitBy = "content"
    """Set before `setup`: how the run chooses its hold-out."""
    copies: Mapping[str, np.ndarray] = {}
    """By split, whether each sample's input is in the training split too. Splits without any are left out."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "collate" in vars(cls) and "collate_only_stacks" not in vars(cls):  # a base said that of its own
            cls.collate_only_stacks = False

    def prepare(self) -> None:
        """Download or convert. Runs in one process per node, before `setup`."""

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        """Set `datasets` and `info`. To score a checkpoint, `trained` has the classes and preprocessing to keep."""
        raise NotImplementedError

    def count_classes(self) -> int | None:
        """Asked only when the model needs `num_classes` and `info` has none, so it may scan the labels."""
        return None

    def adapt(self, model: nn.Module) -> None:
        """A chance to take over a pretrained model's preprocessing. Runs before any sample is read."""

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        """Join samples into a batch of any form, in a loader worker.

        To split a batch, the engine also calls it on copies of some of the samples.
        """
        return default_collate(samples)

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        """Work on a batch, on the device. `draws` is None when there must be no augmentation."""
        return batch

    def refresh(self, epoch: int) -> None:
        """Change what `datasets["train"]` holds, but not its length. Called again for the same epoch at a resume."""

    def order(self, epoch: int, rng: np.random.Generator) -> Sequence[int] | np.ndarray | None:
        """One's own sampler: the epoch's indices, equally many each epoch, drawn from `rng`. None shuffles."""
        return None

    def holdout_rows(self) -> Iterable[dict[str, Any]]:
        """Describe each sample that was held out of training, for `holdout.csv`. The first column is `input`."""
        return ()

    def report(self) -> list[str]:
        """Scan the data for `trainctl check`: lines to print, or an `InputError` that lists the faults."""
        return []
