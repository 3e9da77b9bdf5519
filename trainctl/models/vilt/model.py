"""ViLT, its prompts and its head."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from trainctl.core.info import DataInfo
from trainctl.core.schema import Fraction, PositiveInt, Range, coerce
from trainctl.models.hub import transformers
from trainctl.models.vilt.backbone import Backbone, Tokens
from trainctl.models.vilt.sources import SHAPE, Weights, load_pretrained, read_pretrained
from trainctl.utils.errors import InputError, suggest

_FROM_DATA = ("vocab_size", "max_position_embeddings", "num_channels")
_MARKED_TOKEN = (0, 2, 1)  # for each `missing` code, the prompt token that is initialised to ones


class Vilt(nn.Module):
    """A classifier of image-text pairs, with prompts for when either is missing.

    Args:
        num_classes: The number of outputs. With None the model has no head, and returns the pooled vector.
        pretrained: A ViLT or a ViT, on the hub or in a folder, or a run of this model. None gives random weights.
        text_embeddings: The BERT that supplies the text embeddings when `pretrained` is a ViT, which has none.
        options: Without `pretrained`, changes to the shape of ViLT-B/32, by the names of `ViltConfig`.
        prompts: `input` adds them as extra tokens, and `attention` as extra keys and values.
        prompt_length: Tokens in each prompted layer.
        prompt_layers: The first this many layers get prompts.
        dropout: The hidden dropout rate, which applies in frozen layers too.
        data_info: The data's `DataInfo`, which trainctl supplies.
        architecture: The shape that a checkpoint stored, which trainctl supplies. With it, nothing is downloaded.
    """

    def __init__(
        self,
        num_classes: PositiveInt | None = None,
        pretrained: str | None = "dandelin/vilt-b32-mlm",
        text_embeddings: str = "google-bert/bert-base-uncased",
        options: dict[str, Any] | None = None,
        prompts: Literal["input", "attention", "none"] | None = "input",
        prompt_length: Annotated[int, Range(3)] = 16,
        prompt_layers: PositiveInt = 6,
        dropout: Fraction = 0.1,
        data_info: DataInfo | None = None,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.check_config(pretrained=pretrained, options=options, prompts=prompts, prompt_length=prompt_length)
        weights: Weights | None = None
        if architecture is None:
            needed = _config_from_data(data_info)
            if pretrained:
                shape, weights = read_pretrained(pretrained, text_embeddings, data_info)
                _require_fit(shape, needed, pretrained)
            else:
                shape = SHAPE | (options or {})
            architecture = shape | needed
        self.architecture = architecture
        width = architecture["hidden_size"]
        depth = architecture["num_hidden_layers"]
        prompted = prompts in ("input", "attention")
        if prompted and prompt_layers > depth:
            raise InputError(f"'model.prompt_layers' is {prompt_layers}, but the model has only {depth} layers.")

        library = transformers()
        vilt = library.ViltModel(library.ViltConfig(**architecture, hidden_dropout_prob=dropout))
        if weights is None:  # `transformers` leaves these at zero
            nn.init.normal_(vilt.embeddings.position_embeddings, std=0.02)
        else:
            load_pretrained(vilt, weights, str(pretrained))
        self.pretrained_heads: Weights = {}
        """The weights of the published pre-training heads, for a pre-training objective to take."""
        if weights and not num_classes:
            self.pretrained_heads = {key: weights[key].clone() for key in weights if key.startswith(("mlm_", "itm_"))}
        self.in_attention = prompts == "attention"
        self.backbone = Backbone(vilt)
        self.prompts = _prompts(prompt_layers, prompt_length, width, self.in_attention) if prompted else None
        if prompts == "input":
            # A new prompt has no variance, so its gradient goes as 1 / sqrt(eps). The hub's 1e-12 would overflow fp16.
            for layer in vilt.encoder.layer[:prompt_layers]:
                layer.layernorm_before.eps = max(layer.layernorm_before.eps, SHAPE["layer_norm_eps"])
        self.pooler = vilt.pooler
        self.head = _head(width, num_classes) if num_classes else nn.Identity()
        side = architecture["image_size"]
        self.preprocessing = {"size": [side, side], "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}

    @staticmethod
    def check_config(pretrained: str | None = "default", options: Mapping[str, Any] | None = None, **rest: Any) -> None:
        """Raise `InputError` for arguments that are invalid whatever the data and the weights."""
        length = rest.get("prompt_length", 16)
        if rest.get("prompts") == "attention" and (length % 2 or length < 6):
            raise InputError("'model.prompt_length' must be even and at least 6, since keys and values get half each.")
        if options and pretrained:
            raise InputError("'model.options' shape a new model. Add model.pretrained=null, or leave them out.")
        settable = {key: value for key, value in SHAPE.items() if key not in _FROM_DATA}
        for key, value in (options or {}).items():
            if key not in settable:
                raise InputError(f"Unknown key 'model.options.{key}'. {suggest(key, settable, 'model.options.')}")
            coerce(value, PositiveInt if type(settable[key]) is int else type(settable[key]), f"model.options.{key}")
        shape = SHAPE | dict(options or {})
        for whole, part in (("hidden_size", "num_attention_heads"), ("image_size", "patch_size")):
            if shape[whole] % shape[part]:
                raise InputError(
                    f"'model.options.{whole}', {shape[whole]}, must be a multiple of {part}, {shape[part]}."
                )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        pixel_values: Tensor,
        pixel_mask: Tensor | None = None,
        missing: Tensor | None = None,
    ) -> Tensor:
        """Classify a batch of image-text pairs.

        Args:
            input_ids: (batch, length) token ids.
            attention_mask: (batch, length), 0 for padding.
            pixel_values: (batch, channels, height, width) images.
            pixel_mask: (batch, height, width), 0 for padding. None means no padding.
            missing: (batch,) codes that choose the prompts: 0 is complete, 1 lacks its text, and 2 its image.

        Returns:
            (batch, num_classes) logits, or the (batch, hidden_size) pooled vector if the model has no head.
        """
        tokens = self.encode(input_ids, attention_mask, pixel_values, pixel_mask, missing, first_only=True)
        return self.head(self.pooler(tokens.states))

    def encode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        pixel_values: Tensor,
        pixel_mask: Tensor | None = None,
        missing: Tensor | None = None,
        first_only: bool = False,
    ) -> Tokens:
        """Return the last layer's (batch, tokens, hidden_size) states, with their mask.

        The inputs are those of `forward`. `first_only` computes only the text's class token.
        """
        if not torch.jit.is_tracing() and min(pixel_values.shape[2:]) < self.backbone.patch_size:
            raise InputError(f"'data.image_size' must be at least the model's patch size, {self.backbone.patch_size}.")
        pixel_mask = torch.ones_like(pixel_values[:, 0]) if pixel_mask is None else pixel_mask
        tokens = self.backbone.embed(input_ids, attention_mask, pixel_values, pixel_mask)
        prompts = None
        if self.prompts is not None:
            codes = torch.zeros_like(input_ids[:, 0]) if missing is None else missing
            # Indexing would add up the gradients in an order that varies from run to run.
            prompts = nn.functional.embedding(codes, self.prompts.flatten(1)).unflatten(1, self.prompts.shape[1:])
        states = self.backbone(tokens, prompts, self.in_attention, first_only)
        return Tokens(states, tokens.mask[:, :1] if first_only else tokens.mask)


def _config_from_data(info: DataInfo | None) -> dict[str, int]:
    """Return the entries of `ViltConfig` that the data decides."""
    if info is None:
        return {}
    preprocessing = info.preprocessing
    if preprocessing.get("type") != "image_text":
        raise InputError("model=vilt needs pairs of an image and a text, as from data=image_text_table.")
    return {
        "vocab_size": preprocessing["tokenizer"]["vocab_size"],
        "max_position_embeddings": preprocessing["max_length"],
        "num_channels": preprocessing["channels"],
    }


def _require_fit(shape: Mapping[str, Any], needed: Mapping[str, int], name: str) -> None:
    """Raise `InputError` if the pretrained model has another vocabulary size or other channels than the data."""
    if needed and needed["vocab_size"] != shape["vocab_size"]:
        raise InputError(
            f"The data's tokenizer has {needed['vocab_size']:,} tokens, but the model from {name} has "
            f"{shape['vocab_size']:,}. Set data.tokenizer to the model's own, such as google-bert/bert-base-uncased."
        )
    if needed and needed["num_channels"] != shape["num_channels"]:
        raise InputError(f"'data.channels' must be {shape['num_channels']} for {name}.")


def _prompts(layers: int, length: int, width: int, in_attention: bool) -> nn.Parameter:
    """Build the (3, layers, length, width) prompts, one set for each `missing` code."""
    prompts = torch.zeros(len(_MARKED_TOKEN), layers, length, width)
    stride = length // 2 if in_attention else length  # the keys' half and the values' half each get a marked token
    for code, token in enumerate(_MARKED_TOKEN):
        prompts[code, :, token::stride] = 1
    return nn.Parameter(prompts)


def _head(width: int, classes: int) -> nn.Module:
    first = nn.Linear(width, 2 * width)
    last = nn.Linear(2 * width, classes)
    for layer in (first, last):
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(first, nn.LayerNorm(2 * width), nn.GELU(), last)
