"""Trying a job's parts, short of the model, and scanning its data."""

from collections.abc import Iterator

import torch

from trainctl.config.build import build_data, build_entries
from trainctl.config.groups import Config
from trainctl.config.optimization import optimization
from trainctl.config.validate import check_settings
from trainctl.core.hooks import Algorithm, Callback, Logger
from trainctl.runtime.parallel import Parallel


def check(config: Config) -> Iterator[str]:
    """Lines for the user. `config` has been validated."""
    settings = check_settings(config)
    for group, kind in (("algorithm", Algorithm), ("callback", Callback), ("logger", Logger)):
        build_entries(config, group, kind)
    optimization(config)
    yield "The config is valid."
    data = build_data(config, settings.seed, Parallel(torch.device("cpu")))
    if data.info.input_shape:
        yield "Inputs have shape " + "x".join(map(str, data.info.input_shape)) + "."
    yield from data.report() or (f"{split}: {size} samples" for split, size in data.info.sizes.items())
