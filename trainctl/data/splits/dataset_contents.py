"""Hashes of the samples of a user's own dataset, as far as they can be had without reading much."""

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

_MOST_TENSOR_BYTES = 1 << 30
_MOST_READ_BYTES = 1 << 27
_MOST_READ_SAMPLES = 100_000


def describe_contents(data: DataModule) -> None:
    """Give a fingerprint to each split that its data module has left without one, and find copies among tensors."""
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
            inputs[split] = combine(*columns[:-1] or columns)
    if "train" in inputs:
        data.copies = {**data.copies, **find_copies(inputs)}
    data.info.copies = {split: int(copies.sum()) for split, copies in data.copies.items()}


def find_copies(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From each split's input hashes, whether each of its samples is in training too. Splits with none are left out."""
    found = {split: np.isin(hashes, inputs["train"]) for split, hashes in inputs.items() if split != "train"}
    return {split: copies for split, copies in found.items() if copies.any()}


def input_hashes(dataset: Any) -> np.ndarray | None:
    """Hash each sample's input. Returns None for a dataset that augments, or is too large to read at every start."""
    if isinstance(dataset, Subset):
        whole = input_hashes(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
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
    """Keys for samples whose contents are not known. They hold while samples are only added at the end."""
    return mix(np.arange(count, dtype=np.uint64))


def _hashable_tensors(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    tensors = tensors_of(dataset)
    if not tensors or any(tensor.layout is not torch.strided or tensor.is_meta for tensor in tensors):
        return None
    return tensors if sum(tensor.nbytes for tensor in tensors) <= _MOST_TENSOR_BYTES else None


def _read_inputs(dataset: Any) -> np.ndarray | None:
    def read(index: int, seed: int) -> list[bytes]:
        seed_cpu(address("input", seed))
        return _input_bytes(dataset[index])

    size = len(dataset)
    if size > _MOST_READ_SAMPLES or size * sum(map(len, read(0, 0))) > _MOST_READ_BYTES:
        return None
    if not all(equal(read(index, 0), read(index, 1 + index)) for index in range(min(size, 16))):
        return None
    seed_cpu(address("input"))
    inputs = (_input_bytes(dataset[index]) for index in range(size))
    hashes = np.fromiter((hash_bytes(b"\0".join(parts)) for parts in inputs), np.uint64)
    return hashes if read(0, 0) else None  # it is empty for an input of an unknown type


def _input_bytes(sample: Any) -> list[bytes]:
    parts = []
    for leaf in leaves(sample[0] if isinstance(sample, tuple | list) else sample):
        if isinstance(leaf, torch.Tensor):
            parts.append(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        elif hasattr(leaf, "tobytes"):  # an array or a PIL image
            parts.append(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            parts.append(ascii(leaf).encode())
    return parts
