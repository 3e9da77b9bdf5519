"""The lines of the Markdown table, and what stands under it."""

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness import cores

HEADER = "| Benchmark | Compared | Ratio | Spread | Figures |\n|---|---|---|---|---|"


class Line(NamedTuple):
    compared: str
    ratio: str = ""
    spread: str = ""
    figures: str = ""

    def markdown(self, title: str) -> str:
        return "| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in (title, *self)) + " |"


def skipped(reason: str) -> Line:
    return Line(f"Skipped. {reason}")


def failed(reason: str) -> Line:
    return Line(f"**Failed.** {reason}")


def compare(compared: str, over: Sequence[float], under: Sequence[float], unit: str) -> Line:
    """`over / under`, round by round: the median ratio, the lowest and the highest, and each side's median."""
    ratios = [above / below for above, below in zip(over, under, strict=True)]
    spread = f"{figure(min(ratios))}–{figure(max(ratios))}, {len(ratios)} rounds" if len(ratios) > 1 else "1 round"
    figures = f"{figure(median(over))} / {figure(median(under))} {unit}"
    return Line(compared, f"{figure(median(ratios))}×", spread, figures)


def figure(value: float) -> str:
    """Three significant digits, or all of a whole number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def machine(device: str) -> str:
    import psutil
    import torch

    parts = [processor(), f"{cores()} cores", f"{psutil.virtual_memory().total / 2**30:.0f} GiB"]
    if device == "cuda":
        parts += [torch.cuda.get_device_name(), f"CUDA {torch.version.cuda}"]
    software = [platform.system(), f"Python {platform.python_version()}"]
    for name in ("trainctl", "torch", "torchvision", "lightning", "pillow", "transformers", "trl"):
        with suppress(PackageNotFoundError):
            software.append(f"{name} {version(name)}")
    threads = f"Threads in torch: {torch.get_num_threads()}. Load average at the start: {os.getloadavg()[0]:.1f}."
    return f"{', '.join(parts)}. {', '.join(software)}. {threads}"


def processor() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()
