"""Conversion of `Trainer`'s data arguments to a data module, and checks on them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from trainctl.config import build
from trainctl.core.batch import Batch
from trainctl.core.data import DataModule
from trainctl.core.draws import seed_cpu
from trainctl.core.info import DataInfo
from trainctl.core.settings import Loading, Settings
from trainctl.data.datasets.torch_dataset import TorchDataset
from trainctl.distributed.strategy import Strategy
from trainctl.loading.readers import tensors_of
from trainctl.utils.errors import InputError

Array = torch.Tensor | np.ndarray
Data = Dataset[Any] | DataLoader[Any] | Iterable[Any] | tuple[Array, ...]
Splits = Data | Mapping[str, Data]

_FINGERPRINT_ROWS = 256


def as_module(train: Any, val: Any, test: Any, classes: Sequence[str] | None) -> DataModule | None:
    """Return the data arguments as one data module, or None if there is no data."""
    if isinstance(train, DataModule):
        if val is not None or test is not None or classes is not None:
            raise InputError(
                "A data module brings its own splits and classes. Drop 'eval_data', 'test_data', 'classes'."
            )
        return train
    if train is None and val is None and test is None:
        return None
    val = _as_splits(val, "eval_data")
    test = _as_splits(test, "test_data")
    return TorchDataset(as_dataset(train, "train_data"), val, test, None if classes is None else list(classes))


def as_dataset(data: Any, argument: str) -> Any:
    """Check the data that was passed as `argument`, and wrap arrays in a `TensorDataset`.

    A tuple of arrays is read as columns, with a sample in each row.
    """
    if isinstance(data, Array):
        data = (data,)
    if isinstance(data, tuple) and data and all(isinstance(column, Array) for column in data):
        sizes = {len(column) for column in data}
        if len(sizes) > 1:
            raise InputError(f"'{argument}' has arrays of different lengths: {', '.join(map(str, sorted(sizes)))}.")
        return TensorDataset(*map(_as_tensor, data))
    readable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if data is not None and (not readable or isinstance(data, str | bytes | Mapping | type)):
        raise InputError(
            f"'{argument}' must be a Dataset, a DataLoader or a tuple of tensors, not a {type(data).__name__}. "
            "A data module, such as trainctl.data.ImageFolder(root), goes in 'train_data'."
        )
    return data


def set_up(data: DataModule, seed: int, strategy: Strategy, trained: DataInfo | None = None) -> None:
    """Set up a data module, and fingerprint its training data if that is tensors.

    Args:
        data: The data module.
        seed: The run's seed.
        strategy: The ranks that set it up together.
        trained: The description of the training data, when `data` is other data to evaluate on.
    """
    seed_cpu(seed)
    # Training on plain datasets records no preprocessing that a data module could reuse.
    has_preprocessing = trained is not None and trained.preprocessing.get("type") != "tensor"
    reuses_info = isinstance(data, TorchDataset) or has_preprocessing
    build.set_up(data, seed, strategy, trained if reuses_info else None)
    if not isinstance(data, TorchDataset):
        return
    train = data.datasets.get("train")
    if tensors := tensors_of(train.dataset if isinstance(train, DataLoader) else train):
        # No config says where tensors came from, so a resume can tell them apart only by their contents.
        digest = hashlib.sha256()
        stride = max(1, len(tensors[0]) // _FINGERPRINT_ROWS)
        for tensor in tensors:
            digest.update(tensor[::stride].detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        data.info.fingerprint = digest.hexdigest()[:16]
    if trained:
        data.info = replace(trained, sizes=data.info.sizes, classes=data.info.classes)


def loader_batch_size(data: DataModule | None) -> int | None:
    """Return the batch size of the training data if it is a `DataLoader` that has one, else None."""
    train = getattr(data, "datasets", {}).get("train")
    return getattr(train.batch_sampler, "batch_size", None) if isinstance(train, DataLoader) else None


def refuse_ignored_settings(data: DataModule, settings: Settings) -> None:
    """Raise `InputError` for a batching setting that a ready `DataLoader` would ignore, since it makes the batches."""
    if not isinstance(data.datasets.get("train"), DataLoader):
        return
    ignored = [f"loader.{key}" for key, value in vars(settings.loader).items() if value != getattr(Loading(), key)]
    if settings.batch_schedule:
        ignored.append("batch_schedule")
    if loader_batch_size(data) not in (None, settings.batch_size):
        ignored.append("batch_size")
    if ignored:
        raise InputError(
            f"'{ignored[0]}' would do nothing, since the DataLoader makes the batches. Drop it, or pass loader.dataset."
        )


def refuse_regression(example: Batch) -> None:
    """Raise `InputError` if a batch's float targets are neither class indices nor probabilities.

    Cross-entropy would silently treat any floats as probabilities.
    """
    targets = example[1] if isinstance(example, tuple | list) and len(example) == 2 else None
    if not isinstance(targets, torch.Tensor) or not targets.is_floating_point():
        return
    targets = targets.double()
    if targets.ndim == 1 or targets.shape[1] == 1:
        valid = bool((targets == targets.round()).all())
    else:
        valid = bool((targets >= 0).all() and ((targets.sum(1) - 1).abs() < 0.01).all())
    if not valid:
        raise InputError(
            "The targets are neither class numbers nor probabilities. Name a loss, such as loss=torch.nn.MSELoss()."
        )


def _as_splits(data: Any, argument: str) -> Any:
    """Apply `as_dataset` to one split, or to each of a dict of them."""
    if isinstance(data, Mapping):
        return {name: as_dataset(split, argument) for name, split in data.items()}
    return as_dataset(data, argument)


def _as_tensor(column: Array) -> torch.Tensor:
    """Convert a NumPy array to a tensor, with float64 as float32. A tensor is returned as it is."""
    if isinstance(column, torch.Tensor):
        return column
    if column.dtype.kind not in "biuf":
        raise InputError(f"An array of {column.dtype} holds no numbers. Number the labels, and name them in 'classes'.")
    return torch.from_numpy(np.require(column, np.float32 if column.dtype == np.float64 else None, ["C", "W"]))
