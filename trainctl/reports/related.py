"""Which runs were scored on the same data, and so may be ranked together."""

from collections.abc import Hashable, Sequence

from trainctl.config.groups import Config, flatten
from trainctl.storage.results import RunResult, Validation
from trainctl.storage.sweep import is_sweep

_SOURCE_KEYS = ("_target_", "path", "name", "root")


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

    sources = [_source(config) for config in configs]
    # A run that recorded nothing of its data goes with all whose configs name the same.
    unrecorded = {source for source, result in zip(sources, results, strict=True) if result.validation == Validation()}
    first_with: dict[Hashable, int] = {}
    for index, (result, source) in enumerate(zip(results, sources, strict=True)):
        marks = _marks(result, source)
        if source in unrecorded:
            marks.append(source)
        for mark in marks:
            parents[root(index)] = root(first_with.setdefault(mark, index))
    numbers: dict[int, int] = {}
    for index, result in enumerate(results):
        result.data = numbers.setdefault(root(index), len(numbers) + 1)


def _marks(result: RunResult, source: str | None) -> list[Hashable]:
    """Return what a run is known by. Two runs that have any of it in common are related."""
    validation = result.validation
    names = [validation.digest, validation.signature]
    if validation.held_out_of != "unknown":
        names.append(validation.held_out_of)
    if validation.held_out_of == "unknown" or validation.signature:  # which changes with the preprocessing
        names.append(source or "")
    marks: list[Hashable] = [(name, validation.part) for name in names if name]
    if is_sweep(result.folder.parent):
        marks.append(result.folder.parent)
    return marks


def _source(config: Config) -> str | None:
    """Return how a config names the validation data, or None if it does not, as for an object made in Python."""
    data = config.get("data")
    if not isinstance(data, dict):
        return None
    named = {key: data.get(key) for key in (*_SOURCE_KEYS, "val" if data.get("val") else "train")}
    is_described = any(key.split(".")[-1] == "python" for key in flatten(named))
    return None if is_described or not any(named.values()) else repr(named)
