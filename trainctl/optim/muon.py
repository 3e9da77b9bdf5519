"""Muon: momentum whose update is orthogonalized, with AdamW or SGD for what is not a matrix (arXiv 2502.16982)."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from trainctl.core.schema import Fraction, NonNegative, PositiveInt
from trainctl.runtime.shards import is_sharded, like, local, whole

# Keller Jordan's quintic, which brings every singular value near 1 in five steps.
_A, _B, _C = 3.4445, -4.7750, 2.0315


class Muon(torch.optim.Optimizer):
    """A filter counts as a matrix with a row per output channel. A group with `orthogonalize=False` gets `companion`.

    With `match_adamw` the update is scaled to the typical size of AdamW's, so one rate and one decay suit both.
    `renormalize` gives a matrix rows of mean square norm 1 before each update, as airbench does (arXiv 2404.00498).
    """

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
        own: dict[str, Any] = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps, "orthogonalize": True}
        own |= {"match_adamw": match_adamw, "renormalize": renormalize, "companion": companion}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps, **own})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                others = []
                for weight in group["params"]:
                    if weight.grad is not None and group["orthogonalize"] and weight.ndim > 1:
                        self._muon(weight, weight.grad, group)
                    elif weight.grad is not None:
                        others.append(weight)
                if others:
                    (self._sgd if group["companion"] == "sgd" else self._adamw)(others, group)
        return loss

    def _muon(self, weight: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        matrix = whole(gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum).flatten(1)
        update = orthogonalized(matrix, group["ns_steps"]).to(weight.dtype).reshape(weight.shape)
        rate = group["lr"] * 0.2 * math.sqrt(max(matrix.shape)) if group["match_adamw"] else group["lr"]
        if group["renormalize"]:
            local(weight).mul_(math.sqrt(len(matrix)) / whole(weight).norm().clamp(min=1e-7))
        if group["weight_decay"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(like(weight, update) if is_sharded(weight) else update, alpha=-rate)

    def _sgd(self, weights: list[torch.Tensor], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        sgd(
            weights,
            [weight.grad for weight in weights],  # type: ignore[misc]
            [self.state[weight]["momentum_buffer"] for weight in weights],
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=0.0,
            nesterov=group["nesterov"],
            maximize=False,
        )

    def _adamw(self, weights: list[torch.Tensor], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state |= {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
                state["step"] = torch.zeros((), device="cpu")
        adamw(
            weights,
            [weight.grad for weight in weights],  # type: ignore[misc]
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            has_complex=any(weight.is_complex() for weight in weights),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def orthogonalized(matrix: torch.Tensor, steps: int) -> torch.Tensor:
    """Newton-Schulz iteration. bf16 is precise enough, but faster than fp32 only where the hardware has it."""
    fast = matrix.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if tall else matrix).float()
    wide = (wide / wide.norm().clamp(min=1e-7)).to(torch.bfloat16 if fast else torch.float32)
    for _ in range(steps):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), wide, beta=_A)
    return wide.T if tall else wide
