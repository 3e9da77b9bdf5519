"""Which runs were scored on the same data, and so may be ranked together."""

from collections.abc import Hashable, Sequence
from pathlib import Path

from trainctl.config.groups import Config
from trainctl.storage.results import RunResult
from trainctl.storage.sweep import is_sweep

_SOURCE_KEYS = ("_target_", "name", "root", "train", "val")


def number_data(results: Sequence[RunResult], configs: Sequence[Config]) -> None:
    """Set each result's `data`: a number from 1, which runs share if their scores can be compared.

    That is so for the same validation samples, for hold-outs and folds of the same training data, and within a sweep.
    """
    parents = list(range(len(results)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_with: dict[Hashable, int] = {}
    for index, (result, config) in enumerate(zip(results, configs, strict=True)):
        for mark in _marks(result, config):
            parents[root(index)] = root(first_with.setdefault(mark, index))
    # A run that recorded nothing of its data goes with one whose config names the same.
    sources = {_source(config): index for index, config in enumerate(configs)}
    sources |= {_source(config): index for index, config in enumerate(configs) if results[index].val_fingerprint}
    for index, (result, config) in enumerate(zip(results, configs, strict=True)):
        if not result.val_fingerprint:
            parents[root(index)] = root(sources[_source(config)] if config else 0)
    numbers: dict[int, int] = {}
    for index, result in enumerate(results):
        result.data = numbers.setdefault(root(index), len(numbers) + 1)


def _marks(result: RunResult, config: Config) -> list[Hashable]:
    marks: list[Hashable] = []
    folder: Path = result.folder.parent
    if is_sweep(folder):
        marks.append(folder)
    if result.val_fingerprint:
        marks.append(("val", result.val_fingerprint))
    if result.held_out_of is not None:
        marks.append(("train", result.held_out_of or _source(config)))
    return marks


def _source(config: Config) -> str:
    data = config.get("data")
    return repr([data.get(key) for key in _SOURCE_KEYS]) if isinstance(data, dict) else ""
