"""Refusing to write over what a job reads: its data, its model's files and its starting weights."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainctl.inference.destination import refuse_run_file
from trainctl.utils.errors import InputError

_READING_KEYS = ("data", "model", "task", "algorithm", "load_weights")
_REPORTS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".html", ".onnx", ".pt", ".pt2", ".safetensors")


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
        for key, source in _sources(config):
            if _would_spoil(target, source, key, config):
                raise InputError(f"Writing {target} would overwrite the job's {key}, in {source}. Choose another name.")


def _would_spoil(target: Path, source: Path, key: str, config: Mapping[str, Any]) -> bool:
    if target.samefile(source):
        return True
    if target.is_dir():  # a folder for `from_pretrained` replaces files of these kinds
        return source.parent == target and source.name.startswith(("model", "config", "tokenizer", "generation"))
    if not target.is_relative_to(source) or not target.is_file():
        return False
    run = config.get("output_dir")
    if isinstance(run, str) and target.is_relative_to(os.path.realpath(run)):
        return False
    return not (key == "data" and target.suffix.lower() in _REPORTS and _reads_only_media(config["data"]))


def _reads_only_media(node: Mapping[str, Any]) -> bool:
    """Only a bundled data module is asked, since a stored config has not passed the trust check yet."""
    from trainctl import data
    from trainctl.core.data import KeyRoles

    name = str(node.get("_target_")).removeprefix(f"{data.__name__}.")
    return name in data.__all__ and KeyRoles.of(getattr(data, name)).media_folders


def _sources(config: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    """The paths in the config that exist. A relative one is tried in the project and in the working directory."""
    folders = {os.getcwd(), str(config.get("project_dir") or ".")}  # noqa: PTH109
    for key in _READING_KEYS:
        for value in _texts(config.get(key)):
            for folder in folders:
                path = os.path.join(folder, os.path.expanduser(value))  # noqa: PTH111, PTH118  (they never raise)
                if os.path.exists(path):  # noqa: PTH110
                    yield key, Path(os.path.realpath(path))


def _texts(node: Any) -> Iterator[str]:
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _texts(child)
    elif isinstance(node, str) and node and "\0" not in node:
        yield node
