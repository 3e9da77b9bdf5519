"""Starting weights for a model with adapters, and starting weights that hold adapters."""

from collections.abc import Collection

import torch
from torch import nn

from trainctl.core.info import DataInfo
from trainctl.models.frozen_linear import quantized
from trainctl.models.named_rows import token_names
from trainctl.models.weight_names import Weights
from trainctl.utils.errors import InputError, abridge

_TOKEN_ROWS = "trainable_tokens_delta"  # peft's name for the rows that it uses in place of the embeddings' own
_ADAPTER = "default"
_ADVICE = "or merge the adapters with `trainctl export --format hf`, and give that folder as model.name."


def fit_to_adapters(model: nn.Module, source: Weights) -> Weights:
    """Give an ordinary model's weights, already under the names of `model`, the form in which it holds them.

    A 4-bit layer gets its weight quantized, and added tokens get their rows from the embeddings.
    """
    source = dict(source)
    target = model.state_dict(keep_vars=True)
    saved = {id(target[name]): value for name, value in source.items() if name in target}  # tied ones are saved once
    for name, module in model.named_modules(remove_duplicate=False):
        if hasattr(module, "full_shape"):
            weight = saved.get(id(module.weight))
            if weight is not None and weight.shape == module.full_shape:
                source[f"{name}.weight"], source[f"{name}.scales"] = quantized(weight)
        elif hasattr(module, "token_indices") and hasattr(module, "base_layer"):
            layer = module.get_submodule("base_layer")
            weight = saved.get(id(layer.weight))
            rows = module.get_parameter(f"{_TOKEN_ROWS}.{_ADAPTER}")
            if weight is not None and weight.shape == layer.weight.shape and id(rows) not in saved:
                tokens = torch.tensor(vars(module)["token_indices"][_ADAPTER])
                source[f"{name}.{_TOKEN_ROWS}.{_ADAPTER}"] = weight[tokens]
    return source


def rescale_adapters(model: nn.Module, source: Weights, lora: object) -> Weights:
    """Make adapters that were trained with the settings `lora` give the same outputs under the model's own alpha."""
    config = getattr(model, "peft_config", {}).get(_ADAPTER)
    if config is None or not isinstance(lora, dict) or not lora.get("rank"):
        return source
    factor = (lora.get("alpha") or 2 * lora["rank"]) / config.lora_alpha
    return {name: value * factor if ".lora_B." in name else value for name, value in source.items()}


def require_same_added_tokens(source: Weights, before: DataInfo, now: DataInfo) -> None:
    """Refuse adapters whose rows for added tokens would stand for other tokens."""
    old_tokens = token_names(before.preprocessing)
    new_tokens = token_names(now.preprocessing)
    if old_tokens and new_tokens and old_tokens != new_tokens and any(_TOKEN_ROWS in name for name in source):
        raise InputError(
            f"'load_weights': that run has other added tokens. Give the same data.tokenizer and data.added_tokens, "
            f"{_ADVICE}"
        )


def require_adapters_loaded(source: Weights, unfit: Collection[str]) -> None:
    """Refuse to leave out a saved adapter or its layer, without which the model is not the one that was saved.

    `unfit` names the entries of `source` that the model lacks, or has in another shape.
    """
    if not any(".lora_A." in name for name in source):
        return
    if lost := [name for name in unfit if ".lora_" in name or ".base_layer." in name]:
        raise InputError(
            f"'load_weights': the model has no place for {abridge(lost, 2)}. Give 'model.lora' the settings that it "
            f"has there, {_ADVICE}"
        )
