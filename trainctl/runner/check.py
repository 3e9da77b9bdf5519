"""The work of `trainctl check`: build a job's parts, except for the model, and scan its data."""

from collections.abc import Iterator
from pathlib import Path

import torch

from trainctl.config.build import build_data, build_entries
from trainctl.config.groups import Config
from trainctl.config.optimization import optimization
from trainctl.config.validate import check_settings
from trainctl.core.hooks import Algorithm, Callback, Logger
from trainctl.data.image.preview import draw_batch, save_picture
from trainctl.data.splits.dataset_contents import describe_contents
from trainctl.data.splits.names import copies_lines
from trainctl.distributed.strategy import Strategy
from trainctl.storage.files import cause
from trainctl.utils.messages import log


def check(config: Config, picture: Path | None = None) -> Iterator[str]:
    """Check a job without training it, and yield the lines of the report.

    Args:
        config: A validated config.
        picture: Where to write an image of an augmented batch, in place of the default location.
    """
    settings = check_settings(config)
    for group, kind in (("algorithm", Algorithm), ("callback", Callback), ("logger", Logger)):
        build_entries(config, group, kind)
    optimization(config)
    yield "The config is valid."
    if config["data"].get("fold") == "all":
        config["data"]["fold"] = 0  # every fold has the same files
    data = build_data(config, settings.seed, Strategy(torch.device("cpu")), checking=True)
    if data.info.input_shape:
        yield "Inputs have shape " + "x".join(map(str, data.info.input_shape)) + "."
    if report := data.report():
        yield from report
    else:
        for split, size in data.info.sizes.items():
            yield f"{split}: {size} samples"
    describe_contents(data)
    yield from copies_lines(data.info)
    if grid := draw_batch(data, settings.seed):
        try:
            yield f"An augmented batch is in {save_picture(grid, picture)}."
        except OSError as error:
            log.warning(f"Could not write the picture of a batch: {cause(error)}. Name another place with --picture.")
    data.require_readable()
