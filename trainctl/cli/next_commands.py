"""The commands that will work on a finished run."""

from pathlib import Path

from trainctl.core.info import DataInfo
from trainctl.data.preprocessors import takes_arrays, takes_raw_inputs
from trainctl.storage.locate import read_config
from trainctl.storage.run import store_of
from trainctl.utils.commands import command
from trainctl.utils.errors import TrainctlError


def next_commands(folder: Path, run: str) -> list[str]:
    """List them as they are typed. `run` is the folder's name on a command line."""
    info = _newest_info(folder)
    if info is None:
        return []
    splits = [split.partition("_")[0] for split in info.fingerprints | info.sizes if split != "train"]
    splits = [split for split in ("val", "test") if split in splits and info.sizes.get(split) != 0]
    commands = [f"{command('eval')} {run}"] if splits else []
    predicts_inputs = info.predicts_from == "inputs"
    if predicts_inputs and takes_raw_inputs(info):
        return [*commands, f"{command('predict')} {run} INPUT", f"{command('serve')} {run}"]
    if predicts_inputs and takes_arrays(info):
        return [*commands, f"{command('predict')} {run} INPUT"]
    if splits and info.predicts_from != "nothing":
        return [*commands, f"{command('predict')} {run} --split {splits[0]}"]
    return commands


def _newest_info(folder: Path) -> DataInfo | None:
    try:
        return store_of(folder, read_config(folder)).newest_info()
    except (TrainctlError, OSError):  # a store that cannot be read now must not fail a finished run
        return None
