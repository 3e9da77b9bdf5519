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
from trainctl.loading.signatures import augments
from trainctl.loading.streams import Stream, is_stream, size_of
from trainctl.utils.calling import Deferred
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.messages import log


class TorchDataset(DataModule):
    """A data module around the user's own torch datasets.

    Args:
        train: The training dataset, or a `_target_` that builds it.
        val: A validation dataset, or several by name.
        test: A test dataset, or several by name.
        classes: The class names. None takes the dataset's `.classes`, or else the width of the model's logits.
        val_fraction: The fraction of the training samples to hold out for validation, in place of `val`.
        label_type: The kind of label, which the task sets. None infers it from the labels.
        split_seed: The seed that chooses the hold-out.
        collate: A function that joins a list of samples into a batch. None stacks them.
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
        self._sources = {"train": train, **named_splits(val, test)}
        if val is not None and val_fraction:
            raise InputError("'data.val_fraction' holds out a validation set, but 'data.val' names one. Remove one.")
        self._classes = classes
        self._val_fraction = val_fraction
        self._label_type = label_type

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        sources = self._sources.items()
        self.datasets = {name: _build_dataset(name, source) for name, source in sources if source is not None}
        if not self.datasets:
            raise InputError("'data.train' needs the _target_ of a torch Dataset.")
        if self.evaluates_train:
            self._lend_evaluation_transform()
        split, first = next(iter(self.datasets.items()))
        trained_classes = trained.classes if trained else None
        classes = _as_strings(self._classes or trained_classes or _attribute(first, "classes"))
        for name, dataset in self.datasets.items():
            dataset_classes = _attribute(dataset, "classes")
            if dataset_classes is not None and not self._classes and _as_strings(dataset_classes) != classes:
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
        self._class_index = {name: index for index, name in enumerate(classes or ())}
        batch = self._example_batch(first, seed)
        self.info.preprocessing = {"type": "tensor"}
        if isinstance(batch, list | tuple) and isinstance(batch[0], torch.Tensor):
            inputs = batch[0]
            self.info.input_shape = list(inputs.shape[1:])
            self.info.in_channels = inputs.shape[1] if inputs.ndim > 2 else None
            self.info.preprocessing["dtype"] = str(inputs.dtype).removeprefix("torch.")
        if isinstance(batch, list | tuple) and isinstance(batch[-1], torch.Tensor):
            self._describe_labels(self.datasets[split], batch[-1], trained)
        if classes and self._label_type != "number":
            for name, dataset in self.datasets.items():
                _check_labels(name, _known_labels(dataset), len(classes))

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each held-out sample, whose `input` is its index in the dataset."""
        if self._val_fraction:
            for index in self.datasets["val"].indices:
                yield {"input": index}

    def _lend_evaluation_transform(self) -> None:
        """Give a training set that augments the `transform` of a validation or test set of its own class."""
        train: Any = self.datasets.get("train")
        if hasattr(train, "transform") and augments(train):
            others = (other for other in self.datasets.values() if type(other) is type(train) and other is not train)
            train.transform = next(others, train).transform

    def _example_batch(self, dataset: Any, seed: int) -> Any:
        """Return a batch of the dataset's first sample, or None for an empty stream."""
        if not is_stream(dataset):
            return self.collate([disposable(dataset)[0]])
        local_batches = list(Stream(dataset, self.collate, (seed,), 0, 1).first(1, 1, shrink=True))
        return local_batches[0].batch if local_batches else None

    def _hold_out(self, dataset: Any, fraction: float, seed: int) -> np.ndarray:
        """Return a boolean mask of the samples to validate on."""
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
        if labels is not None and labels.shape == (size,):
            _, strata = np.unique(labels, return_inverse=True)
        else:
            strata = np.zeros(size, np.int64)
        held = hold_out(keys, strata, fraction, self._split_seed)
        if not held.any():
            raise InputError("'data.val_fraction' can hold nothing out, since all samples have the same input.")
        return held

    def _describe_labels(self, dataset: Any, example_labels: torch.Tensor, trained: DataInfo | None) -> None:
        """Add the labels' type, width and counts to `info`, as far as that needs no scan of the dataset."""
        info = self.info
        tensors = tensors_of(dataset)
        labels = tensors[-1] if tensors else example_labels
        kind = self._label_type or _infer_label_type(labels)
        if kind:
            info.extra["label_type"] = kind
        if self._label_type == "multi" and (labels.ndim < 2 or ((labels < 0) | (labels > 1)).any()):
            raise InputError("task=multilabel needs each label to be a vector with a 0 or a 1 for each class.")
        self._label_width = labels.shape[1] if labels.ndim > 1 else 1
        if self._label_type in ("multi", "number"):
            info.num_classes = self._label_width
        if trained:
            info.extra = trained.extra
        elif kind == "multi" and tensors and labels.ndim == 2:
            info.extra |= {"class_counts": labels.sum(0).tolist(), "counted_samples": len(labels)}
        elif kind in (None, "single"):
            known = _known_labels(dataset)
            if known is not None and known.max() < len(known):
                info.extra["class_counts"] = np.bincount(known[known >= 0], minlength=info.num_classes or 0).tolist()

    def count_classes(self) -> int | None:
        if self.info.extra.get("label_type") in ("multi", "number"):
            return self._label_width
        counts = [int(labels.max()) + 1 for labels in self._scan_labels().values() if len(labels)]
        return max(2, *counts) if counts else None

    def training_classes(self) -> np.ndarray | None:
        """Return the class indices. A dataset that does not list them is read through."""
        if self.info.extra.get("label_type", "single") != "single":
            return None
        return self._labels_of(disposable(self.datasets["train"]))

    def report(self) -> list[str]:
        is_single_label = self.info.extra.get("label_type", "single") == "single"
        labels = self._scan_labels() if is_single_label else {}
        if not labels:
            sizes = {name: "?" if size is None else f"{size:,}" for name, size in self.info.sizes.items()}
            return [f"{name}: {size} samples" for name, size in sizes.items()]
        classes = self.info.classes or [str(index) for index in range(self.count_classes() or 0)]
        for name, values in labels.items():
            _check_labels(name, values, len(classes))
        return class_counts(classes, labels)

    @one_row_per_sample
    def collate(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], tuple | list) and len(samples[0]) == 2:
            samples = [(_as_input(inputs), self._as_label(label)) for inputs, label in samples]
        return super().collate(samples)

    def _as_label(self, label: Any) -> Any:
        """Turn a class name into its index, and return any other label as it is."""
        if not isinstance(label, str) or not self._class_index:
            return label
        if label not in self._class_index:
            hint = suggest(label, self._class_index)
            raise InputError(f"A sample has the label '{label}', which is not a class. {hint}")
        return self._class_index[label]

    def _scan_labels(self) -> dict[str, np.ndarray]:
        """Return the class indices of each split that has them."""
        by_split = {name: self._labels_of(dataset) for name, dataset in disposable(self.datasets).items()}
        return {name: labels for name, labels in by_split.items() if labels is not None}

    def _labels_of(self, dataset: Any) -> np.ndarray | None:
        """Return a dataset's class indices, if it has any. One that does not list them is read through."""
        labels = _known_labels(dataset)
        if labels is None and not is_stream(dataset) and isinstance(dataset[0], tuple | list):
            labels = _as_indices([self._as_label(dataset[index][-1]) for index in range(len(dataset))])
        return labels


def _collate_function(collate: Any) -> Callable[[list[Any]], Any]:
    """Return the function that `data.collate` names.

    A function is called with the samples and the keys beside its `_target_`. A class is built from those keys first.
    """
    if isinstance(collate, partial) and isinstance(collate.func, type):
        collate = collate()
    elif isinstance(collate, partial) and not collate.args and not collate.keywords:
        collate = collate.func  # which may be marked as `one_row_per_sample`
    if not callable(collate):
        raise InputError("'data.collate' needs the _target_ of a function that joins a list of samples into a batch.")
    return collate


def _infer_label_type(labels: torch.Tensor) -> str | None:
    """Return `number` or `multi` if the labels can be neither class indices nor class probabilities."""
    if not labels.is_floating_point() or labels.ndim > 2:
        return None
    rows = labels.reshape(len(labels), -1).float()
    if rows.shape[1] == 1:
        return None if torch.equal(rows, rows.round()) else "number"
    if ((rows == 0) | (rows == 1)).all():
        return "multi" if (rows.sum(1) > 1).any() else None
    return "number" if (rows < 0).any() and not torch.equal(rows, rows.round()) else None


def _build_dataset(split: str, source: Any) -> Any:
    """Build a deferred `_target_` or take a ready object, and refuse what is not a dataset."""
    dataset = source() if isinstance(source, partial) else source
    readable = (
        isinstance(dataset, Dataset | DataLoader) or hasattr(dataset, "__getitem__") or hasattr(dataset, "__iter__")
    )
    if not readable or isinstance(dataset, str | dict):
        raise InputError(f"'data.{split}' needs the _target_ of a torch Dataset, but gave a {type(dataset).__name__}.")
    return dataset


def _attribute(dataset: Any, name: str) -> Any:
    """Return an attribute of the dataset inside any `Subset` or `DataLoader`, or None if it has none."""
    while isinstance(dataset, Subset | DataLoader):
        dataset = dataset.dataset
    return getattr(dataset, name, None)


def _as_strings(names: Any) -> list[str] | None:
    return None if names is None else [str(name) for name in names]


def _as_input(inputs: Any) -> Any:
    """Convert a PIL image to a float32 tensor from 0 to 1, and a float64 array to float32."""
    if isinstance(inputs, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(inputs))).permute(2, 0, 1) / 255
    return inputs.astype(np.float32) if isinstance(inputs, np.ndarray) and inputs.dtype == np.float64 else inputs


def _known_labels(dataset: Any) -> np.ndarray | None:
    """Return the dataset's class indices, if it lists them without a sample being read."""
    if tensors := tensors_of(dataset):
        return _as_indices(tensors[-1]) if len(tensors) > 1 else None
    if hasattr(dataset, "targets") and hasattr(dataset, "target_transform") and dataset.target_transform is None:
        return _as_indices(dataset.targets)  # torchvision's convention
    return None


def _as_indices(labels: Any) -> np.ndarray | None:
    """Return the labels as a flat int64 array, or None if they are not integers."""
    try:
        values = np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
    except ValueError:
        return None
    return values.reshape(-1).astype(np.int64) if values.dtype.kind in "iu" else None


def _check_labels(split: str, labels: np.ndarray | None, num_classes: int) -> None:
    """Refuse a label that is neither a class index nor `IGNORE_INDEX`."""
    if labels is None:
        return
    invalid = labels[(labels >= num_classes) | ((labels < 0) & (labels != IGNORE_INDEX))]
    if len(invalid):
        raise InputError(
            f"The {split} dataset has the label {invalid[0]}, but the {num_classes} classes are numbered from 0."
        )
