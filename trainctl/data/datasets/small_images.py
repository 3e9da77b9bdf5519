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
from trainctl.data.image.effects import Effects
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
    """The base of published image sets that are held in memory. A subclass defines `read`, `mean` and `std`.

    It validates on the official test split, as is the custom, unless `val_fraction` holds out training images.
    The test split picks no checkpoint: the run's score and weights are then those of its last step.

    Args:
        image_size: The side that images are resized to. None is the pretrained model's, or else the stored size.
        augment: An `Augment`, true for its crop and flip, or a function of one uint8 image of shape
            (channels, height, width).
        val_fraction: The fraction of the training images to hold out for validation.
        split_seed: The seed that chooses the hold-out.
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
        self.image_size = image_size
        self.val_fraction = val_fraction
        self.augment = augment if isinstance(augment, Augment) else Augment(crop=augment is True, flip=augment is True)
        self._user_transform = augment if callable(augment) else None

    def read(self) -> tuple[LabelledPixels, LabelledPixels, list[str]]:
        """Read the published files.

        Returns:
            The training split, the test split and the class names. A split is its uint8 images, of shape
            (count, height, width, channels), and their class indices, of shape (count,).
        """
        raise NotImplementedError

    def setup(self, seed: int, trained: DataInfo | None = None) -> None:
        train, test, classes = self.read()
        train_images, train_labels = train
        splits = {"train": train, "val": test}
        self._held_indices = np.zeros(0, dtype=np.int64)
        if self.val_fraction:
            if self.split_by == "position":
                held = positional_splits.hold_out(train_labels, self.val_fraction, seed)
            else:
                held = hold_out_by_class(hash_rows(train_images), train_labels, self.val_fraction, self.split_seed)
            self._held_indices = np.flatnonzero(held)
            log.info(f"Holding out {held.sum():,} of the {len(held):,} training images for validation.")
            splits = {
                "train": (train_images[~held], train_labels[~held]),
                "val": (train_images[held], train_labels[held]),
                "test": test,
            }
        self._labels = {name: labels for name, (_, labels) in splits.items()}
        self._trained = trained is not None
        self.datasets = {name: self._dataset(name, *split) for name, split in splits.items()}

        if trained and trained.classes != classes:
            raise InputError(f"The model was trained on other classes than {type(self).__name__} has.")
        saved_info = trained or self.resumed
        digest = hashlib.sha256(train_labels.tobytes())
        digest.update(train_images[:: max(1, len(train_images) // 256)].tobytes())
        self.info = DataInfo(
            classes=classes,
            num_classes=len(classes),
            in_channels=train_images.shape[3],
            preprocessing=saved_info.preprocessing if saved_info else self._default_preprocessing(train_images),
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

    def training_classes(self) -> np.ndarray:
        return self._labels["train"]

    def holdout_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each held-out image, whose `input` is its index in the published training split."""
        classes = self.info.classes or []
        for index, label in zip(self._held_indices.tolist(), self._labels["val"].tolist(), strict=False):
            yield {"input": index, "label": classes[label]}

    def report(self) -> list[str]:
        return class_counts(self.info.classes or [], self._labels)

    def _default_preprocessing(self, images: np.ndarray) -> dict[str, Any]:
        _, height, width, channels = images.shape
        return {
            "type": "image",
            "channels": channels,
            "size": [self.image_size] * 2 if self.image_size else [height, width],
            "mean": list(self.mean),
            "std": list(self.std),
            "pixel_ranges": {},
            "stored_size": [height, width],
        }

    def _use(self, preprocessing: dict[str, Any]) -> None:
        """Make every batch go through this preprocessing."""
        self.info.preprocessing = preprocessing
        self.info.input_shape = [preprocessing["channels"], *preprocessing["size"]]
        self._preprocessor = ImagePreprocessor(preprocessing)

    def _dataset(self, name: str, images: np.ndarray, labels: np.ndarray) -> Dataset[Any]:
        pixels = torch.from_numpy(np.require(images.transpose(0, 3, 1, 2), requirements=["C", "W"]))
        dataset = TensorDataset(pixels, torch.tensor(labels, dtype=torch.int64))
        if name == "train" and self._user_transform:
            return _Transformed(dataset, self._user_transform)
        if name == "train" and self.augment.has_effects and not self._trained:
            return _Transformed(dataset, Effects(self.augment, self.mean).channels_first)
        return dataset


def _fingerprint(split: str, images: np.ndarray, labels: np.ndarray) -> str:
    return split_fingerprint(split, combine(hash_rows(images), labels))


class _Transformed(Dataset[Any]):
    """A dataset that applies a transform to one uint8 image at a time, so each is augmented independently."""

    def __init__(self, dataset: TensorDataset, transform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._dataset = dataset
        self._transform = transform

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, label = self._dataset[index]
        return self._transform(image.clone()), label
