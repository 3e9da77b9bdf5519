"""Mixed precision: autocast, and loss scaling for fp16."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from trainctl.runtime.update import update
from trainctl.utils.errors import InputError, RunError

_MIN_SCALE = 2.0**-14  # 30 halvings from the start; below it fp16 has hardly a gradient left
_NO_AUTOCAST = nullcontext()
_DTYPES = {"fp32": None, "amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}


def at_least_float32(outputs: torch.Tensor) -> torch.Tensor:
    """Cast 16-bit outputs to float32 for a loss. CUDA's autocast would leave cross-entropy's softmax in 16 bits."""
    return outputs.float() if outputs.dtype in (torch.float16, torch.bfloat16) else outputs


def _resolved(name: str, device: torch.device) -> str:
    """Return the precision that `auto` or `amp_auto` stands for on the device, and any other as it is."""
    if name not in ("auto", "amp_auto"):
        return name
    if device.type == "cuda":
        return "amp_bf16" if _has_native_bf16(device) else "amp_fp16"
    return "amp_bf16" if name == "amp_auto" and _has_native_bf16(device) else "fp32"


def _has_native_bf16(device: torch.device) -> bool:
    """Return whether the device has instructions for bf16. Where it is emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Only oneDNN's kernels use a CPU's instructions.
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class Precision:
    """The forward pass's autocast context, and the backward pass and optimizer step that go with it."""

    def __init__(self, name: str, device: torch.device) -> None:
        name = _resolved(name, device)
        if name == "amp_bf16" and device.type == "cuda" and not _has_native_bf16(device):
            raise InputError("'precision' is amp_bf16, which this GPU does not support. Use amp_fp16 or auto.")
        self.name = name
        self.dtype = _DTYPES[name]
        self._device = device
        self.scaler = torch.amp.GradScaler(device.type) if name == "amp_fp16" else None
        self._one = torch.ones((), device=device)
        self._overflows = torch.zeros((), dtype=torch.int64, device=device)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self.dtype) if self.dtype else _NO_AUTOCAST

    def backward(self, total: torch.Tensor, divisor: torch.Tensor | float) -> None:
        """Run the backward pass of `total / divisor`. Where it can, it folds the division into the first gradient."""
        if self.scaler:
            self.scaler.scale(total / divisor).backward()
        elif isinstance(divisor, torch.Tensor):
            (total / divisor).backward()
        else:
            total.backward(total.new_full((), 1 / divisor))

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        if self.scaler:
            self.scaler.unscale_(optimizer)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Step the optimizer. An fp16 overflow skips the update and halves the loss scale.

        With a fused optimizer, neither waits for the device.
        """
        if self.scaler is None:
            update(optimizer)
            return
        before = self.scaler.scale(self._one)
        self.scaler.step(optimizer)
        self.scaler.update()
        overflowed = self.scaler.scale(self._one) < before  # a tensor, since a branch would wait for the device
        self._overflows += overflowed

    def overflows(self) -> int:
        """Return the number of updates that fp16 has skipped. This waits for the device."""
        if self.scaler and self.scaler.get_scale() < _MIN_SCALE:
            raise RunError(
                "The gradients are not finite at any loss scale, so fp16 skips every step. Use precision=fp32 with "
                "debug.detect_anomaly=true to find the operation."
            )
        return int(self._overflows) if self.scaler else 0

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "overflows": self.overflows()} if self.scaler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scaler and state:
            self.scaler.load_state_dict(state["scaler"])
            self._overflows.fill_(state["overflows"])
