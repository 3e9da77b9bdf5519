"""The top-level keys for sweeps. Importing this must not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sweeping:
    pass
