"""Gradient clipping. None of it reads from the device."""

import torch
from torch import nn

from trainctl.core.settings import GradClip
from trainctl.distributed.shards import local, whole

# From the paper on adaptive clipping (arXiv 2102.06171). Without it, a unit that starts at zero could never move.
_MIN_WEIGHT_NORM = 1e-3


@torch.no_grad()
def clip(parameters: list[nn.Parameter], settings: GradClip) -> None:
    """Clip the parameters' gradients in place: by total norm, by value, or by each unit's weight norm."""
    if settings.threshold is None:
        return
    if settings.type == "norm":
        nn.utils.clip_grad_norm_(parameters, settings.threshold)
        return
    pairs = [(weight, weight.grad) for weight in parameters if weight.grad is not None]
    if settings.type == "value" and pairs:
        gradients = [local(gradient) for _, gradient in pairs]
        torch._foreach_clamp_min_(gradients, -settings.threshold)
        torch._foreach_clamp_max_(gradients, settings.threshold)
        return
    for weight, gradient in pairs:
        allowed = _unit_norms(weight).clamp_(min=_MIN_WEIGHT_NORM).mul_(settings.threshold)
        local(gradient).mul_((allowed / _unit_norms(gradient)).clamp_(max=1))


def _unit_norms(tensor: torch.Tensor) -> torch.Tensor:
    """Return the norm of each unit.

    A unit is a row or an output filter, which FSDP keeps on one rank. A vector is one unit, which FSDP splits.
    """
    if tensor.ndim <= 1:
        return torch.linalg.vector_norm(whole(tensor))
    return torch.linalg.vector_norm(local(tensor), dim=tuple(range(1, tensor.ndim)), keepdim=True)
