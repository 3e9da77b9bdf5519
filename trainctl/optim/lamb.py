"""LAMB: Adam whose step for each tensor is scaled to that tensor's norm (arXiv 1904.00962)."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from trainctl.core.schema import Fraction, NonNegative, Positive
from trainctl.distributed.shards import is_sharded
from trainctl.optim.functional import adamw_step, gradients_of, local_shards


class LAMB(torch.optim.Optimizer):
    """LAMB for large batches, with the update and the defaults of timm's.

    A tensor's direction is Adam's plus `weight_decay` times the tensor. The step along it is `lr` times the tensor's
    norm over the direction's. Under FSDP the norms are those of the whole tensors.

    Args:
        params: Parameters or parameter groups.
        lr: The peak learning rate: the length of a step, as a fraction of the tensor's norm.
        betas: The decay of the mean and of the variance.
        eps: Added to the denominator.
        weight_decay: The tensor's own share in the direction. A group without decay takes Adam's plain step.
        max_grad_norm: First clip all gradients, in place, to this norm over all groups. None is off.
        always_adapt: Scale the steps of groups without decay too.
    """

    _step_supports_amp_scaling = True  # so that fp16's loss scaler does not wait for the device

    def __init__(
        self,
        params: Any,
        lr: NonNegative = 0.001,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        eps: NonNegative = 1e-6,
        weight_decay: NonNegative = 0.01,
        max_grad_norm: Positive | None = 1.0,
        always_adapt: bool = False,
    ) -> None:
        if max(betas) >= 1:
            raise ValueError("betas must be below 1")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "always_adapt": always_adapt,
        }
        super().__init__(params, defaults)
        if any(group["max_grad_norm"] != max_grad_norm for group in self.param_groups):
            raise ValueError("max_grad_norm is taken over all parameters, so a group cannot have its own")

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        # fp16's loss scaler sets these two for the call. `overflow` is 1 if the update must be skipped, and else 0.
        scale = getattr(self, "grad_scale", None)
        overflow = getattr(self, "found_inf", None)
        batches = [(group, weights) for group in self.param_groups for weights in _alike(group["params"])]
        if batches:
            with torch.no_grad():
                self._unscale_and_clip([weights for _, weights in batches], scale)
                for group, weights in batches:
                    self._update(weights, group, overflow)
        return loss

    def _unscale_and_clip(self, batches: list[list[torch.Tensor]], scale: torch.Tensor | None) -> None:
        gradients = [local_shards(gradients_of(weights)) for weights in batches]
        if scale is not None:
            for shards in gradients:
                torch._foreach_div_(shards, scale)
        limit = self.defaults["max_grad_norm"]
        if limit is None:
            return
        norms = [_norms(shards, weights[0]) for shards, weights in zip(gradients, batches, strict=True)]
        excess = (torch.linalg.vector_norm(torch.cat(norms)) / limit).clamp_(min=1)
        for shards in gradients:
            torch._foreach_div_(shards, excess)

    def _update(self, weights: list[torch.Tensor], group: dict[str, Any], overflow: torch.Tensor | None) -> None:
        decay = group["weight_decay"]
        if not decay and not group["always_adapt"]:
            adamw_step(self, weights, group, overflow)
            return
        # Adam moves these, at a rate of 1, from the decay's part of the direction to all of it.
        shards = local_shards(weights)
        directions = [torch.empty_like(shard) for shard in shards]
        torch._foreach_copy_(directions, shards)
        torch._foreach_mul_(directions, -decay)
        adamw_step(self, weights, group | {"lr": 1.0, "weight_decay": 0.0}, overflow, targets=directions)

        weight_norms, direction_norms = _norms(shards + directions, weights[0]).chunk(2)
        has_ratio = (weight_norms > 0) & (direction_norms > 0)
        rates = group["lr"] * torch.where(has_ratio, weight_norms / direction_norms, 1.0)
        if overflow is not None:
            rates = rates.masked_fill(overflow > 0, 0)
        torch._foreach_addcmul_(shards, directions, rates.unbind())


def _alike(parameters: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Split the parameters that have gradients into lists of one type and one way of sharding."""
    batches = defaultdict(list)
    for weight in parameters:
        if weight.grad is not None:
            sharding = (getattr(weight, "device_mesh", None), getattr(weight, "placements", None))
            batches[weight.dtype, sharding].append(weight)
    return list(batches.values())


def _norms(shards: list[torch.Tensor], template: Any) -> torch.Tensor:
    """Return the norm of each whole tensor, given this rank's shards of tensors that are sharded as `template` is."""
    norms = torch.stack(torch._foreach_norm(shards)).float()
    if not is_sharded(template):
        return norms
    squares = norms.square()
    for dimension, placement in enumerate(template.placements):
        if not placement.is_replicate():
            dist.all_reduce(squares, group=template.device_mesh.get_group(dimension))
    return squares.sqrt()
