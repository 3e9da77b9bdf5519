"""Reading a state dict from whatever holds one. Nothing is ever unpickled but tensors and plain values."""

import json
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from trainctl.core.info import DataInfo
from trainctl.core.schema import absolute
from trainctl.storage.checkpoint import MANIFEST
from trainctl.storage.locate import best_checkpoint, refuse_missing_checkpoint
from trainctl.storage.run import is_run
from trainctl.utils.errors import InputError, abridge, suggest

_HUB_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
# Where Lightning, Composer and most hand-written loops keep the state dict in a checkpoint.
_STATE_DICT_KEYS = ("state_dict", "state", "model", "model_state_dict", "model_state", "module", "net")


class SavedWeights(NamedTuple):
    """A state dict, with what is known about how it was trained."""

    tensors: dict[str, Any]
    config: dict[str, Any]
    """The config of the run that made the weights, or empty if no run did."""
    info: DataInfo
    """Their classes, tokens and preprocessing, as far as those are stated."""
    base: Mapping[str, str] = {}
    """If they are only adapters, the fingerprints of the base model's weights, by name."""


def read_weights(source: Path | str) -> SavedWeights:
    """Read a run, a checkpoint, a file, or a folder that `save_pretrained` wrote."""
    if str(source).startswith(("http://", "https://")):
        raise InputError(f"{source} is a web address. Download the file, and give its path.")
    if "://" not in str(source):
        path = absolute(source)
        if not path.exists():
            refuse_missing_checkpoint(path)
            if path == absolute("last"):
                raise InputError("`last` would mean another run later on. Give a folder that `trainctl runs` lists.")
            hint = suggest(path.name, (file.name for file in path.parent.glob("*")), f"{path.parent}/")
            raise InputError(f"{path} does not exist. {hint if hint.startswith('Did') else ''}")
        if not path.is_dir():
            return SavedWeights(_read_file(path), {}, _exported_info(path))
        if not is_run(path) and not (path / MANIFEST).exists() and not path.name.startswith("step-"):
            if hub_files := [name for name in _HUB_FILES if (path / name).is_file()]:
                return SavedWeights(_read_file(path / hub_files[0]), {}, _pretrained_info(path))
            if files := sorted(file.name for file in path.glob("*") if file.suffix in _SUFFIXES):
                raise InputError(f"{path} is not a run. Name one of its files: {abridge(files)}.")
    checkpoint = best_checkpoint(source)
    return SavedWeights(checkpoint.weights(), checkpoint.config, checkpoint.info, checkpoint.progress["base"])


def _exported_info(path: Path) -> DataInfo:
    """Read the description that `trainctl export` writes beside a file, if there is one."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        description = json.loads(path.with_name(f"{path.name}.json").read_bytes())
        extra = {key: description[key] for key in ("targets", "target_mean", "target_std") if description.get(key)}
        return DataInfo(description["classes"], preprocessing=description["preprocessing"], extra=extra)
    return DataInfo()


def _pretrained_info(folder: Path) -> DataInfo:
    """Read the classes and the tokenizer of a `save_pretrained` folder, as far as it has them."""
    info = DataInfo()
    with suppress(OSError, ValueError, KeyError, TypeError):
        labels = json.loads((folder / "config.json").read_bytes())["id2label"]
        if labels["0"] != "LABEL_0":  # the library's own placeholder
            info.classes = [labels[str(index)] for index in range(len(labels))]
    with suppress(OSError, ValueError):
        info.preprocessing = {"tokenizer": {"definition": (folder / "tokenizer.json").read_text("utf-8")}}
    return info


def _read_file(path: Path, index: bool = True) -> dict[str, Any]:
    """Read a weights file, choosing the format by its content, since the same formats go by many suffixes.

    `index` allows an index of shards, which a shard itself must not be.
    """
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if index and path.name.endswith(".index.json"):
            return _read_shards(path)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
        if start[8:9] == b"{" and start[5:8] == b"\0\0\0":
            return load_file(path)
        if not start:
            raise InputError(f"{path} is empty.")
        if not start.startswith((b"PK", b"\x80")):
            raise InputError(f"{path} is neither safetensors nor a file from torch.save.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    return _state_dict(_read_torch(path), path)


def _read_shards(path: Path) -> dict[str, Any]:
    try:
        shards = sorted({path.with_name(name) for name in json.loads(path.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not an index of the weight files beside it.") from None
    return {name: value for shard in shards for name, value in _read_file(shard, index=False).items()}


def _read_torch(path: Path) -> Any:
    """Read a `torch.save` file with `weights_only=True`, and refuse one that holds other Python objects."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise almost anything
        objects: list[str] = []
        with suppress(Exception):
            objects = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        if objects or "Unsupported global" in str(error) or "TorchScript" in str(error):
            examples = f" ({abridge(objects, 3)})" if objects else ""
            raise InputError(
                f"{path} holds Python objects{examples}, and opening those could "
                "run any code. If you trust the file, open it yourself with weights_only=False and save the "
                "model's state dict alone with torch.save."
            ) from None
        raise InputError(f"{path} is damaged, cut short, or not from torch.save.") from None


def _state_dict(content: Any, path: Path) -> dict[str, Any]:
    """Find the model's state dict inside a loaded checkpoint."""
    while isinstance(content, Mapping):
        nested = [key for key, value in content.items() if _holds_tensors(value)]
        known = [key for key in _STATE_DICT_KEYS if key in nested]
        # A loss or an RNG state may lie beside the model, and a layer's extra state among its tensors.
        loose = len([value for value in content.values() if isinstance(value, torch.Tensor)])
        if not known and loose > max((len(content[key]) for key in nested), default=0):
            return {str(key): value for key, value in content.items()}
        if not nested:
            break
        if not known and len(nested) > 1:
            # Such as a generator and a discriminator. Their keys become prefixes.
            inner = {key: _state_dict(content[key], path) for key in nested}
            return {f"{key}.{name}": value for key, part in inner.items() for name, value in part.items()}
        content = content[(known or nested)[0]]
    raise InputError(f"{path} holds no state dict, which maps names to tensors.")


def _holds_tensors(value: Any) -> bool:
    """Return whether `value` maps names to tensors, at any depth. Optimizers number their entries, so they do not."""
    return isinstance(value, Mapping) and any(
        isinstance(key, str) and (isinstance(item, torch.Tensor) or _holds_tensors(item)) for key, item in value.items()
    )
