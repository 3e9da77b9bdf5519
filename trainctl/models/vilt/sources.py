"""Where ViLT's shape and starting weights come from: a ViLT, a ViT with a BERT, or a run."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.core.info import DataInfo
from trainctl.core.schema import absolute
from trainctl.models.hub import as_input_error
from trainctl.models.named_rows import token_names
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
_RENAMED_HEADS = {"mlm_score.bias": "mlm_score.decoder.bias"}
_PUBLISHED_HEADS = {"image_question": "classifier", "image_pair_text": "classifier", "image_caption": "rank_output"}
"""By the kind of data that a run was trained on, what `transformers` calls its head."""
_DOWNLOAD_ADVICE = (
    "Check the name and the network, or give a folder. To start from ViT and BERT weights, set "
    "model.pretrained=google/vit-base-patch16-224; for random ones, model.pretrained=null."
)


class Pretrained(NamedTuple):
    """A ViLT's shape, by the names of `ViltConfig`, and its weights."""

    shape: dict[str, Any]
    weights: Weights
    """By the names of `ViltModel`. Any heads are under `mlm_score`, `itm_score`, `classifier` and `rank_output`."""
    labels: list[str] | None = None
    """The names of the classifier's outputs."""


def read_pretrained(name: str, text_name: str, info: DataInfo | None = None) -> Pretrained:
    """Read the shape and the weights that a ViLT starts from.

    Args:
        name: A ViLT or a ViT, on the hub or in a folder, or a run.
        text_name: The BERT whose embeddings are added to a ViT.
        info: The job's data, whose tokens a run must have been trained on.
    """
    folder = absolute(name)
    if os.path.isdir(folder) and (is_run(folder) or (folder / MANIFEST).exists()):  # noqa: PTH112  (it never raises)
        return _from_run(folder, info)
    config, weights = _read(name, "model.pretrained", ("vilt", "vit"))
    shape = {key: config.get(key, default) for key, default in SHAPE.items()}
    if config["model_type"] == "vilt":
        names = config.get("id2label") or {}
        return Pretrained(shape, weights, [str(names[index]) for index in sorted(names, key=int)] or None)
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
    # Modality embeddings of zero leave the ViT's image tokens unchanged.
    weights[_MODALITIES] = torch.zeros(2, shape["hidden_size"])
    return Pretrained(shape | {key: text_config[key] for key in _TEXT_SHAPE if key in text_config}, weights)


def load_pretrained(vilt: nn.Module, weights: Weights, name: str) -> None:
    """Load the weights into a `ViltModel`.

    Only the pooler may be missing. A table of fewer text positions is stretched, and one of more is cut. The
    modality embedding of a second image starts as a copy of the first one's.
    """
    state = vilt.state_dict()
    weights = dict(weights)
    table = weights.get(_POSITIONS)
    if table is not None:
        length = len(state[_POSITIONS])
        if len(table) < length:
            weights[_POSITIONS] = F.interpolate(table.float().T[None], length, mode="linear")[0].T
        else:
            weights[_POSITIONS] = table[:length]
    modalities = weights.get(_MODALITIES)
    if modalities is not None and len(modalities) + 1 == len(state[_MODALITIES]):
        weights[_MODALITIES] = torch.cat([modalities, modalities[-1:]])
    problems = [f"it lacks {key}" for key in state if key not in weights and not key.startswith("pooler.")]
    problems += [
        f"{key} has shape {list(weights[key].shape)}, not {list(value.shape)}"
        for key, value in state.items()
        if key in weights and weights[key].shape != value.shape
    ]
    if problems:
        raise InputError(f"'model.pretrained': the weights of {name} do not fit its config: {abridge(problems, 3)}.")
    vilt.load_state_dict({key: weights.get(key, value) for key, value in state.items()})


def _from_run(folder: Path, info: DataInfo | None) -> Pretrained:
    checkpoint = best_checkpoint(folder)
    shape = checkpoint.info.architecture
    if not shape or shape.keys() != SHAPE.keys():
        raise InputError(f"'model.pretrained': {folder} is not a run of model=vilt.")
    if info is not None and token_names(info.preprocessing) != token_names(checkpoint.info.preprocessing):
        raise InputError(
            f"'model.pretrained': {folder} was trained on other tokens than the data has. Use its data.tokenizer, or "
            "give the run as load_weights, which matches tokens by name."
        )
    weights = {key.removeprefix("backbone."): value for key, value in checkpoint.weights().items()}
    for key, value in checkpoint.task_state().items():
        if key.startswith(("objectives.itm.", "objectives.mlm.")):
            _, objective, name = key.split(".", 2)
            weights[f"{objective}_score.{name}"] = value
    head = _PUBLISHED_HEADS.get(checkpoint.info.preprocessing["type"], "head")
    weights = {re.sub(r"^head\.", f"{head}.", key): value for key, value in weights.items()}
    return Pretrained(shape, weights, checkpoint.info.classes)


def _read(name: str, key: str, kinds: tuple[str, ...]) -> tuple[dict[str, Any], Weights]:
    """Read a model's config and weights from its files, since the classes of `transformers` rename a ViT's tensors."""
    with as_input_error(f"'{key}': could not get {name}.", _DOWNLOAD_ADVICE):
        config = json.loads(_file(name, "config.json").read_text(encoding="utf-8-sig"))
        kind = config.get("model_type")
        if kind not in kinds:
            raise InputError(f"'{key}' must be a {' or a '.join(kinds)} model, but {name} is a {kind}.")
        tensors = read_weights(_weights_file(name)).tensors
    weights = {}
    for stored, value in tensors.items():
        plain = stored.removeprefix(f"{kind}.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        weights[_RENAMED_HEADS.get(plain, plain)] = value
    return config, weights


def _weights_file(name: str) -> Path:
    if absolute(name).is_dir():
        return absolute(name)
    try:
        return _file(name, "model.safetensors")
    except require("huggingface_hub.errors", "finetune").EntryNotFoundError:
        return _file(name, "pytorch_model.bin")


def _file(name: str, file: str) -> Path:
    """Return the path of one of a model's files, downloading it unless `name` is a folder."""
    if absolute(name).is_dir():
        return absolute(name) / file
    if name.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such folder")
    return Path(require("huggingface_hub", "finetune").hf_hub_download(name, file))
