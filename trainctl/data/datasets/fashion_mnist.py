"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence), whole or as the embedded sample."""

import gzip
import lzma
import zlib
from pathlib import Path

import numpy as np

from trainctl.core.schema import Count, PositiveInt
from trainctl.data.datasets.small_images import AugmentOption, LabelledPixels, SmallImages
from trainctl.data.io.cache_folder import cache_folder
from trainctl.data.io.download import download
from trainctl.data.splits.names import ValFraction
from trainctl.utils.errors import InputError

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_FILES = [f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
_OPENERS = {"": open, ".gz": gzip.open, ".xz": lzma.open}


class FashionSample(SmallImages):
    """A sample of Fashion-MNIST that ships with trainctl: 4,000 training and 1,000 test images of 28x28 pixels.

    Args:
        image_size: The side to resize the images to. By default it is 28, unless the model asks for another.
        augment: An `Augment`, True for crops and flips, or a function of one uint8 image (channels, height, width).
        val_fraction: The fraction of the training images to hold out. With None, the test split is used to validate.
        split_seed: The seed that chooses the held-out images.
    """

    mean = (0.2860,)
    std = (0.3530,)
    root = Path(__file__).parents[1] / "fashion_sample"

    def read(self) -> tuple[LabelledPixels, LabelledPixels, list[str]]:
        """Return the training split, the test split and the class names."""
        images, labels, test_images, test_labels = (_read_idx(self._find(name) or self.root / name) for name in _FILES)
        return (images[..., None], labels), (test_images[..., None], test_labels), CLASSES

    def _find(self, name: str) -> Path | None:
        folders = (self.root, self.root / "raw", self.root / "FashionMNIST" / "raw")  # torchvision's layout too
        paths = (folder / f"{name}{suffix}" for folder in folders for suffix in _OPENERS)
        return next((path for path in paths if path.is_file()), None)


class FashionMNIST(FashionSample):
    """Fashion-MNIST: 60,000 training and 10,000 test images of 28x28 pixels, in 10 classes.

    Args:
        root: The folder of the four IDX files, by default in the cache. Those that are missing are downloaded.
        image_size: The side to resize the images to. By default it is 28, unless the model asks for another.
        augment: An `Augment`, True for crops and flips, or a function of one uint8 image (channels, height, width).
        val_fraction: The fraction of the training images to hold out. With None, the test split is used to validate.
        split_seed: The seed that chooses the held-out images.
    """

    def __init__(
        self,
        root: Path | str | None = None,
        image_size: PositiveInt | None = None,
        augment: AugmentOption = None,
        val_fraction: ValFraction | None = None,
        split_seed: Count = 0,
    ) -> None:
        super().__init__(image_size, augment, val_fraction, split_seed)
        self.root = Path(root) if root else cache_folder("fashion_mnist")

    def prepare(self) -> None:
        """Download the files that `root` lacks."""
        for name in _FILES:
            if not self._find(name):
                from torchvision.datasets import FashionMNIST as Source

                url = f"{Source.mirrors[0]}{name}.gz"
                md5 = dict(Source.resources)[f"{name}.gz"]
                download(url, md5, self.root, "a folder that holds the four *-ubyte.gz files")


def _read_idx(path: Path) -> np.ndarray:
    """Read a uint8 array from an IDX file, which may be compressed."""
    try:
        with _OPENERS[path.suffix](path, "rb") as file:  # type: ignore[operator]
            data = file.read()
        if data[:3] != b"\0\0\x08":
            raise ValueError("it does not start like an IDX file of bytes")
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is damaged: {error}. Remove it to have it downloaded again.") from None
