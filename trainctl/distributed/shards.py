"""Tensors that FSDP has spread over the ranks, handled like plain ones."""

import hashlib

import torch


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")  # by name, since importing DTensor takes a second


def is_sharded_by_rows(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is spread as parameters are: each rank of a replica holds some of its rows."""
    if not is_sharded(tensor):
        return False
    *across_replicas, within_replica = tensor.placements  # type: ignore[attr-defined]
    return within_replica.is_shard(0) and all(placement.is_replicate() for placement in across_replicas)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return the full tensor. A sharded one is all-gathered, so every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard, sharing its memory. A plain tensor is returned as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def like(template: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `values` with the device, memory layout and sharding of `template`.

    The result is a copy, unless both are sharded already: a second copy of a checkpoint's shards may not fit.
    """
    if is_sharded(template) and is_sharded(values):
        return values
    if is_sharded(template):
        from torch.distributed.tensor import distribute_tensor

        mesh = template.device_mesh  # type: ignore[attr-defined]
        placements = template.placements  # type: ignore[attr-defined]
        return distribute_tensor(values.to(template.device, copy=True), mesh, placements, src_data_rank=None)
    return torch.empty_like(template, dtype=values.dtype).copy_(whole(values))


def fingerprint(tensor: torch.Tensor) -> str:
    """Hash about a thousand evenly spaced values, which is enough to tell one pretrained model from another."""
    values = whole(tensor.detach()).reshape(-1)
    sample = values[:: len(values) // 1024 + 1].to("cpu", torch.float32).contiguous()
    return hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:12]
