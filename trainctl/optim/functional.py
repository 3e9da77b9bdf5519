"""Parts of an optimizer's step that work on sharded parameters, and skip an fp16 overflow without reading it."""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from trainctl.distributed.shards import local


def gradients_of(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


def local_shards(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [local(tensor) for tensor in tensors]


def state_of(optimizer: Optimizer, weights: list[torch.Tensor], key: str) -> list[torch.Tensor]:
    """Return each weight's state tensor `key`, which starts as zeros."""
    for weight in weights:
        if key not in optimizer.state[weight]:
            optimizer.state[weight][key] = torch.zeros_like(weight)
    return [optimizer.state[weight][key] for weight in weights]


def use_fused(weights: list[torch.Tensor], overflow: torch.Tensor | None) -> bool | None:
    """Return True to use the fused kernels, or None to leave the choice to torch.

    Only the fused kernels can skip an update without the host reading the overflow flag.
    """
    on_cuda = all(weight.is_cuda and weight.is_floating_point() for weight in weights)
    return True if on_cuda or overflow is not None else None


def adamw_step(
    optimizer: Optimizer,
    weights: list[torch.Tensor],
    settings: dict[str, Any],
    overflow: torch.Tensor | None,
    targets: list[torch.Tensor] | None = None,
) -> None:
    """Take one step of torch's AdamW.

    Args:
        optimizer: The holder of the weights' state.
        weights: Parameters that have gradients.
        settings: `lr`, `betas`, `eps` and `weight_decay`.
        overflow: The loss scaler's flag, which is 1 if nothing may change. None without a scaler.
        targets: Tensors like the weights' local shards, to be moved in their place.
    """
    fused = use_fused(weights, overflow)
    states = [optimizer.state[weight] for weight in weights]
    device = weights[0].device if fused else "cpu"
    for state in states:
        state["step"] = state["step"].to(device) if "step" in state else torch.zeros((), device=device)
    adamw(
        targets or local_shards(weights),
        local_shards(gradients_of(weights)),
        local_shards(state_of(optimizer, weights, "exp_avg")),
        local_shards(state_of(optimizer, weights, "exp_avg_sq")),
        [],
        [state["step"] for state in states],
        fused=fused,
        found_inf=overflow,
        has_complex=any(weight.is_complex() for weight in weights),
        amsgrad=False,
        beta1=settings["betas"][0],
        beta2=settings["betas"][1],
        lr=settings["lr"],
        weight_decay=settings["weight_decay"],
        eps=settings["eps"],
        maximize=False,
    )
