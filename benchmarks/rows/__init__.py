"""The table's rows. Each module has `measure(bench)`, which yields its lines."""

from typing import NamedTuple


class Row(NamedTuple):
    title: str
    cpu_seconds: float | None
    """Its budget on 2 cores: no further round begins that would end past it. None leaves the row to CUDA."""
    cuda_seconds: float


ROWS = {
    "step": Row("Time per step, MLP", 45, 20),
    "startup": Row("Command to first step", 80, 35),
    "checkpoint": Row("Stall per checkpoint", 70, 20),
}
