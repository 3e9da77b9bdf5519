"""Telling whether a dataset has changed from a few of its samples, where reading all of it would take too long.

A signature is a few numbers for each sample. They are compared with a tolerance, since decoding and augmenting may
round differently on another machine.
"""

import math
import zlib
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import DataLoader, IterableDataset

from trainctl.core.batch import one_row_per_sample
from trainctl.core.draws import address, generators_kept, seed_cpu
from trainctl.loading.readers import disposable, one_thread
from trainctl.loading.streams import Stream, is_stream
from trainctl.utils.tree import equal, leaves, map_leaves

_SAMPLES = 24
_STREAM_SAMPLES = 8
_MAX_BYTES = 1 << 25
_TOLERANCE = 0.01


def sampled_signature(dataset: Any) -> list[float] | None:
    """Return the signature of a few samples, read under fixed seeds. None if they vary between reads, or fail."""
    if isinstance(dataset, DataLoader) and not isinstance(dataset.dataset, IterableDataset):
        dataset = dataset.dataset
    read = partial(_read_stream if is_stream(dataset) else _read_dataset, dataset)
    with generators_kept(), one_thread(), suppress(Exception):  # an error is left for training to report
        signature = read(_SAMPLES)
        start = read(2)
        if same_signature(start, signature[: len(start)]):
            return signature
    return None


def augments(dataset: Any) -> bool:
    """Return whether some of a dataset's first samples depend on the random seed. A stream is not asked."""
    if is_stream(dataset):
        return False

    def read(index: int, seed: int) -> Any:
        seed_cpu(address("augments", index, seed))
        return map_leaves(_comparable, disposable(dataset)[index])

    with generators_kept():
        return any(not equal(read(index, 0), read(index, 1)) for index in range(min(_SAMPLES, len(dataset))))


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, Image):
        return np.asarray(leaf)
    return leaf if isinstance(leaf, torch.Tensor | np.ndarray | str | int | float) else None


def same_signature(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and bool(np.allclose(first, second, rtol=0, atol=_TOLERANCE))


def _read_dataset(dataset: Any, count: int) -> list[float]:
    """Return the signature of evenly spaced samples. A smaller `count` gives the first of the same ones."""
    dataset = disposable(dataset)
    indices = np.unique(np.linspace(0, len(dataset) - 1, min(_SAMPLES, len(dataset))).round().astype(int))
    signature = []
    size = 0
    for index in indices[:count].tolist():
        seed_cpu(address("signature", index))
        sample = dataset[index]
        signature += _sample_signature(sample)
        size += sum(getattr(leaf, "nbytes", 0) for leaf in leaves(sample))
        if size > _MAX_BYTES:
            break
    return signature


def _read_stream(source: Any, count: int) -> list[float]:
    for part in (source, getattr(source, "dataset", None)):
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(0)
    stream = Stream(source, one_row_per_sample(lambda samples: samples), ("signature",), 0, 1)
    batches = stream.first(min(count, _STREAM_SAMPLES), 1)
    return [number for local_batch in batches for number in _sample_signature(local_batch.batch)]


def _sample_signature(sample: Any) -> list[float]:
    """Return one number for what must match exactly, such as labels and text, and two for what may be rounded."""
    exact = 0
    direction = 0.0
    scale = 0.0
    for leaf in leaves(sample):
        if isinstance(leaf, str | bytes):
            exact = zlib.crc32(ascii(leaf).encode(), exact)
            continue
        values = _values(leaf)
        if values is None:
            continue
        if values.dtype.kind == "f" or (values.dtype == np.uint8 and values.size > 1):
            values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
            norm = float(np.linalg.norm(values))
            weights = np.sin(np.arange(1, values.size + 1, dtype=np.float64) ** 1.5)
            direction += float(values @ weights) / (norm or 1)
            scale += math.log1p(norm)
        else:
            exact = zlib.crc32(values.astype("<i8").tobytes(), exact)
    return [float(exact), round(direction, 4), round(scale, 4)]


def _values(leaf: Any) -> np.ndarray | None:
    if isinstance(leaf, torch.Tensor):
        leaf = leaf.detach().cpu().to_dense()
        return (leaf.float() if leaf.is_floating_point() else leaf).flatten().numpy()
    if isinstance(leaf, np.ndarray | np.generic | Image | int | float):
        values = np.asarray(leaf).ravel()
        return values if values.dtype.kind in "biuf" else None
    return None
