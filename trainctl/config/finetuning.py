"""The top-level keys for fine-tuning. Importing this must not import torch."""

from collections.abc import Collection
from dataclasses import dataclass

from trainctl.config.groups import Config


@dataclass(frozen=True)
class Finetuning:
    pass


def check_finetuning(config: Config, invented: Collection[str]) -> None:
    """What the types alone cannot check. Makes paths absolute, in place."""
