"""Running a validated job on the devices that it asks for."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from trainctl.config.groups import Config
from trainctl.config.validate import check_settings
from trainctl.core.hooks import Callback
from trainctl.distributed.process_group import joined, refuse_impossible
from trainctl.distributed.topology import outside_place, own_places
from trainctl.runner.supervise import supervise
from trainctl.runner.train import train_rank


def train(
    config: Config, branch_from: str | None = None, callbacks: Mapping[str, Callback] | None = None
) -> dict[str, Any]:
    """Returns the run's summary, empty except where rank 0 ran, and fills in `config["output_dir"]`.

    `callbacks` are picklable objects that are no part of the config. A stop signal raises `Stopped`.
    """
    settings = check_settings(config)
    work = partial(train_rank, branch_from=branch_from, callbacks=callbacks)
    if (place := outside_place(settings)) is None:
        places = own_places(settings)
        place = places[0]
        if place.size > 1 or settings.max_restarts:
            refuse_impossible(settings, place)
            return supervise(config, settings, places, work)
    with joined(settings, place) as strategy:
        summary = work(config, strategy)
    return {} if place.rank else summary
