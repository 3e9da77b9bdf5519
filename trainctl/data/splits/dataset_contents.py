"""Content hashes of a user's own dataset, where they are cheap to compute."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from trainctl.core.data import DataModule
from trainctl.core.draws import address, generators_kept, seed_cpu
from trainctl.data.io.file_hashes import hash_files
from trainctl.data.io.hashing import combine, hash_bytes, hash_rows, mix, split_fingerprint
from trainctl.loading.readers import disposable, tensors_of
from trainctl.loading.signatures import sampled_signature
from trainctl.utils.tree import equal, leaves

_MAX_TENSOR_BYTES = 1 << 30
_MAX_READ_BYTES = 1 << 27
_MAX_READ_SAMPLES = 100_000


def describe_contents(data: DataModule) -> None:
    """Fingerprint each split that has no fingerprint yet, and find copies of training samples in tensor datasets."""
    inputs: dict[str, np.ndarray] = {}
    for split, dataset in data.datasets.items():
        if split in data.info.fingerprints:
            continue
        tensors = _hashable_tensors(dataset.dataset if isinstance(dataset, DataLoader) else dataset)
        if tensors is None:
            data.info.fingerprints[split] = sampled_signature(dataset)
            continue
        columns = [hash_rows(tensor) for tensor in tensors]
        data.info.fingerprints[split] = split_fingerprint(split, combine(*columns))
        if not isinstance(dataset, DataLoader):  # a loader's sampler may take any part of its dataset
            input_columns = columns[:-1] or columns  # the last of several is the target
            inputs[split] = combine(*input_columns)
    if "train" in inputs:
        data.copies = {**data.copies, **find_copies(inputs)}
    data.info.copies = {split: int(copies.sum()) for split, copies in data.copies.items()}


def find_copies(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Find the samples whose input is also in the training split.

    Args:
        inputs: Each split's input hashes, including those of `train`.

    Returns:
        A boolean mask over the samples of each other split that has any copies.
    """
    masks = {split: np.isin(hashes, inputs["train"]) for split, hashes in inputs.items() if split != "train"}
    return {split: mask for split, mask in masks.items() if mask.any()}


def input_hashes(dataset: Any) -> np.ndarray | None:
    """Hash each sample's input. Return None for a dataset that augments, or is too large to read at every start."""
    if isinstance(dataset, Subset):
        parent_hashes = input_hashes(dataset.dataset)
        return None if parent_hashes is None else parent_hashes[np.asarray(dataset.indices)]
    if tensors := tensors_of(dataset):
        return combine(*map(hash_rows, tensors[:-1] or tensors))
    # torchvision's datasets hold their files in `samples`, or their pixels in `data`.
    if any(base.__module__.startswith("torchvision.datasets") for base in type(dataset).__mro__):
        if files := getattr(dataset, "samples", None):
            return hash_files([str(path) for path, _ in files], str(dataset.root))
        if isinstance(getattr(dataset, "data", None), np.ndarray | torch.Tensor):
            return hash_rows(dataset.data)
    with generators_kept():
        return _read_inputs(disposable(dataset))


def index_hashes(count: int) -> np.ndarray:
    """Hash the indices of samples whose contents are unknown. These stay valid while samples are only appended."""
    return mix(np.arange(count, dtype=np.uint64))


def _hashable_tensors(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    """Return a tensor dataset's tensors if they are dense, hold data and are small enough to hash."""
    tensors = tensors_of(dataset)
    if not tensors or any(tensor.layout is not torch.strided or tensor.is_meta for tensor in tensors):
        return None
    return tensors if sum(tensor.nbytes for tensor in tensors) <= _MAX_TENSOR_BYTES else None


def _read_inputs(dataset: Any) -> np.ndarray | None:
    """Hash the inputs by reading every sample. Return None if they are too large, random or of an unknown type."""

    def read(index: int, seed: int) -> list[bytes]:
        seed_cpu(address("input", seed))
        return _input_bytes(dataset[index])

    size = len(dataset)
    if size > _MAX_READ_SAMPLES or size * sum(map(len, read(0, 0))) > _MAX_READ_BYTES:
        return None
    # An input that changes with the seed is augmented.
    if not all(equal(read(index, 0), read(index, 1 + index)) for index in range(min(size, 16))):
        return None
    seed_cpu(address("input"))
    inputs = (_input_bytes(dataset[index]) for index in range(size))
    hashes = np.fromiter((hash_bytes(b"\0".join(parts)) for parts in inputs), np.uint64)
    return hashes if read(0, 0) else None  # it is empty for an input of an unknown type


def _input_bytes(sample: Any) -> list[bytes]:
    """Return the bytes of each part of a sample's input, skipping parts of unknown types."""
    parts = []
    for leaf in leaves(sample[0] if isinstance(sample, tuple | list) else sample):
        if isinstance(leaf, torch.Tensor):
            parts.append(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        elif hasattr(leaf, "tobytes"):  # an array or a PIL image
            parts.append(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            parts.append(ascii(leaf).encode())
    return parts
