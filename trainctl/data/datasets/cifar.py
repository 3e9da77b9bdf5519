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


class CIFAR10(SmallImages):
    """`root` holds the Python or the binary archive, packed or unpacked, or `train/` and `test/` class folders."""

    mean, std = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    _stem = "cifar-10"
    _train_files: tuple[str, ...] = tuple(f"data_batch_{number}" for number in range(1, 6))
    _test_file, _label_key, _label_bytes = "test_batch", "labels", 1
    _meta_file, _names_key, _names_file = "batches.meta", "label_names", "batches.meta.txt"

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
        if (source := self._source()) is None:
            raise InputError(f"'data.root': {self.root} has neither CIFAR's archive nor train/ and test/ folders.")
        if source.is_dir() and not self._has_batches(source):
            return _read_folders(source)
        try:
            files = self._contents(source)
            binary = self._test_file not in files
            parts = [self._batch(files, name, binary) for name in (*self._train_files, self._test_file)]
            names = (
                files[self._names_file].decode().split()
                if binary
                else _unpickle(files[self._meta_file])[self._names_key]
            )
        except KeyError as error:
            raise InputError(f"{source} is incomplete: it has no {error.args[0]}.") from None
        except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, pickle.UnpicklingError) as error:
            raise InputError(f"{source} is damaged: {error}. Remove it to have it downloaded again.") from None
        images, labels = zip(*parts[:-1], strict=True)
        return (np.concatenate(images), np.concatenate(labels)), parts[-1], list(names)

    def _source(self) -> Path | None:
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
        wanted = {self._meta_file, self._names_file}
        wanted |= {name + suffix for name in (*self._train_files, self._test_file) for suffix in ("", ".bin")}
        if source.is_dir():
            return {name: (source / name).read_bytes() for name in wanted if (source / name).is_file()}
        with tarfile.open(source) as archive:
            members = (member for member in archive if member.isfile() and Path(member.name).name in wanted)
            return {Path(member.name).name: archive.extractfile(member).read() for member in members}  # type: ignore[union-attr]

    def _batch(self, files: dict[str, bytes], name: str, binary: bool) -> LabelledPixels:
        if binary and f"{self._train_files[0]}.bin" in files:
            records = np.frombuffer(files[f"{name}.bin"], np.uint8).reshape(-1, self._label_bytes + 3 * _SIDE * _SIDE)
            pixels, labels = records[:, self._label_bytes :], records[:, self._label_bytes - 1]
        else:
            batch = _unpickle(files[name])
            pixels, labels = batch["data"], batch[self._label_key]
        return pixels.reshape(-1, 3, _SIDE, _SIDE).transpose(0, 2, 3, 1), np.asarray(labels, dtype=np.int64)


class CIFAR100(CIFAR10):
    """The 100 fine classes."""

    mean, std = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)
    _stem = "cifar-100"
    _train_files = ("train",)
    _test_file, _label_key, _label_bytes = "test", "fine_labels", 2
    _meta_file, _names_key, _names_file = "meta", "fine_label_names", "fine_label_names.txt"


class _ArraysOnly(pickle.Unpickler):
    """The Python archive is pickled. This builds its arrays and can run nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        place = module.replace("numpy.core", "numpy._core")
        allowed = {"numpy": ("ndarray", "dtype"), "numpy._core.multiarray": ("_reconstruct",), "_codecs": ("encode",)}
        if name not in (allowed | {"numpy._core.numeric": ("_frombuffer",)}).get(place, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(place, name)


def _unpickle(data: bytes) -> dict[str, Any]:
    loaded = _ArraysOnly(io.BytesIO(data), encoding="latin1").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}


def _read_folders(root: Path) -> tuple[LabelledPixels, LabelledPixels, list[str]]:
    folders = split_folders(root)
    held = folders.get("test") or folders.get("val")
    if "train" not in folders or held is None:
        raise InputError(f"'data.root': {root} needs both a train/ and a test/ folder.")
    train, test = scan_classes(folders["train"]), scan_classes(held)
    if unknown := sorted(test.keys() - train.keys()):
        raise InputError(f"{held} has classes that {folders['train']} lacks: {abridge(unknown)}.")
    classes, cache = list(train), ImageCache("cifar", str(root.resolve()))

    def load(folder: Path, files: dict[str, list[str]]) -> LabelledPixels:
        paths, start = [path for each in files.values() for path in each], len(str(folder))

        def decode_all() -> np.ndarray:
            log.info(f"Decoding the {len(paths):,} images of {folder}")
            return np.stack([decode(path, 3, (_SIDE, _SIDE)) for path in paths])

        images = cache.get(folder.name, [(path[start:], file_stamp(path)) for path in paths], decode_all)
        return images, np.repeat([classes.index(name) for name in files], [len(each) for each in files.values()])

    return load(folders["train"], train), load(held, test), classes
