"""Writing and reading each rank's own shards, with `torch.distributed.checkpoint` and its safetensors storage."""

import json
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

from trainctl.distributed.shards import local
from trainctl.storage import tensors
from trainctl.storage.checkpoint import shard_file_name

_FILE_BYTES = 128 << 20  # about; the library builds each file in memory before it writes it


def write_shards(by_stem: Mapping[str, tensors.Tensors], frozen: Collection[str], folder: Path, rank: int) -> None:
    """Write this rank's shards into `folder`. Every rank must call this.

    Args:
        by_stem: The sharded tensors, by the start of their files' names.
        frozen: The names of tensors to keep in files of their own, which checkpoints can then share.
        folder: A folder that all ranks see.
        rank: This rank.

    Raises:
        OSError: If a file cannot be written.
    """
    for stem, named in by_stem.items():
        writer = dcp.HuggingFaceStorageWriter(str(folder / stem), _file_numbers(named, frozen), save_distributed=True)
        try:
            dcp.save(_unshared(named), storage_writer=writer)
        except dcp.CheckpointException as error:
            failure, _trace = next(iter(error.failures.values()))
            raise OSError(getattr(failure, "strerror", None) or str(failure)) from error
    for stem in by_stem:
        for path in (folder / stem).glob(f"shard-{rank + 1:05}-*"):  # shard-RANK-model-NUMBER-of-COUNT
            _sort_header(path)
            path.replace(folder / shard_file_name(stem, int(path.name.split("-")[3]), rank))


def read_shards(paths: list[Path], mesh: DeviceMesh) -> tensors.Tensors:
    """Read this rank's rows of the tensors in shard files, which any number of ranks may have written."""
    if not paths:
        return {}
    reader = dcp.HuggingFaceStorageReader(str(paths[0].parent))
    stored = reader.read_metadata().state_dict_metadata
    placements = [dtensor.Replicate()] * (mesh.ndim - 1) + [dtensor.Shard(0)]
    named: tensors.Tensors = {}
    for name in tensors.names_in(paths):
        described = stored[name]
        assert isinstance(described, dcp.TensorStorageMetadata)
        dtype = described.properties.dtype
        named[name] = dtensor.empty(described.size, dtype=dtype, device_mesh=mesh, placements=placements)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # each rank reads by itself on purpose
        dcp.load(named, storage_reader=reader, no_dist=True)
    return named


def _unshared(named: tensors.Tensors) -> tensors.Tensors:
    """Give a tied weight's later names copies of its shard, since safetensors refuses tensors that share memory."""
    seen = set()
    apart = {}
    for name, tensor in named.items():
        address = local(tensor).untyped_storage().data_ptr()
        apart[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return apart


def _file_numbers(named: tensors.Tensors, frozen: Collection[str]) -> dict[str, int]:
    """Deal the tensors out to files, which are numbered from 1. Every rank gets the same numbers."""
    numbers = {}
    number = 0
    for group in ([name for name in named if name in frozen], [name for name in named if name not in frozen]):
        filled = float(_FILE_BYTES)
        for name in group:
            if filled >= _FILE_BYTES:
                number += 1
                filled = 0
            numbers[name] = number
            filled += named[name].numel() * named[name].element_size() / named[name].device_mesh.shape[-1]  # type: ignore[attr-defined]
    return numbers


def _sort_header(path: Path) -> None:
    """Put a file's header in order, so that equal shards give equal bytes. safetensors writes it in any order."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.dumps(json.loads(file.read(length)), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        file.seek(8)
        file.write(header.encode().ljust(length))
