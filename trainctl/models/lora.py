"""Low-rank adapters (arXiv 2106.09685), through peft."""

import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import nn

from trainctl.core.schema import Fraction, Positive, PositiveInt
from trainctl.models.frozen_linear import compress_base, expand_base, is_linear
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.extras import require

_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_READ_BY_MAMBA = (".out_proj", ".dt_proj")  # it takes their weights without calling them, so an adapter cannot act


@dataclass(frozen=True)
class LoRA:
    """The settings under `model.lora`.

    Args:
        rank: The adapters' rank. None turns LoRA off.
        alpha: The update is scaled by `alpha / rank`. None means twice the rank.
        dropout: The dropout rate on the adapters' input.
        modules: The last part of the names of the layers to adapt. None takes every linear layer below the head.
        base: How the frozen linear layers are held: `fp32`, `bf16`, or `4bit` (NF4, through bitsandbytes).
    """

    rank: PositiveInt | None = None
    alpha: Positive | None = None
    dropout: Fraction = 0.0
    modules: list[str] | None = None
    base: Literal["fp32", "bf16", "4bit"] = "fp32"


def add_adapters(model: Any, lora: LoRA, new: Collection[str], added_tokens: Sequence[int] = ()) -> None:
    """Add adapters in place. Only they, the `new` weights and the rows of `added_tokens` are left trainable."""
    peft = require("peft", "finetune")
    body = f"{model.base_model_prefix}."
    linear = [name for name, module in model.named_modules() if name.startswith(body) and is_linear(module)]
    if model.config.model_type in _MAMBA_TYPES:
        linear = [name for name in linear if not name.endswith(_READ_BY_MAMBA)]
    endings = {name.rpartition(".")[2] for name in linear}
    for wanted in lora.modules or ():
        if wanted not in endings:
            raise InputError(
                f"'model.lora.modules': the model has no linear layer '{wanted}'. {suggest(wanted, endings)}"
            )
    chosen = lora.modules or endings
    targets = [name for name in linear if name.rpartition(".")[2] in chosen and f"{name}.weight" not in new]
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha or 2 * (lora.rank or 0), lora_dropout=lora.dropout, target_modules=targets
    )
    if added_tokens:
        config.trainable_token_indices = _token_rows(model, list(added_tokens))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft finds GPT-2's transposed layers by itself
        peft.inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        if name in new or (not name.startswith(body) and model.get_output_embeddings() is None):
            parameter.requires_grad_(True)
    if lora.base != "fp32":
        compress_base(model, [name for name in linear if f"{name}.weight" not in new], lora.base)
    model.merged = partial(merged, model)
    trainable = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    model.checkpoint_keys = partial(set, trainable)


def _token_rows(model: Any, tokens: list[int]) -> list[int] | dict[str, list[int]]:
    """Name the rows to train as peft wants them. It follows a head that is tied to the embeddings by itself."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if layers[1] is None or layers[1].weight is layers[0].weight:
        return tokens
    return {name: tokens for name, module in model.named_modules() if module in layers}


def merged(model: Any) -> nn.Module:
    """Return a copy of the model with each adapter added into its layer, which is an ordinary model again."""
    lora_layer = require("peft.tuners.lora", "finetune").LoraLayer
    tokens_wrapper = require("peft.utils.other", "finetune").TrainableTokensWrapper
    plain = copy.deepcopy(model)
    expand_base(plain)
    for name, module in [
        (name, module) for name, module in plain.named_modules() if isinstance(module, tokens_wrapper)
    ]:
        module.token_adapter.merge()
        plain.set_submodule(name, module.token_adapter.get_base_layer())
    for name, module in [(name, module) for name, module in plain.named_modules() if isinstance(module, lora_layer)]:
        module.merge()
        plain.set_submodule(name, module.get_base_layer())
    for name in ("peft_config", "merged", "checkpoint_keys"):
        delattr(plain, name)
    return plain
