"""Low-rank adapters (arXiv 2106.09685), through peft."""

import copy
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from trainctl.core.schema import Fraction, Positive, PositiveInt
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.extras import require


@dataclass(frozen=True)
class LoRA:
    rank: PositiveInt | None = None
    """None is off."""
    alpha: Positive | None = None
    """The update is scaled by `alpha / rank`. None is twice the rank."""
    dropout: Fraction = 0.0
    modules: list[str] | None = None
    """The last part of the names of the layers to adapt. None takes every linear layer below the head."""


def add_adapters(model: Any, lora: LoRA, new: Collection[str]) -> None:
    """In place. Only the adapters, and the `new` weights that the base model lacks, are left trainable."""
    peft, body = require("peft", "hf"), f"{model.base_model_prefix}."
    linear = [
        name for name, each in model.named_modules() if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D"
    ]
    endings = {name.rpartition(".")[2] for name in linear if name.startswith(body)}
    for wanted in lora.modules or ():
        if wanted not in endings:
            raise InputError(
                f"'model.lora.modules': the model has no linear layer '{wanted}'. {suggest(wanted, endings)}"
            )
    targets = [
        name
        for name in linear
        if name.startswith(body)
        and name.rpartition(".")[2] in (lora.modules or endings)
        and f"{name}.weight" not in new
    ]
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha or 2 * (lora.rank or 0), lora_dropout=lora.dropout, target_modules=targets
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft finds GPT-2's transposed layers by itself
        peft.inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        if name in new or (not name.startswith(body) and model.get_output_embeddings() is None):
            parameter.requires_grad_(True)
    model.merged = partial(merged, model)
    model.checkpoint_keys = partial(set, [name for name, each in model.named_parameters() if each.requires_grad])


def merged(model: Any) -> nn.Module:
    """A copy with each adapter added into its layer: an ordinary model again."""
    layer, plain = require("peft.tuners.lora", "hf").LoraLayer, copy.deepcopy(model)
    for name, module in [(name, module) for name, module in plain.named_modules() if isinstance(module, layer)]:
        module.merge()
        plain.set_submodule(name, module.get_base_layer())
    for name in ("peft_config", "merged", "checkpoint_keys"):
        delattr(plain, name)
    return plain
