"""The interface between data and the engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from trainctl.core.batch import Batch, one_row_per_sample
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo, SplitBy
from trainctl.core.outputs import Origin


@dataclass(frozen=True)
class KeyRoles:
    """What a data module's config keys mean once a model is trained. A class declares its own in `key_roles`.

    Attributes:
        fixed: They shaped the model or its preprocessing, so `eval` cannot change them.
        training_only: They have no effect on `eval`.
        hold_out: They choose which training samples are held out.
        training_files: The key that names the training data, where `val` and `test` name files in the same way.
        media_folders: Whether only media files in the module's folders are data, so that reports may lie among them.
    """

    fixed: tuple[str, ...] = ()
    training_only: tuple[str, ...] = ()
    hold_out: tuple[str, ...] = ()
    training_files: str | None = None
    media_folders: bool = False

    @staticmethod
    def of(target: Any) -> "KeyRoles":
        """Join what a class and its bases declare, or what a function that makes a data module does."""
        owners = target.__mro__ if isinstance(target, type) else (target, DataModule)
        declared = [vars(owner)["key_roles"] for owner in owners if "key_roles" in getattr(owner, "__dict__", ())]
        joined: dict[str, Any] = {}
        for field in fields(KeyRoles):
            values = [getattr(roles, field.name) for roles in declared]
            if isinstance(field.default, tuple):
                joined[field.name] = tuple(key for keys in values for key in keys)
            else:
                joined[field.name] = next(filter(None, values), field.default)
        return KeyRoles(**joined)


class DataModule:
    """Datasets by split. The engine handles order, sharding, workers and resuming.

    The constructor only stores its arguments; files are read in `setup`.
    """

    info: DataInfo
    """Set by `setup`: the classes, shapes and preprocessing."""
    datasets: dict[str, Any]
    """Set by `setup`. The keys are `train`, and any number that start with `val` or `test`.

    A `TensorDataset` is the fast path: a batch is one index operation, on the device where the tensors fit.
    """
    collate_only_stacks: bool = False
    """An own `collate` turns that fast path off, unless this says that it does nothing more to tensors."""
    resumed: DataInfo | None = None
    """Set before `setup` when a run goes on from a checkpoint: that checkpoint's description of the data."""
    checking: bool = False
    """Set before `setup` by `trainctl check`. Faults may then wait for `require_readable`, which lists them all."""
    evaluates_train: bool = False
    """Set before `setup` when a trained model is to read the training split, which must then be there, unaugmented."""
    split_by: SplitBy = "content"
    """Set before `setup`: how the run chooses its hold-out."""
    copies: Mapping[str, np.ndarray] = {}
    """By split, whether each sample's input is in the training split too. Splits without any are left out."""
    key_roles = KeyRoles(
        fixed=("image_size", "channels", "tokenizer", "max_length"),
        training_only=("augment",),
        hold_out=("val_fraction", "split_seed", "fold", "folds", "group_column", "group_pattern"),
    )
    """These names mean the same in every data module."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Forget what a base class declared about a `collate` that this one replaces."""
        super().__init_subclass__(**options)
        if "collate" in vars(cls) and "collate_only_stacks" not in vars(cls):
            cls.collate_only_stacks = False

    def prepare(self) -> None:
        """Download or convert the data. It runs in one process per node, before `setup`."""

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        """Set `datasets` and `info`. It runs on every rank.

        Args:
            seed: The run's seed. The global generators have just been seeded with it.
            trained: When a checkpoint is evaluated, its description of the data, whose classes and preprocessing
                must be kept.
        """
        raise NotImplementedError

    def count_classes(self) -> int | None:
        """Count the classes, by a scan if need be. It is asked only if the model needs that and `info` lacks it."""
        return None

    def adapt(self, model: nn.Module) -> None:
        """Take over a pretrained model's preprocessing. It runs once the model is built, before any sample is read."""

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Batch:
        """Join samples into a batch, in a loader worker.

        Args:
            samples: Items of a dataset. To split a batch, the engine also passes copies of some of them.

        Returns:
            A batch of any form. The default stacks tensors along a new first dimension.
        """
        return default_collate(samples)

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        """Augment or normalise a batch on the device.

        Args:
            batch: What `collate` made, moved to the device.
            draws: The step's random numbers, or None when there must be no augmentation.

        Returns:
            The batch as the task gets it.
        """
        return batch

    def first_microbatch_size(self, device: torch.device) -> int | None:
        """Return the size at which `microbatch_size=auto` starts. None, the default, starts with the whole batch."""
        return None

    def refresh(self, epoch: int) -> None:
        """Change what `datasets["train"]` holds, but not its length, before an epoch. A resume calls it again.

        Args:
            epoch: The epoch to come, from 0.
        """

    def order(self, epoch: int, rng: np.random.Generator) -> Sequence[int] | np.ndarray | None:
        """Choose the order of an epoch's samples.

        Args:
            epoch: The epoch, from 0.
            rng: The generator to draw from, which follows from the seed and the epoch.

        Returns:
            Indices into the training dataset, equally many each epoch. None, the default, shuffles.
        """
        return None

    def training_classes(self) -> np.ndarray | None:
        """Return each training sample's class, for `loader.balance_classes`.

        Returns:
            Integers of shape (samples,). A sample with several classes has its rarest, and one that is to be left out
            a negative number. None, the default, says that the data has no classes.
        """
        return None

    def describe_sample(self, split: str, index: int) -> dict[str, Any]:
        """Return the columns that tell a sample from the others in `predict --split`. The first is `input`."""
        return {"input": index}

    def origin(self, split: str, index: int) -> Origin | None:
        """Say where a sample's image is, so that `predict --split` can draw on it. The default does not know."""
        return None

    def raw_input(self, split: str, index: int) -> dict[str, Any] | None:
        """Return a sample as the arguments of `Preprocessor.encode`, so that another model can read it in its own way.

        None, the default, says that they are unknown, or that they would lack the sample's augmentation.
        """
        return None

    def holdout_rows(self) -> Iterable[dict[str, Any]]:
        """Describe each sample that was held out of training, for `holdout.csv`. The first column is `input`."""
        return ()

    def report(self) -> list[str]:
        """Scan the data for `trainctl check`, and return lines to print. Raise `InputError` to list faults."""
        return []

    def require_readable(self) -> None:
        """Read every input for `trainctl check`, and raise an `InputError` that lists those that are damaged."""
