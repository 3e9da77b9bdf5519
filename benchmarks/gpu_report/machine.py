"""The versions and the device."""

import os
import platform
import re
import shutil
import subprocess
import tomllib
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

import torch

from benchmarks.gpu_report.part import NO_DEVICE, header, row
from benchmarks.harness import CHECKOUT, Bench, cores
from benchmarks.table import processor

OPTIONAL = ("transformers", "timm", "lightning", "pytest", "triton")
GIB = 2**30


def lines(bench: Bench) -> Iterator[str]:
    yield header("What", "Found")
    yield row("Commit", _output("git", "-C", str(CHECKOUT), "describe", "--always", "--dirty"))
    yield row("System", f"{platform.system()} {platform.release()}, Python {platform.python_version()}")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB
    yield row("Host", f"{processor()}, {cores()} cores, {memory:.0f} GiB")
    if os.path.isdir("/dev/shm"):  # noqa: PTH112
        yield row("Shared memory", f"{shutil.disk_usage('/dev/shm').free / GIB:.2f} GiB free")
    yield row("torch", f"{torch.__version__}, built for CUDA {torch.version.cuda}")
    yield row("Driver", _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"))

    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    needed = [re.split(r"[<>=]", each)[0] for each in project["dependencies"] if not each.startswith("torch>")]
    versions = {name: _version(name) for name in (*needed, *OPTIONAL)}
    yield row("Libraries", ", ".join(f"{name} {found}" for name, found in versions.items() if found))
    yield row("Not installed", ", ".join(name for name, found in versions.items() if not found) or "nothing")
    if bench.cuda:
        yield from _device()


def _device() -> Iterator[str]:
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except (RuntimeError, AssertionError) as error:
        yield row("GPU", f"**none that torch can use**, so the report ends here. {str(error).splitlines()[0]}")
        raise SystemExit(NO_DEVICE) from None
    device = torch.cuda.get_device_properties(0)
    size = f"{device.total_memory / GIB:.0f} GiB, compute capability {device.major}.{device.minor}"
    yield row("GPU", f"{torch.cuda.device_count()} × {device.name}, {size}, cuDNN {torch.backends.cudnn.version()}")


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return f"unknown, since `{command[0]}` gave no answer"
