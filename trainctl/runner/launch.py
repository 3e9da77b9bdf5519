"""Running a validated job on the devices that it asks for."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from trainctl.config.groups import Config
from trainctl.config.validate import check_settings
from trainctl.core.hooks import Callback
from trainctl.distributed.process_group import joined, refuse_impossible
from trainctl.distributed.topology import launcher_rank, node_ranks
from trainctl.runner.supervise import supervise
from trainctl.runner.train import train_rank
from trainctl.runtime.attempt import Attempt


def train(
    config: Config,
    branch_from: str | None = None,
    callbacks: Mapping[str, Callback] | None = None,
    attempt: Attempt | None = None,
) -> dict[str, Any]:
    """Train a validated job, in this process or in supervised child processes.

    A stop signal or `time_limit` raises `Stopped`.

    Args:
        config: The job. Its `output_dir` is filled in.
        branch_from: A checkpoint of another run to start from.
        callbacks: Picklable callbacks that are not part of the config, by name.
        attempt: What `time_limit` counts from, across any restarts. By default it begins now.

    Returns:
        The run's summary where rank 0 ran, and an empty dict elsewhere.
    """
    settings = check_settings(config)
    work = partial(train_rank, branch_from=branch_from, callbacks=callbacks, attempt=attempt or Attempt())
    rank_info = launcher_rank(settings)  # set if a launcher such as torchrun started this process
    if rank_info is None:
        local_ranks = node_ranks(settings)
        rank_info = local_ranks[0]
        if rank_info.size > 1 or settings.max_restarts:
            refuse_impossible(settings, rank_info)
            return supervise(config, settings, local_ranks, work)
    with joined(settings, rank_info) as strategy:
        summary = work(config, strategy)
    return summary if rank_info.rank == 0 else {}
