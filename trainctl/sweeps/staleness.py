"""Checking that a sweep's finished trials were run on the data and the code that its further trials would get."""

from pathlib import Path

from trainctl.config.compose import recompose
from trainctl.config.groups import TARGET
from trainctl.core.info import DataInfo
from trainctl.reports.record import Trial, job_of
from trainctl.storage.run import is_run, read_summary, store_of
from trainctl.storage.sources import changed_sources
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.messages import log, only_warnings


def refuse_stale_trials(folder: Path, trials: list[Trial], project: Path) -> None:
    """Their scores would be ranked with those of trials on other data."""
    finished = [trial for trial in trials if is_run(folder / trial.name)]
    summaries = {trial.name: read_summary(folder / trial.name) or {} for trial in finished}
    finished = [trial for trial in finished if summaries[trial.name].get("status") == "finished"]
    if not finished:
        return

    import torch

    from trainctl.distributed.strategy import Strategy
    from trainctl.runner.data_changes import current_data, require_same_data

    described: dict[str, DataInfo | None] = {}
    for trial in finished:
        config = recompose(job_of(folder, trial), []).config
        before = store_of(folder / trial.name, config).newest_info()
        if before is None:
            continue
        same_data = repr([config["data"], config["task"].get(TARGET), config["seed"], before.preprocessing])
        if same_data not in described:
            with only_warnings():
                described[same_data] = current_data(config, config["seed"], Strategy(torch.device("cpu")), before)
        if (now := described[same_data]) is not None:
            try:
                require_same_data(before, now, finished=True)
            except InputError as error:
                raise InputError(f"{folder / trial.name}: {error}") from None
    edited = {name for each in summaries.values() for name in changed_sources(each.get("code") or {}, project)}
    if edited:
        log.warning(f"The finished trials are from before {abridge(sorted(edited))} changed.")
