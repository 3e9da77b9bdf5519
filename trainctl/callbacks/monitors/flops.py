"""What model FLOPs utilisation (MFU) is made of: the operations that a step needs, and a device's peak rate."""

import re
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry, sdpa_flop_count
from torch.utils.weak import WeakIdKeyDictionary

from trainctl.core.modes import isolated_evaluation
from trainctl.core.state import State

_aten = torch.ops.aten


class _Peak(NamedTuple):
    """A GPU's TFLOP/s for dense matrices, with sums in fp32, from NVIDIA's data sheets."""

    half: float
    tf32: float
    fp32: float


# The first entry whose words are all in the device's name applies.
_PEAKS = {
    "B200": _Peak(2250, 1100, 75),
    "H200 NVL": _Peak(835, 418, 60),
    "H200": _Peak(989, 495, 67),
    "H100 NVL": _Peak(835, 418, 60),
    "H100 PCIE": _Peak(756, 378, 51),
    "H100": _Peak(989, 495, 67),
    "A100": _Peak(312, 156, 19.5),
    "L40S": _Peak(362, 183, 91.6),
    "L4": _Peak(121, 60, 30.3),
    "A10": _Peak(125, 62.5, 31.2),
    "V100 SXM2": _Peak(125, 15.7, 15.7),
    "V100 PCIE": _Peak(112, 14, 14),
    "T4": _Peak(65, 8.1, 8.1),
}


def known_peak(device_name: str, precision: str, tf32: bool) -> float | None:
    """Return a GPU's peak in FLOP/s at this precision, or None for one that is not listed or is only a MIG slice."""
    words = set(re.split(r"[\s-]+", device_name.upper()))
    peak = next((peak for name, peak in _PEAKS.items() if words.issuperset(name.split())), None)
    if peak is None or "MIG" in words:
        return None
    if precision != "fp32":
        return peak.half * 1e12
    return (peak.tf32 if tf32 else peak.fp32) * 1e12


def example_flops(state: State) -> int:
    """Count the operations of a forward and a backward pass on `state.example`. Every rank must call this.

    Only the forward pass is run, so that no gradient is touched. Recomputed activations do not count.
    """
    task = state.task
    with isolated_evaluation(task, state.device, state.autocast), _Counter() as counter:
        state.ranks.forward(lambda: task.loss(task(state.example), state.example))
    return counter.flops


class _Counter(TorchDispatchMode):
    """Counts products, convolutions and attention, and what the backward pass would add to each."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self._would_need_gradient = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operation = func.overloadpacket
        if "scaled_dot_product" in operation.__name__:
            forward = sdpa_flop_count(args[0].shape, _with_heads_of(args[0], args[1]), _with_heads_of(args[0], args[2]))
            self.flops += forward * (3 if any(map(self._needs_gradient, args[:3])) else 1)
        elif operation in flop_registry:
            forward = flop_registry[operation](*args, **kwargs, out_val=result)
            factors = args[1:3] if operation in (_aten.addmm, _aten.baddbmm) else args[:2]
            self.flops += forward * (1 + sum(map(self._needs_gradient, factors)))  # one more product for each gradient
        if any(map(self._needs_gradient, tree_leaves((args, kwargs)))):
            for output in tree_leaves(result):
                if isinstance(output, torch.Tensor) and output.is_floating_point():
                    self._would_need_gradient[output] = True
        return result

    def _needs_gradient(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and (value.requires_grad or value in self._would_need_gradient)


def _with_heads_of(query: torch.Tensor, other: torch.Tensor) -> tuple[int, ...]:
    """Return the shape of keys or values as if each query head had its own, which costs the same."""
    return (*query.shape[:2], *other.shape[2:])
