"""Running a validated job on the devices that it asks for."""

from typing import Any

from trainctl.config.groups import Config
from trainctl.config.validate import check_settings
from trainctl.runner.supervise import supervise
from trainctl.runner.train import train_rank
from trainctl.runtime.strategy import joined, refuse_impossible
from trainctl.runtime.topology import outside_place, own_places


def train(config: Config, branch_from: str | None = None) -> dict[str, Any]:
    """Returns the run's summary, empty except where rank 0 ran, and fills in `config["output_dir"]`.

    A stop signal raises `Stopped`.
    """
    settings = check_settings(config)
    if (place := outside_place(settings)) is None:
        places = own_places(settings)
        place = places[0]
        if place.size > 1 or settings.max_restarts:
            refuse_impossible(settings, place)
            return supervise(config, settings, places, branch_from)
    with joined(settings, place) as parallel:
        summary = train_rank(config, parallel, branch_from)
    return {} if place.rank else summary
