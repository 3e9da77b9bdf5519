"""Optimizers whose weight decay follows the schedule's shape but not the size of the rate (arXiv 1711.05101)."""

from collections.abc import Callable
from typing import Any

import torch

from trainctl.core.schema import Fraction, NonNegative, Positive
from trainctl.distributed.shards import local


class DecoupledSGDW(torch.optim.SGD):
    """SGD that first shrinks each weight by `weight_decay * lr / initial_lr`. The decay never enters the momentum.

    Args:
        params: Parameters or parameter groups.
        lr: The peak learning rate.
        momentum: The momentum factor. 0 means none.
        dampening: The dampening of the momentum, as in `torch.optim.SGD`.
        weight_decay: The fraction of each weight removed per step at the peak rate.
        nesterov: Look ahead along the momentum.
        fused: Use torch's fused kernel.
    """

    def __init__(
        self,
        params: Any,
        lr: Positive,
        momentum: Fraction = 0.0,
        dampening: Fraction = 0.0,
        weight_decay: Fraction = 0.0,
        nesterov: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, fused=fused)
        for group in self.param_groups:
            group.setdefault("initial_lr", group["lr"])

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        decays = [group["weight_decay"] for group in self.param_groups]
        try:
            for group in self.param_groups:
                self._decay_weights(group)
                group["weight_decay"] = 0.0
            super().step()
        finally:
            for group, decay in zip(self.param_groups, decays, strict=True):
                group["weight_decay"] = decay
        return loss

    @torch.no_grad()
    def _decay_weights(self, group: dict[str, Any]) -> None:
        weights = [local(weight) for weight in group["params"] if weight.grad is not None]
        if weights and group["weight_decay"] and group["initial_lr"]:
            shrink = group["weight_decay"] * group["lr"] / group["initial_lr"]
            # The loss scaler leaves it to a fused optimizer to skip a step that overflowed.
            overflowed = getattr(self, "found_inf", None)
            if overflowed is not None:
                step_taken = overflowed.reshape(()) == 0  # a mask on the device, which the host never reads
                shrink = shrink * step_taken
            torch._foreach_mul_(weights, 1 - shrink)


class DecoupledAdamW(torch.optim.AdamW):
    """Adam that first shrinks each weight by `weight_decay * lr / initial_lr`.

    Args:
        params: Parameters or parameter groups.
        lr: The peak learning rate.
        betas: The decay of the mean and of the variance.
        eps: Added to the denominator.
        weight_decay: The fraction of each weight removed per step at the peak rate.
        amsgrad: Use the AMSGrad variant.
        fused: Use torch's fused kernel.
    """

    def __init__(
        self,
        params: Any,
        lr: Positive = 1e-3,
        betas: tuple[Fraction, Fraction] = (0.9, 0.95),
        eps: NonNegative = 1e-8,
        weight_decay: Fraction = 1e-5,
        amsgrad: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, fused=fused)
        for group in self.param_groups:
            group.setdefault("initial_lr", group["lr"])

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        # AdamW multiplies its decay by the rate, so dividing by the initial one leaves the schedule's shape.
        decays = [group["weight_decay"] for group in self.param_groups]
        try:
            for group in self.param_groups:
                group["weight_decay"] = group["weight_decay"] / group["initial_lr"] if group["initial_lr"] else 0.0
            return super().step(closure)
        finally:
            for group, decay in zip(self.param_groups, decays, strict=True):
                group["weight_decay"] = decay
