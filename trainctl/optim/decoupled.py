"""Optimizers whose weight decay follows the schedule's shape but not the size of the rate (arXiv 1711.05101)."""

from collections.abc import Callable
from typing import Any

import torch

from trainctl.core.schema import Fraction, NonNegative, Positive
from trainctl.runtime.shards import local


class DecoupledSGDW(torch.optim.SGD):
    """SGD that first shrinks each weight by `weight_decay * lr / initial_lr`. The decay never enters the momentum."""

    def __init__(
        self,
        params: Any,
        lr: Positive,
        momentum: Fraction = 0.0,
        dampening: Fraction = 0.0,
        weight_decay: NonNegative = 0.0,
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
                self._shrink(group)
                group["weight_decay"] = 0.0
            super().step()
        finally:
            for group, decay in zip(self.param_groups, decays, strict=True):
                group["weight_decay"] = decay
        return loss

    @torch.no_grad()
    def _shrink(self, group: dict[str, Any]) -> None:
        weights = [local(weight) for weight in group["params"] if weight.grad is not None]
        if weights and group["weight_decay"] and group["initial_lr"]:
            shrink = group["weight_decay"] * group["lr"] / group["initial_lr"]
            # The loss scaler leaves it to a fused optimizer to skip a step that overflowed.
            if (overflowed := getattr(self, "found_inf", None)) is not None:
                shrink = shrink * (overflowed.reshape(()) == 0)
            torch._foreach_mul_(weights, 1 - shrink)
