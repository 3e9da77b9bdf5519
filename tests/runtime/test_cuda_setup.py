"""Refusing a GPU that cannot be used, and the switches of CUDA's libraries. The driver's answers are mocked."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.commands import cli, job, refused
from trainctl.distributed import network
from trainctl.distributed.topology import RankInfo
from trainctl.runtime.cuda import claim, library_switches
from trainctl.runtime.device import is_out_of_memory

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver by ..."


@pytest.fixture
def listed_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_an_old_driver_is_named_with_the_one_that_is_needed(listed_gpu, monkeypatch):
    cli("fit", *job(), "max_duration=1ba", "output_dir=run")
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(OLD_DRIVER)))
    for command in ("fit", "fit devices=auto", "find-lr", "eval run accelerator=auto", "predict run x.npy"):
        message = refused(*command.split())
        assert "too old (found version 12020)" in message and "driver 580 or later" in message
        assert "accelerator=cpu" in message and "Traceback" not in message


def test_a_card_without_kernels_is_named(listed_gpu, monkeypatch):
    ones = torch.ones

    def first_kernel(*size, device=None, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCompile with")
        return ones(*size, device=device, **options)

    monkeypatch.setattr(torch, "ones", first_kernel)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    message = refused("fit")
    assert "compute capability 7.0" in message and "sm_75, sm_90" in message and "accelerator=cpu" in message


def test_cublas_is_made_ready_for_determinism_before_its_first_call(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with mock.patch("trainctl.runtime.cuda.try_kernel"), mock.patch("torch.cuda.set_device"):
        claim(torch.device("cuda", 0))
    assert os.environ == {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def test_cudnns_attention_is_off_for_a_job_only():
    with library_switches(tf32=True, benchmark=True):
        assert not torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cuda.flash_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled() and not torch.backends.cudnn.benchmark


TF32 = """
import torch
from torch.backends import cudnn
from trainctl.runtime.cuda import library_switches
matmul = torch.backends.cuda.matmul
precisions = lambda: [each.fp32_precision for each in (matmul, cudnn.conv, cudnn.rnn)]
for users_code in (
    "pass",
    "matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "assert torch.get_float32_matmul_precision() == 'medium'; torch.set_float32_matmul_precision('highest')",
    "matmul.allow_tf32 = False; matmul.fp32_precision = 'tf32'",
    "cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.fp32_precision = 'tf32'",
):
    exec(users_code)
    for tf32 in (True, False):
        before = precisions()
        with library_switches(tf32, False):
            assert precisions() == ["tf32" if tf32 else "ieee"] * 3, users_code
            assert matmul.allow_tf32 == cudnn.allow_tf32 == tf32, users_code
            assert torch.get_float32_matmul_precision() == ("high" if tf32 else "highest"), users_code
        assert precisions() == before, users_code
print("all held")
"""


@pytest.mark.slow
def test_either_of_torchs_tf32_switches_may_have_been_set():
    done = subprocess.run([sys.executable, "-c", TF32], capture_output=True, text=True)
    assert done.stdout == "all held\n", done.stderr


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("FIND was unable to find an engine to execute this computation after trying 6 plans.", True),
        ("GET was unable to find an engine to execute this computation", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_cudnns_words_for_running_out_of_memory(message, expected):
    assert is_out_of_memory(RuntimeError(message)) is expected


def test_gloo_listens_where_the_first_node_is_reached(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    place = RankInfo(torch.device("cpu"), 1, 2, 0, 1, "tcp://127.0.0.1:29500")
    assert network.gloo_interface(place) is None
    addresses = {"lo": "127.0.0.1", "eth0": "192.0.2.7", "ib0": "198.51.100.7"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(network, "_own_address_toward", {"127.0.0.1": "198.51.100.7"}.get)
    assert network.gloo_interface(place) == "ib0"
