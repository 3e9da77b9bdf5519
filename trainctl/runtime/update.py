"""Calling an optimizer's `step` without the work that torch does around it for features that are not in use."""

import sys

import torch
from torch.optim import Optimizer

_WRAPPER = "Optimizer.profile_hook_step.<locals>.wrapper"
_TORCH = vars(sys.modules[Optimizer.__module__])


def skip_capture_check(optimizer: Optimizer) -> None:
    """Keep an optimizer on the CPU from asking in each step whether a CUDA graph is being captured.

    With a CUDA build of torch, that question loads the driver's library anew, which takes longer than a small update.
    """
    vars(optimizer)["_accelerator_graph_capture_health_check"] = _do_nothing


def _do_nothing() -> None:
    pass


def update(optimizer: Optimizer) -> None:
    """Call `optimizer.step()`, skipping torch's wrapper where that would do nothing.

    For a small model the wrapper costs as much as the fused update inside it. Whatever looks unfamiliar, as in a newer
    torch, gets the plain call.
    """
    step = type(optimizer).step
    own = vars(optimizer)
    if (
        "step" in own
        or getattr(getattr(step, "__code__", None), "co_qualname", None) != _WRAPPER
        or own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or _TORCH.get("_global_optimizer_pre_hooks", True)
        or _TORCH.get("_global_optimizer_post_hooks", True)
        or torch.autograd._profiler_enabled()
    ):
        optimizer.step()
    else:
        step.__wrapped__(optimizer)  # type: ignore[attr-defined]
