"""The device of these tests: CUDA, or the CPU where `TRAINCTL_TEST_DEVICE=cpu` tries the tests themselves."""

import os

import pytest
import torch

DEVICE = os.environ.get("TRAINCTL_TEST_DEVICE", "cuda")
ON_DEVICE = [f"accelerator={DEVICE}"]
EXACT = [*ON_DEVICE, "precision=fp32", "tf32=false", "deterministic=true"]

_GPUS = torch.cuda.device_count() if DEVICE == "cuda" and torch.cuda.is_available() else 0
needs_cuda = pytest.mark.skipif(not _GPUS, reason="needs a CUDA device")
needs_device = pytest.mark.skipif(DEVICE == "cuda" and not _GPUS, reason="needs a CUDA device")
needs_two_gpus = pytest.mark.skipif(_GPUS < 2, reason="needs two CUDA devices")
