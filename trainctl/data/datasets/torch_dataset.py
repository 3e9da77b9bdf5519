"""Any torch `Dataset` of `(input, label)`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset

from trainctl.core.batch import one_row_per_sample
from trainctl.core.data import DataModule
from trainctl.core.info import DataInfo
from trainctl.core.schema import Count
from trainctl.core.task import IGNORE_INDEX
from trainctl.data.labelled.labels import LabelType
from trainctl.data.splits.dataset_contents import index_hashes, input_hashes
from trainctl.data.splits.holdout import hold_out
from trainctl.data.splits.names import ValFraction, class_counts, named_splits
from trainctl.data.splits.positional_splits import hold_out_unstratified
from trainctl.loading.readers import disposable, tensors_of
from trainctl.loading.streams import Stream, is_stream, size_of
from trainctl.utils.calling import Deferred
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.messages import log


class TorchDataset(DataModule):
    """Classes come from `classes`, the dataset's `.classes`, or the width of the model's logits.

    `val` and `test` are each a dataset, or several by name. `collate` joins a list of samples into a batch.
    """

    collate_only_stacks = True

    def __init__(
        self,
        train: Deferred,
        val: Deferred = None,
        test: Deferred = None,
        classes: list[str | int] | None = None,
        val_fraction: ValFraction | None = None,
        label_type: LabelType | None = None,
        split_seed: Count = 0,
        collate: Deferred = None,
    ) -> None:
        if collate is not None:
            self.collate = _collate_function(collate)  # type: ignore[method-assign,assignment]
            self.collate_only_stacks = False
        self._split_seed = split_seed
        self._given = {"train": train, **named_splits(val, test)}
        if val is not None and val_fraction:
            raise InputError("'data.val_fraction' holds out a validation set, but 'data.val' names one. Drop either.")
        self._classes, self._val_fraction, self._label_type = classes, val_fraction, label_type

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        self.datasets = {name: _built(name, given) for name, given in self._given.items() if given is not None}
        if not self.datasets:
            raise InputError("'data.train' needs the _target_ of a torch Dataset.")
        split, first = next(iter(self.datasets.items()))
        names = self._classes or (trained and trained.classes) or _attribute(first, "classes")
        classes = None if names is None else [str(name) for name in names]
        for name, dataset in self.datasets.items():
            own = _attribute(dataset, "classes")
            if own is not None and not self._classes and [str(each) for each in own] != classes:
                raise InputError(
                    f"The {name} dataset's .classes differ from the model's, so its labels would be shifted."
                )
        if self._val_fraction:
            held = self._hold_out(first, self._val_fraction, seed)
            self.datasets |= {
                "train": Subset(first, np.flatnonzero(~held).tolist()),
                "val": Subset(first, np.flatnonzero(held).tolist()),
            }
            log.info(f"Holding out {held.sum():,} of the {len(held):,} training samples for validation.")

        sizes = {name: size_of(dataset) for name, dataset in self.datasets.items()}
        if sizes[split] == 0:
            raise InputError(f"The {split} dataset is empty.")
        self.info = DataInfo(classes, len(classes) if classes else None, sizes=sizes, fingerprint=str(sizes[split]))
        self.info.holds_out = bool(self._val_fraction)
        self._index = {name: index for index, name in enumerate(classes or ())}
        if is_stream(first):
            shares = list(Stream(first, self.collate, (seed,), 0, 1).first(1, 1, shrink=True))
            batch = shares[0].batch if shares else None
        else:
            batch = self.collate([disposable(first)[0]])
        self.info.preprocessing = {"type": "tensor"}
        if isinstance(batch, list | tuple) and isinstance(inputs := batch[0], torch.Tensor):
            self.info.input_shape = list(inputs.shape[1:])
            self.info.in_channels = inputs.shape[1] if inputs.ndim > 2 else None
            self.info.preprocessing["dtype"] = str(inputs.dtype).removeprefix("torch.")
        if isinstance(batch, list | tuple) and isinstance(batch[-1], torch.Tensor):
            self._describe_labels(self.datasets[split], batch[-1], trained)
        if classes and self._label_type != "number":
            for name, dataset in self.datasets.items():
                _check_labels(name, _known_labels(dataset), len(classes))

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        """A sample's `input` is its index in the dataset."""
        for index in self.datasets["val"].indices if self._val_fraction else ():
            yield {"input": index}

    def _hold_out(self, dataset: Any, fraction: float, seed: int) -> np.ndarray:
        size = len(dataset)
        if self.split_by == "position":
            return hold_out_unstratified(size, max(1, round(fraction * size)), seed)
        if not size:
            raise InputError("The train dataset is empty.")
        keys = input_hashes(dataset)
        if keys is None:
            log.info("The dataset augments its samples or is too large to hash, so its hold-out is chosen by index.")
            keys = index_hashes(size)
        labels = _known_labels(dataset) if self._label_type in (None, "single") else None
        strata = np.unique(labels, return_inverse=True)[1] if labels is not None and labels.shape == (size,) else None
        held = hold_out(keys, np.zeros(size, np.int64) if strata is None else strata, fraction, self._split_seed)
        if not held.any():
            raise InputError("'data.val_fraction' can hold nothing out, since all samples have the same input.")
        return held

    def _describe_labels(self, dataset: Any, first: torch.Tensor, trained: DataInfo | None) -> None:
        """As far as that needs no pass through the dataset."""
        tensors, info = tensors_of(dataset), self.info
        labels = tensors[-1] if tensors else first
        kind = self._label_type or _evident_type(labels)
        if kind:
            info.extra["label_type"] = kind
        if self._label_type == "multi" and (labels.ndim < 2 or ((labels < 0) | (labels > 1)).any()):
            raise InputError("task=multilabel needs each label to be a vector with a 0 or a 1 for each class.")
        self._width = labels.shape[1] if labels.ndim > 1 else 1
        if self._label_type in ("multi", "number"):
            info.num_classes = self._width
        if trained:
            info.extra = trained.extra
        elif kind == "multi" and tensors and labels.ndim == 2:
            info.extra |= {"class_counts": labels.sum(0).tolist(), "counted_samples": len(labels)}
        elif kind in (None, "single") and (known := _known_labels(dataset)) is not None and known.max() < len(known):
            info.extra["class_counts"] = np.bincount(known[known >= 0], minlength=info.num_classes or 0).tolist()

    def count_classes(self) -> int | None:
        if self.info.extra.get("label_type") in ("multi", "number"):
            return self._width
        found = [labels for labels in self._labels().values() if len(labels)]
        return max(2, *(int(labels.max()) + 1 for labels in found)) if found else None

    def report(self) -> list[str]:
        single = self.info.extra.get("label_type", "single") == "single"
        labels, classes = self._labels() if single else {}, self.info.classes
        if not labels:
            return [f"{name}: {'?' if size is None else f'{size:,}'} samples" for name, size in self.info.sizes.items()]
        classes = classes or [str(index) for index in range(self.count_classes() or 0)]
        for name, values in labels.items():
            _check_labels(name, values, len(classes))
        return class_counts(classes, labels)

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], tuple | list) and len(samples[0]) == 2:
            samples = [(_as_input(inputs), self._as_label(label)) for inputs, label in samples]
        return super().collate(samples)

    def _as_label(self, label: Any) -> Any:
        if not isinstance(label, str) or not self._index:
            return label
        if label not in self._index:
            raise InputError(f"A sample has the label '{label}', which is not a class. {suggest(label, self._index)}")
        return self._index[label]

    def _labels(self) -> dict[str, np.ndarray]:
        """Class indices by split. A dataset that does not list them is read through."""
        found = {}
        for name, dataset in disposable(self.datasets).items():
            labels = _known_labels(dataset)
            if labels is None and not is_stream(dataset) and isinstance(dataset[0], tuple | list):
                labels = _as_indices([self._as_label(dataset[index][-1]) for index in range(len(dataset))])
            if labels is not None:
                found[name] = labels
        return found


def _collate_function(given: Any) -> Callable[[list[Any]], Any]:
    """A function is called with the samples and the keys beside it. A class is built from those keys first."""
    if isinstance(given, partial) and isinstance(given.func, type):
        given = given()
    elif isinstance(given, partial) and not given.args and not given.keywords:
        given = given.func  # which may be marked as `one_row_per_sample`
    if not callable(given):
        raise InputError("'data.collate' needs the _target_ of a function that joins a list of samples into a batch.")
    return given


def _evident_type(labels: torch.Tensor) -> str | None:
    """What labels are if they can be neither class numbers nor class probabilities."""
    if not labels.is_floating_point() or labels.ndim > 2:
        return None
    rows = labels.reshape(len(labels), -1).float()
    if rows.shape[1] == 1:
        return None if torch.equal(rows, rows.round()) else "number"
    if ((rows == 0) | (rows == 1)).all():
        return "multi" if (rows.sum(1) > 1).any() else None
    return "number" if (rows < 0).any() and not torch.equal(rows, rows.round()) else None


def _built(name: str, given: Any) -> Any:
    dataset = given() if isinstance(given, partial) else given
    readable = (
        isinstance(dataset, Dataset | DataLoader) or hasattr(dataset, "__getitem__") or hasattr(dataset, "__iter__")
    )
    if not readable or isinstance(dataset, str | dict):
        raise InputError(f"'data.{name}' needs the _target_ of a torch Dataset, but gave a {type(dataset).__name__}.")
    return dataset


def _attribute(dataset: Any, name: str) -> Any:
    return (
        _attribute(dataset.dataset, name) if isinstance(dataset, Subset | DataLoader) else getattr(dataset, name, None)
    )


def _as_input(inputs: Any) -> Any:
    """What torchvision's datasets and NumPy give, as float32 tensors."""
    if isinstance(inputs, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(inputs))).permute(2, 0, 1) / 255
    return inputs.astype(np.float32) if isinstance(inputs, np.ndarray) and inputs.dtype == np.float64 else inputs


def _known_labels(dataset: Any) -> np.ndarray | None:
    if tensors := tensors_of(dataset):
        return _as_indices(tensors[-1]) if len(tensors) > 1 else None
    if hasattr(dataset, "targets") and hasattr(dataset, "target_transform") and dataset.target_transform is None:
        return _as_indices(dataset.targets)  # torchvision's convention
    return None


def _as_indices(labels: Any) -> np.ndarray | None:
    try:
        values = np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
    except ValueError:
        return None
    return values.reshape(-1).astype(np.int64) if values.dtype.kind in "iu" else None


def _check_labels(split: str, labels: np.ndarray | None, classes: int) -> None:
    if labels is not None and len(strays := labels[(labels >= classes) | ((labels < 0) & (labels != IGNORE_INDEX))]):
        raise InputError(
            f"The {split} dataset has the label {strays[0]}, but the {classes} classes are numbered from 0."
        )
