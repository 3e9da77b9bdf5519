"""Whether a CUDA device can be used, and the switches of its libraries."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from trainctl.utils.errors import InputError

_MIN_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version
_CPU_HINT = "To use the CPU instead, set accelerator=cpu (for predict and serve: --device cpu)."


def require_driver() -> None:
    """Refuse a GPU that the driver lists but CUDA cannot start on. This takes no memory on any GPU."""
    with warnings.catch_warnings(action="ignore"):  # the same cause is raised below
        if torch.cuda.is_available():
            return
        cause = ""
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            cause = f" {_first_sentence(error)}"
    raise InputError(
        f"This machine has a GPU, but torch cannot start CUDA on it.{cause} {_driver_needed()} Update the driver, or "
        f"install a build of torch for an older CUDA. {_CPU_HINT}"
    )


def claim(device: torch.device) -> None:
    """Make a CUDA device the current one, and refuse it if it cannot run a kernel. Other devices need nothing."""
    if device.type != "cuda":
        return
    # cuBLAS is deterministic only with this, and may read it just once, so a later job in this process needs it now.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try_kernel(device)
    torch.cuda.set_device(device)


def try_kernel(device: torch.device) -> None:
    """Refuse a GPU that is too old for this build of torch, or that another process holds."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        raise InputError(f"torch cannot use the GPU {device}. {_explain_failure(device, error)} {_CPU_HINT}") from None


@contextmanager
def library_switches(tf32: bool, benchmark: bool) -> Iterator[None]:
    """Set cuDNN's and cuBLAS's process-wide switches, and put them back afterwards."""
    cudnn = torch.backends.cudnn
    new_switches: list[Any] = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    with ExitStack() as restore:
        restore.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = benchmark
        # Torch has old and new switches for TF32, and raises if an old one is read while they disagree. All are set,
        # so that code which reads any of them keeps working. Setting an old one changes the new ones too.
        for owner in (*new_switches, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            restore.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        cudnn.allow_tf32 = tf32
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        for owner in new_switches:
            owner.fp32_precision = "tf32" if tf32 else "ieee"
        with without_cudnn_attention():
            yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep to the attention kernels that take any length. cuDNN's, the first choice on an H100, is built for each."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def _explain_failure(device: torch.device, error: Exception) -> str:
    cause = _first_sentence(error)
    if "no kernel image" not in cause:
        return f"{cause} {_driver_needed()}" if "driver" in cause else f"{cause} See `nvidia-smi` for what holds it."
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"It has compute capability {major}.{minor} (sm_{major}{minor}), and torch {torch.__version__} has kernels for "
        f"{', '.join(torch.cuda.get_arch_list())} only. No driver changes that: install a build of torch that has it."
    )


def _driver_needed() -> str:
    version = str(torch.version.cuda)
    min_driver = _MIN_DRIVER.get(version.partition(".")[0])
    driver = f"NVIDIA driver {min_driver} or later" if min_driver else "a driver of that version"
    return f"Torch {torch.__version__} is built for CUDA {version}, which needs {driver}."


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].removesuffix(".") + "."
