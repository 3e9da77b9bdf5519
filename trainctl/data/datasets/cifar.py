"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), from the official archives or from class folders."""

import io
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.core.schema import Count, PositiveInt
from trainctl.data.datasets.small_images import AugmentOption, LabelledPixels, SmallImages
from trainctl.data.image.cache import ImageCache, file_stamp
from trainctl.data.image.decode import decode
from trainctl.data.io.cache_folder import cache_folder
from trainctl.data.io.download import download
from trainctl.data.io.folders import scan_classes, split_folders
from trainctl.data.splits.names import ValFraction
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log

_SIDE = 32
_ALLOWED_GLOBALS = {
    "numpy": ("ndarray", "dtype"),
    "numpy._core.multiarray": ("_reconstruct",),
    "numpy._core.numeric": ("_frombuffer",),
    "_codecs": ("encode",),
}


class CIFAR10(SmallImages):
    """CIFAR-10: 50,000 training and 10,000 test images of 32x32 pixels, in 10 classes.

    Args:
        root: The Python or the binary archive, a folder that holds it packed or unpacked, or a folder with `train/`
            and `test/` class folders. By default, a folder in the cache. If it has no data, the archive is downloaded.
        image_size: The side to resize the images to. By default it is 32, unless the model asks for another.
        augment: An `Augment`, True for crops and flips, or a function of one uint8 image (channels, height, width).
        val_fraction: The fraction of the training images to hold out. With None, the test split is used to validate.
        split_seed: The seed that chooses the held-out images.
    """

    mean = (0.4914, 0.4822, 0.4465)
    std = (0.2470, 0.2435, 0.2616)
    _stem = "cifar-10"
    _train_files: tuple[str, ...] = tuple(f"data_batch_{number}" for number in range(1, 6))
    _test_file = "test_batch"
    # In the Python archive:
    _label_key = "labels"
    _meta_file = "batches.meta"
    _names_key = "label_names"
    # In the binary archive:
    _label_bytes = 1
    _names_file = "batches.meta.txt"

    def __init__(
        self,
        root: Path | str | None = None,
        image_size: PositiveInt | None = None,
        augment: AugmentOption = None,
        val_fraction: ValFraction | None = None,
        split_seed: Count = 0,
    ) -> None:
        super().__init__(image_size, augment, val_fraction, split_seed)
        self.root = Path(root) if root else cache_folder(self._stem)

    def prepare(self) -> None:
        """Download the archive if `root` has no data."""
        if not self._source():
            import torchvision

            source = getattr(torchvision.datasets, self._stem.replace("-", "").upper())
            download(
                source.url,
                source.tgz_md5,
                self.root,
                "a folder with the unpacked archive, or with train/ and test/ class folders",
            )

    def read(self) -> tuple[LabelledPixels, LabelledPixels, list[str]]:
        """Return the training split, the test split and the class names."""
        source = self._source()
        if source is None:
            raise InputError(f"'data.root': {self.root} has neither CIFAR's archive nor train/ and test/ folders.")
        if source.is_dir() and not self._has_batches(source):
            return _read_folders(source)
        try:
            files = self._contents(source)
            binary = self._test_file not in files
            train_batches = [self._batch(files, name, binary) for name in self._train_files]
            test = self._batch(files, self._test_file, binary)
            if binary:
                names = files[self._names_file].decode().split()
            else:
                names = _unpickle(files[self._meta_file])[self._names_key]
        except KeyError as error:
            raise InputError(f"{source} is incomplete: it has no {error.args[0]}.") from None
        except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, pickle.UnpicklingError) as error:
            raise InputError(f"{source} is damaged: {error}. Remove it to have it downloaded again.") from None
        images, labels = zip(*train_batches, strict=True)
        return (np.concatenate(images), np.concatenate(labels)), test, list(names)

    def _source(self) -> Path | None:
        """Find the archive, its unpacked folder or the class folders under `root`. Return None if there are none."""
        root = self.root
        if root.is_file():
            return root
        for folder in (root, *sorted(root.glob(f"{self._stem}-*/"))):
            if self._has_batches(folder):
                return folder
        if archives := sorted(root.glob(f"{self._stem}-*.tar*")):
            return archives[0]
        if root.is_dir() and split_folders(root):
            return root
        if nested := [folder for folder in sorted(root.glob("*cifar*/")) if "train" in split_folders(folder)]:
            raise InputError(f"'data.root': {root} has no train/ folder. Did you mean {nested[0]}?")
        return None

    def _has_batches(self, folder: Path) -> bool:
        return any((folder / f"{self._train_files[0]}{suffix}").is_file() for suffix in ("", ".bin"))

    def _contents(self, source: Path) -> dict[str, bytes]:
        """Read the data files of an archive or of its unpacked folder, by name."""
        wanted = {self._meta_file, self._names_file}
        wanted |= {name + suffix for name in (*self._train_files, self._test_file) for suffix in ("", ".bin")}
        if source.is_dir():
            return {name: (source / name).read_bytes() for name in wanted if (source / name).is_file()}
        with tarfile.open(source) as archive:
            members = (member for member in archive if member.isfile() and Path(member.name).name in wanted)
            return {Path(member.name).name: archive.extractfile(member).read() for member in members}  # type: ignore[union-attr]

    def _batch(self, files: dict[str, bytes], name: str, binary: bool) -> LabelledPixels:
        """Parse one batch file into images of shape (count, 32, 32, 3) and their labels."""
        if binary and f"{self._train_files[0]}.bin" in files:
            records = np.frombuffer(files[f"{name}.bin"], np.uint8).reshape(-1, self._label_bytes + 3 * _SIDE * _SIDE)
            pixels = records[:, self._label_bytes :]
            labels = records[:, self._label_bytes - 1]
        else:
            batch = _unpickle(files[name])
            pixels = batch["data"]
            labels = batch[self._label_key]
        return pixels.reshape(-1, 3, _SIDE, _SIDE).transpose(0, 2, 3, 1), np.asarray(labels, dtype=np.int64)


class CIFAR100(CIFAR10):
    """CIFAR-100: 50,000 training and 10,000 test images of 32x32 pixels, in the 100 fine classes.

    Args:
        root: The Python or the binary archive, a folder that holds it packed or unpacked, or a folder with `train/`
            and `test/` class folders. By default, a folder in the cache. If it has no data, the archive is downloaded.
        image_size: The side to resize the images to. By default it is 32, unless the model asks for another.
        augment: An `Augment`, True for crops and flips, or a function of one uint8 image (channels, height, width).
        val_fraction: The fraction of the training images to hold out. With None, the test split is used to validate.
        split_seed: The seed that chooses the held-out images.
    """

    mean = (0.5071, 0.4865, 0.4409)
    std = (0.2673, 0.2564, 0.2762)
    _stem = "cifar-100"
    _train_files = ("train",)
    _test_file = "test"
    _label_key = "fine_labels"
    _meta_file = "meta"
    _names_key = "fine_label_names"
    _label_bytes = 2
    _names_file = "fine_label_names.txt"


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler for the Python archive that builds NumPy arrays and can run nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        current_module = module.replace("numpy.core", "numpy._core")
        if name not in _ALLOWED_GLOBALS.get(current_module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(current_module, name)


def _unpickle(data: bytes) -> dict[str, Any]:
    loaded = _ArrayUnpickler(io.BytesIO(data), encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}


def _read_folders(root: Path) -> tuple[LabelledPixels, LabelledPixels, list[str]]:
    """Decode `train/` and `test/` (or `val/`) class folders, through the image cache."""
    folders = split_folders(root)
    test_folder = folders.get("test") or folders.get("val")
    if "train" not in folders or test_folder is None:
        raise InputError(f"'data.root': {root} needs both a train/ and a test/ folder.")
    train = scan_classes(folders["train"])
    test = scan_classes(test_folder)
    if unknown := sorted(test.keys() - train.keys()):
        raise InputError(f"{test_folder} has classes that {folders['train']} lacks: {abridge(unknown)}.")
    classes = list(train)
    cache = ImageCache("cifar", str(root.resolve()))

    def load(folder: Path, files_by_class: dict[str, list[str]]) -> LabelledPixels:
        paths = [path for files in files_by_class.values() for path in files]

        def decode_all() -> np.ndarray:
            log.info(f"Decoding the {len(paths):,} images of {folder}")
            return np.stack([decode(path, 3, (_SIDE, _SIDE)) for path in paths])

        prefix_length = len(str(folder))
        stamp = [(path[prefix_length:], file_stamp(path)) for path in paths]
        images = cache.get(folder.name, stamp, decode_all)
        class_indices = [classes.index(name) for name in files_by_class]
        class_sizes = [len(files) for files in files_by_class.values()]
        return images, np.repeat(class_indices, class_sizes)

    return load(folders["train"], train), load(test_folder, test), classes
