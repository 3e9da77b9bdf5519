"""Muon: momentum whose update is orthogonalized, with AdamW or SGD for what is not a matrix (arXiv 2502.16982)."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.optim.sgd import sgd

from trainctl.core.schema import Fraction, NonNegative, PositiveInt
from trainctl.distributed.shards import is_sharded, like, local, whole
from trainctl.optim.functional import adamw_step, gradients_of, local_shards, state_of, use_fused
from trainctl.optim.orthogonalize import batches_of, matrix_shape, orthogonalized


class Muon(torch.optim.Optimizer):
    """Orthogonalized momentum for weight matrices, and a companion optimizer for the other parameters.

    A filter counts as a matrix with a row per output channel. A group with `orthogonalize=False` gets the companion.

    Args:
        params: Parameters or parameter groups.
        lr: The peak learning rate, for both kinds of parameter.
        weight_decay: Each step shrinks the weights by `lr` times this. The SGD companion adds it to the gradient.
        momentum: The momentum of Muon, and of the SGD companion.
        nesterov: Look ahead along the momentum.
        ns_steps: Newton-Schulz iterations per update.
        betas: AdamW's decay of the mean and of the variance.
        eps: Added to AdamW's denominator.
        match_adamw: Scale the update to the typical size of AdamW's, so that one rate and one decay suit both.
        renormalize: Rescale each matrix to rows of mean square norm 1 before each update, as airbench does
            (arXiv 2404.00498).
        companion: The optimizer for what is not a hidden matrix.
    """

    _step_supports_amp_scaling = True  # so that fp16's loss scaler does not wait for the device

    def __init__(
        self,
        params: Any,
        lr: NonNegative = 0.003,
        weight_decay: NonNegative = 0.01,
        momentum: Fraction = 0.95,
        nesterov: bool = True,
        ns_steps: PositiveInt = 5,
        betas: tuple[Fraction, Fraction] = (0.9, 0.95),
        eps: NonNegative = 1e-8,
        match_adamw: bool = True,
        renormalize: bool = False,
        companion: Literal["adamw", "sgd"] = "adamw",
    ) -> None:
        if max(momentum, *betas) >= 1:
            raise ValueError("momentum and betas must be below 1")
        if companion not in ("adamw", "sgd"):
            raise ValueError(f"companion must be adamw or sgd, not {companion}")
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "betas": betas,
            "eps": eps,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "orthogonalize": True,
            "match_adamw": match_adamw,
            "renormalize": renormalize,
            "companion": companion,
        }
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        # fp16's loss scaler sets these two for the call. `overflow` is 1 if the update must be skipped, and else 0.
        scale = getattr(self, "grad_scale", None)
        overflow = getattr(self, "found_inf", None)
        with torch.no_grad():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                if weights and scale is not None:
                    torch._foreach_div_([local(gradient) for gradient in gradients_of(weights)], scale)
                matrices = [weight for weight in weights if group["orthogonalize"] and weight.ndim > 1]
                others = [weight for weight in weights if not group["orthogonalize"] or weight.ndim <= 1]
                for batch in batches_of(matrices):
                    self._muon_step([matrices[index] for index in batch], group, overflow)
                if others and group["companion"] == "sgd":
                    self._sgd_step(others, group, overflow)
                elif others:
                    adamw_step(self, others, group, overflow)
        return loss

    def _muon_step(self, weights: list[torch.Tensor], group: dict[str, Any], overflow: torch.Tensor | None) -> None:
        """Update one batch of matrices. After an overflow the update is masked, so the host never reads the flag."""
        momenta = state_of(self, weights, "momentum_buffer")
        gradients = gradients_of(weights)
        skipped = None if overflow is None else overflow > 0
        if skipped is not None:  # a momentum stays as it is if the gradient equals it
            for gradient, momentum in zip(map(local, gradients), map(local, momenta), strict=True):
                torch.where(skipped, momentum, gradient, out=gradient)
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        directions = torch._foreach_lerp(gradients, momenta, group["momentum"]) if group["nesterov"] else momenta
        updates = orthogonalized([whole(direction) for direction in directions], group["ns_steps"])
        if skipped is not None:
            updates = [update.masked_fill_(skipped, 0) for update in updates]

        self._renormalize_and_decay(weights, group, skipped)
        for weight, update in zip(weights, updates, strict=True):
            rate = group["lr"] * 0.2 * math.sqrt(max(matrix_shape(weight))) if group["match_adamw"] else group["lr"]
            weight.add_(like(weight, update.to(weight.dtype)) if is_sharded(weight) else update, alpha=-rate)

    def _renormalize_and_decay(
        self, weights: list[torch.Tensor], group: dict[str, Any], skipped: torch.Tensor | None
    ) -> None:
        """Renormalize the matrices if the group asks for it, then apply the weight decay."""
        shards = [local(weight) for weight in weights]
        if group["renormalize"]:
            factors = torch._foreach_norm([whole(weight) for weight in weights])
            torch._foreach_clamp_min_(factors, 1e-7)
            torch._foreach_reciprocal_(factors)
            torch._foreach_mul_(factors, [math.sqrt(len(weight)) for weight in weights])
            for weight, factor in zip(shards, factors, strict=True):
                weight.mul_(factor if skipped is None else factor.masked_fill(skipped, 1))
        if group["weight_decay"]:
            kept = 1 - group["lr"] * group["weight_decay"]
            torch._foreach_mul_(shards, kept if skipped is None else torch.where(skipped, 1.0, kept))

    def _sgd_step(self, weights: list[torch.Tensor], group: dict[str, Any], overflow: torch.Tensor | None) -> None:
        momenta = state_of(self, weights, "momentum_buffer")
        sgd(
            local_shards(weights),
            local_shards(gradients_of(weights)),
            local_shards(momenta) if group["momentum"] else [None] * len(weights),  # type: ignore[arg-type]
            fused=use_fused(weights, overflow),
            found_inf=overflow,
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=0.0,
            nesterov=group["nesterov"] and bool(group["momentum"]),
            maximize=False,
        )
