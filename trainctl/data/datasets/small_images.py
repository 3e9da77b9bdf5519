"""Image sets small enough to live in memory as one uint8 tensor."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from trainctl.core.batch import Batch
from trainctl.core.data import DataModule
from trainctl.core.draws import Draws
from trainctl.core.info import DataInfo
from trainctl.core.schema import Count, PositiveInt
from trainctl.data.image.batch_transforms import Augment, crop_and_flip
from trainctl.data.image.preprocessor import ImagePreprocessor, wanted_by
from trainctl.data.io.hashing import combine, hash_rows, split_fingerprint
from trainctl.data.splits import positional_splits
from trainctl.data.splits.holdout import hold_out_by_class
from trainctl.data.splits.names import ValFraction, class_counts
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

LabelledPixels = tuple[np.ndarray, np.ndarray]  # images (count, height, width, channels) and their class indices
AugmentOption = Augment | bool | Callable[[torch.Tensor], torch.Tensor] | None


class SmallImages(DataModule):
    """Validates on the official test split, as is the custom, unless `val_fraction` holds out training images.

    The test split picks no checkpoint: the run's score and weights are then those of its last step.
    """

    validates_on_test: ClassVar[bool] = True
    """Tells a search that it must set `val_fraction`."""
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __init__(
        self,
        image_size: PositiveInt | None = None,
        augment: AugmentOption = None,
        val_fraction: ValFraction | None = None,
        split_seed: Count = 0,
    ) -> None:
        self.split_seed = split_seed
        self.image_size, self.val_fraction = image_size, val_fraction
        self.augment = augment if isinstance(augment, Augment) else Augment(crop=augment is True, flip=augment is True)
        self.own_transform = augment if callable(augment) else None

    def read(self) -> tuple[LabelledPixels, LabelledPixels, list[str]]:
        """The training split, the test split and the class names."""
        raise NotImplementedError

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        train, test, classes = self.read()
        splits = {"train": train, "val": test}
        self._held = np.zeros(0, dtype=np.int64)
        if self.val_fraction:
            if self.split_by == "position":
                held = positional_splits.hold_out(train[1], self.val_fraction, seed)
            else:
                held = hold_out_by_class(hash_rows(train[0]), train[1], self.val_fraction, self.split_seed)
            self._held = np.flatnonzero(held)
            log.info(f"Holding out {held.sum():,} of the {len(held):,} training images for validation.")
            kept = ~held
            splits = {"train": (train[0][kept], train[1][kept]), "val": (train[0][held], train[1][held]), "test": test}
        self._labels = {name: labels for name, (_, labels) in splits.items()}
        self.datasets = {name: self._dataset(name, *split) for name, split in splits.items()}

        _, height, width, channels = train[0].shape
        size = [self.image_size] * 2 if self.image_size else [height, width]
        preprocessing = {"type": "image", "channels": channels, "size": size, "mean": [*self.mean], "std": [*self.std]}
        preprocessing["pixel_ranges"] = {}
        preprocessing["stored_size"], self._trained = [height, width], trained is not None
        if trained and trained.classes != classes:
            raise InputError(f"The model was trained on other classes than {type(self).__name__} has.")
        digest = hashlib.sha256(train[1].tobytes())
        digest.update(train[0][:: max(1, len(train[0]) // 256)].tobytes())
        self.info = DataInfo(
            classes=classes,
            num_classes=len(classes),
            in_channels=channels,
            preprocessing=known.preprocessing if (known := trained or self.resumed) else preprocessing,
            sizes={name: len(labels) for name, labels in self._labels.items()},
            fingerprint=digest.hexdigest()[:16],
            fingerprints={name: _fingerprint(name, *split) for name, split in splits.items()},
            holds_out=bool(self.val_fraction),
            val_is_test=not self.val_fraction,
            extra={
                "label_type": "single",
                "class_counts": np.bincount(self._labels["train"], minlength=len(classes)).tolist(),
            },
        )
        self._use(self.info.preprocessing)

    def adapt(self, model: nn.Module) -> None:
        if not self._trained and not self.resumed:
            wanted = wanted_by(model, self.info.preprocessing["channels"], keep_size=bool(self.image_size))
            self._use(self.info.preprocessing | {key: wanted[key] for key in ("size", "mean", "std") if key in wanted})

    def transform(self, batch: Batch, draws: Draws | None) -> Batch:
        images, labels = batch
        if draws is not None:
            images = crop_and_flip(images, self.augment, draws)
        return self._preprocessor.to_model(images), labels

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        """An image's `input` is its index in the published training split."""
        classes = self.info.classes or []
        for index, label in zip(self._held.tolist(), self._labels["val"].tolist(), strict=False):
            yield {"input": index, "label": classes[label]}

    def report(self) -> list[str]:
        return class_counts(self.info.classes or [], self._labels)

    def _use(self, preprocessing: dict[str, Any]) -> None:
        self.info.preprocessing = preprocessing
        self.info.input_shape = [preprocessing["channels"], *preprocessing["size"]]
        self._preprocessor = ImagePreprocessor(preprocessing)

    def _dataset(self, name: str, images: np.ndarray, labels: np.ndarray) -> Dataset[Any]:
        pixels = torch.from_numpy(np.require(images.transpose(0, 3, 1, 2), requirements=["C", "W"]))
        dataset = TensorDataset(pixels, torch.tensor(labels, dtype=torch.int64))
        return _Transformed(dataset, self.own_transform) if name == "train" and self.own_transform else dataset


def _fingerprint(split: str, images: np.ndarray, labels: np.ndarray) -> str:
    return split_fingerprint(split, combine(hash_rows(images), labels))


class _Transformed(Dataset[Any]):
    """A user's transform sees one uint8 image at a time, so that each gets its own random draw."""

    def __init__(self, dataset: TensorDataset, transform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._dataset, self._transform = dataset, transform

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, label = self._dataset[index]
        return self._transform(image.clone()), label
