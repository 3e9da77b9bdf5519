"""Where ViLT's shape and starting weights come from: a ViLT, a ViT with a BERT, or a run."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.info import DataInfo
from trainctl.core.schema import absolute
from trainctl.models.named_rows import token_names
from trainctl.models.pretrained import explained
from trainctl.models.weight_files import read_weights
from trainctl.storage.checkpoint import MANIFEST
from trainctl.storage.locate import best_checkpoint
from trainctl.storage.run import is_run
from trainctl.utils.errors import InputError, abridge
from trainctl.utils.extras import require

Weights = dict[str, torch.Tensor]

SHAPE: dict[str, Any] = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "image_size": 384,
    "patch_size": 32,
    "num_channels": 3,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "vocab_size": 30522,
    "max_position_embeddings": 40,
    "type_vocab_size": 2,
    "modality_type_vocab_size": 2,
    "qkv_bias": True,
}
"""ViLT-B/32, by the names of `ViltConfig`."""

_TEXT = "embeddings.text_embeddings."
_POSITIONS = f"{_TEXT}position_embeddings.weight"
_MODALITIES = "embeddings.token_type_embeddings.weight"
_TEXT_SHAPE = ("vocab_size", "max_position_embeddings", "type_vocab_size")
_HEADS = {"mlm_score.bias": "mlm_score.decoder.bias"}
_INSTEAD = (
    "Check the name and the network, or give a folder. To start from ViT and BERT weights, set "
    "model.pretrained=google/vit-base-patch16-224; for random ones, model.pretrained=null."
)


class Start(NamedTuple):
    shape: dict[str, Any]
    weights: Weights
    """By the names of `ViltModel`. Any heads are under `mlm_score` and `itm_score`."""


def read_start(name: str, text_name: str, info: DataInfo | None = None) -> Start:
    """`info` describes the job's data, whose tokens a run must have been trained on."""
    folder = absolute(name)
    if os.path.isdir(folder) and (is_run(folder) or (folder / MANIFEST).exists()):  # noqa: PTH112  (it never raises)
        return _from_run(folder, info)
    config, weights = _read(name, "model.pretrained", ("vilt", "vit"))
    shape = {key: config.get(key, default) for key, default in SHAPE.items()}
    if config["model_type"] == "vilt":
        return Start(shape, weights)
    text_config, text = _read(text_name, "model.text_embeddings", ("bert",))
    if text_config.get("hidden_size") != shape["hidden_size"]:
        raise InputError(
            f"'model.text_embeddings': {text_name} has width {text_config.get('hidden_size')}, "
            f"but {name} has {shape['hidden_size']}. Choose two of one width."
        )
    weights = {
        key: value for key, value in weights.items() if key.startswith(("embeddings.", "encoder.", "layernorm."))
    }
    weights |= {key.replace("embeddings.", _TEXT, 1): text[key] for key in text if key.startswith("embeddings.")}
    # At zero, they leave the ViT's image tokens as it knows them.
    weights[_MODALITIES] = torch.zeros(2, shape["hidden_size"])
    return Start(shape | {key: text_config[key] for key in _TEXT_SHAPE if key in text_config}, weights)


def fill(vilt: nn.Module, weights: Weights, name: str) -> None:
    """Only the pooler may be new. A table of fewer text positions is stretched, and one of more is cut."""
    own, weights = vilt.state_dict(), dict(weights)
    if (table := weights.get(_POSITIONS)) is not None:
        length = len(own[_POSITIONS])
        stretched = len(table) < length
        weights[_POSITIONS] = (
            F.interpolate(table.float().T[None], length, mode="linear")[0].T if stretched else table[:length]
        )
    faults = [f"it lacks {key}" for key in own if key not in weights and not key.startswith("pooler.")]
    faults += [
        f"{key} has shape {list(weights[key].shape)}, not {list(value.shape)}"
        for key, value in own.items()
        if key in weights and weights[key].shape != value.shape
    ]
    if faults:
        raise InputError(f"'model.pretrained': the weights of {name} do not fit its config: {abridge(faults, 3)}.")
    vilt.load_state_dict({key: weights.get(key, value) for key, value in own.items()})


def _from_run(folder: Path, info: DataInfo | None) -> Start:
    checkpoint = best_checkpoint(folder)
    shape = checkpoint.info.architecture
    if not shape or shape.keys() != SHAPE.keys():
        raise InputError(f"'model.pretrained': {folder} is not a run of model=vilt.")
    if info is not None and token_names(info.preprocessing) != token_names(checkpoint.info.preprocessing):
        raise InputError(
            f"'model.pretrained': {folder} was trained on other tokens than the data has. Use its data.tokenizer, or "
            "give the run as load_weights, which matches tokens by name."
        )
    return Start(shape, {key.removeprefix("backbone."): value for key, value in checkpoint.weights().items()})


def _read(name: str, key: str, kinds: tuple[str, ...]) -> tuple[dict[str, Any], Weights]:
    """From the files, since the classes of `transformers` rename a ViT's tensors."""
    with explained(f"'{key}': could not get {name}.", _INSTEAD):
        config = json.loads(_file(name, "config.json").read_text(encoding="utf-8-sig"))
        if (kind := config.get("model_type")) not in kinds:
            raise InputError(f"'{key}' must be a {' or a '.join(kinds)} model, but {name} is a {kind}.")
        found = read_weights(_weights_file(name)).tensors
    weights = {}
    for stored, value in found.items():
        plain = stored.removeprefix(f"{kind}.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        weights[_HEADS.get(plain, plain)] = value
    return config, weights


def _weights_file(name: str) -> Path:
    if absolute(name).is_dir():
        return absolute(name)
    try:
        return _file(name, "model.safetensors")
    except require("huggingface_hub.errors", "hf").EntryNotFoundError:
        return _file(name, "pytorch_model.bin")


def _file(name: str, file: str) -> Path:
    if absolute(name).is_dir():
        return absolute(name) / file
    if name.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such folder")
    return Path(require("huggingface_hub", "hf").hf_hub_download(name, file))
