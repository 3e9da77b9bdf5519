"""Running a validated job on the devices that it asks for."""

from typing import Any

import torch

from trainctl.config.groups import Config
from trainctl.config.validate import check_settings
from trainctl.runner.train import train_rank
from trainctl.runtime.device import accelerator
from trainctl.runtime.parallel import Parallel


def train(config: Config, branch_from: str | None = None) -> dict[str, Any]:
    """Returns the run's summary, and fills in `config["output_dir"]`. A stop signal raises `Stopped`."""
    kind = accelerator(check_settings(config))
    return train_rank(config, Parallel(torch.device(kind, 0) if kind == "cuda" else torch.device(kind)), branch_from)
