"""The check against overwriting what a job reads: its data, its model's files and its starting weights."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainctl.inference.destination import refuse_run_file
from trainctl.utils.errors import InputError

_INPUT_KEYS = ("data", "model", "task", "algorithm", "load_weights")
_OUTPUT_SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".json",
    ".jsonl",
    ".ndjson",
    ".html",
    ".onnx",
    ".pt",
    ".pt2",
    ".safetensors",
)


def refuse_overwriting(target: Path, configs: Iterable[Mapping[str, Any]]) -> None:
    """Refuse a `target` that exists and is part of a run, or is read by the job of any of `configs`.

    A `target` that is a folder stands for the files that will be written in it.
    """
    target = Path(os.path.realpath(target))
    if not target.exists():
        return
    if not target.is_dir():
        refuse_run_file(target)
    for config in configs:
        for key, source in _input_paths(config):
            if _would_overwrite(target, source, key, config):
                raise InputError(f"Writing {target} would overwrite the job's {key}, in {source}. Choose another name.")


def _would_overwrite(target: Path, source: Path, key: str, config: Mapping[str, Any]) -> bool:
    """Return whether writing `target` replaces something in `source`, a path under the config's `key`."""
    if target.samefile(source):
        return True
    if target.is_dir():  # a folder for `from_pretrained` replaces files of these kinds
        return source.parent == target and source.name.startswith(("model", "config", "tokenizer", "generation"))
    if not target.is_relative_to(source) or not target.is_file():
        return False
    run_folder = config.get("output_dir")
    if isinstance(run_folder, str) and target.is_relative_to(os.path.realpath(run_folder)):
        return False
    is_ignored = key == "data" and target.suffix.lower() in _OUTPUT_SUFFIXES and _reads_only_media(config["data"])
    return not is_ignored


def _reads_only_media(node: Mapping[str, Any]) -> bool:
    """Return whether the data module reads only media files from its folders.

    Only a bundled data module is asked, since a stored config has not passed the trust check yet.
    """
    from trainctl import data
    from trainctl.core.data import KeyRoles

    name = str(node.get("_target_")).removeprefix(f"{data.__name__}.")
    return name in data.__all__ and KeyRoles.of(getattr(data, name)).media_folders


def _input_paths(config: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    """Yield each existing path that the config names as an input, with its top-level key.

    A relative path is tried in the project and in the working directory.
    """
    folders = {os.getcwd(), str(config.get("project_dir") or ".")}  # noqa: PTH109
    for key in _INPUT_KEYS:
        for value in _strings(config.get(key)):
            for folder in folders:
                path = os.path.join(folder, os.path.expanduser(value))  # noqa: PTH111, PTH118  (they never raise)
                if os.path.exists(path):  # noqa: PTH110
                    yield key, Path(os.path.realpath(path))


def _strings(node: Any) -> Iterator[str]:
    """Yield the strings in a config node that could be paths."""
    if isinstance(node, dict):
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _strings(child)
    elif isinstance(node, str) and node and "\0" not in node:
        yield node
