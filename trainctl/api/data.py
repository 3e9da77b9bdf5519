"""From what `Trainer` is given as data to a data module that is set up."""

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
    if isinstance(train, DataModule):
        if val is not None or test is not None or classes is not None:
            raise InputError(
                "A data module brings its own splits and classes. Drop 'eval_data', 'test_data', 'classes'."
            )
        return train
    if train is None and val is None and test is None:
        return None
    val, test = (
        {name: as_dataset(each, key) for name, each in given.items()}
        if isinstance(given, Mapping)
        else as_dataset(given, key)
        for given, key in ((val, "eval_data"), (test, "test_data"))
    )
    return TorchDataset(as_dataset(train, "train_data"), val, test, None if classes is None else list(classes))


def as_dataset(given: Any, key: str) -> Any:
    """A tuple of arrays is columns, with a sample in each row."""
    if isinstance(given, Array):
        given = (given,)
    if isinstance(given, tuple) and given and all(isinstance(column, Array) for column in given):
        if len(sizes := {len(column) for column in given}) > 1:
            raise InputError(f"'{key}' has arrays of different lengths: {', '.join(map(str, sorted(sizes)))}.")
        return TensorDataset(*map(_as_tensor, given))
    readable = isinstance(given, Iterable) or hasattr(given, "__getitem__")
    if given is not None and (not readable or isinstance(given, str | bytes | Mapping | type)):
        raise InputError(
            f"'{key}' must be a Dataset, a DataLoader or a tuple of tensors, not a {type(given).__name__}. "
            "A data module, such as trainctl.data.ImageFolder(root), goes in 'train_data'."
        )
    return given


def set_up(data: DataModule, seed: int, strategy: Strategy, trained: DataInfo | None = None) -> None:
    seed_cpu(seed)
    # Plain datasets say nothing of preprocessing that a data module could keep.
    told = isinstance(data, TorchDataset) or (trained and trained.preprocessing.get("type") != "tensor")
    build.set_up(data, seed, strategy, trained if told else None)
    if not isinstance(data, TorchDataset):
        return
    train = data.datasets.get("train")
    if tensors := tensors_of(train.dataset if isinstance(train, DataLoader) else train):
        # No config says where tensors came from, so a resume can tell them apart only by their contents.
        digest, stride = hashlib.sha256(), max(1, len(tensors[0]) // _FINGERPRINT_ROWS)
        for tensor in tensors:
            digest.update(tensor[::stride].detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        data.info.fingerprint = digest.hexdigest()[:16]
    if trained:
        data.info = replace(trained, sizes=data.info.sizes, classes=data.info.classes)


def loader_batch_size(data: DataModule | None) -> int | None:
    train = getattr(data, "datasets", {}).get("train")
    return getattr(train.batch_sampler, "batch_size", None) if isinstance(train, DataLoader) else None


def refuse_idle_settings(data: DataModule, settings: Settings) -> None:
    """A ready loader makes its own batches, so settings for making them would be ignored."""
    if not isinstance(data.datasets.get("train"), DataLoader):
        return
    idle = [f"loader.{key}" for key, value in vars(settings.loader).items() if value != getattr(Loading(), key)]
    idle += ["batch_schedule"] * bool(settings.batch_schedule)
    idle += ["batch_size"] * (loader_batch_size(data) not in (None, settings.batch_size))
    if idle:
        raise InputError(
            f"'{idle[0]}' would do nothing, since the DataLoader makes the batches. Drop it, or pass loader.dataset."
        )


def refuse_regression(example: Batch) -> None:
    """Cross-entropy would take any floats for probabilities, and learn nonsense without a word."""
    targets = example[1] if isinstance(example, tuple | list) and len(example) == 2 else None
    if not isinstance(targets, torch.Tensor) or not targets.is_floating_point():
        return
    targets = targets.double()
    if targets.ndim == 1 or targets.shape[1] == 1:
        fits = bool((targets == targets.round()).all())
    else:
        fits = bool((targets >= 0).all() and ((targets.sum(1) - 1).abs() < 0.01).all())
    if not fits:
        raise InputError(
            "The targets are neither class numbers nor probabilities. Name a loss, such as loss=torch.nn.MSELoss()."
        )


def _as_tensor(column: Array) -> torch.Tensor:
    if isinstance(column, torch.Tensor):
        return column
    if column.dtype.kind not in "biuf":
        raise InputError(f"An array of {column.dtype} holds no numbers. Number the labels, and name them in 'classes'.")
    return torch.from_numpy(np.require(column, np.float32 if column.dtype == np.float64 else None, ["C", "W"]))
