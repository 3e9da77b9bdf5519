"""ViLT, its prompts and its head."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from trainctl.core.info import DataInfo
from trainctl.core.schema import Fraction, PositiveInt, Range, coerce
from trainctl.models.hub import transformers
from trainctl.models.vilt.backbone import Backbone, Tokens
from trainctl.models.vilt.sources import SHAPE, Weights, fill, read_start
from trainctl.utils.errors import InputError, suggest

_FROM_DATA = ("vocab_size", "max_position_embeddings", "num_channels")
_MARKED = (0, 2, 1)  # by missing code, the prompt token that starts at one


class Vilt(nn.Module):
    """A classifier of image-text pairs. Without classes it has no head, and gives the pooled vector.

    `pretrained` is a ViLT or a ViT, on the hub or in a folder, or a run of this model. A ViT knows no text, so BERT's
    `text_embeddings` are added to it. Without `pretrained`, `options` change the shape from ViLT-B/32's.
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
            needed = _needed_by(data_info)
            if pretrained:
                shape, weights = read_start(pretrained, text_embeddings, data_info)
                _require_fit(shape, needed, pretrained)
            architecture = (shape if pretrained else SHAPE | (options or {})) | needed
        self.architecture = architecture
        width, depth = architecture["hidden_size"], architecture["num_hidden_layers"]
        prompted = prompts in ("input", "attention")
        if prompted and prompt_layers > depth:
            raise InputError(f"'model.prompt_layers' is {prompt_layers}, but the model has only {depth} layers.")

        library = transformers()
        vilt = library.ViltModel(library.ViltConfig(**architecture, hidden_dropout_prob=dropout))
        if weights is None:  # `transformers` leaves these at zero
            nn.init.normal_(vilt.embeddings.position_embeddings, std=0.02)
        else:
            fill(vilt, weights, str(pretrained))
        spare = {} if num_classes else weights or {}
        self.pretrained_heads = {key: spare[key].clone() for key in spare if key.startswith(("mlm_", "itm_"))}
        """For a pre-training objective to take."""
        self.in_attention = prompts == "attention"
        self.backbone = Backbone(vilt)
        self.prompts = _prompts(prompt_layers, prompt_length, width, self.in_attention) if prompted else None
        for layer in vilt.encoder.layer[:prompt_layers] if prompts == "input" else ():
            # A new prompt has no variance, so its gradient goes as 1 / sqrt(eps). The hub's 1e-12 would overflow fp16.
            layer.layernorm_before.eps = max(layer.layernorm_before.eps, SHAPE["layer_norm_eps"])
        self.pooler = vilt.pooler
        self.head = _head(width, num_classes) if num_classes else nn.Identity()
        side = architecture["image_size"]
        self.preprocessing = {"size": [side, side], "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}

    @staticmethod
    def check_config(pretrained: str | None = "default", options: Mapping[str, Any] | None = None, **rest: Any) -> None:
        if rest.get("prompts") == "attention" and ((length := rest.get("prompt_length", 16)) % 2 or length < 6):
            raise InputError("'model.prompt_length' must be even and at least 6, since keys and values get half each.")
        if options and pretrained:
            raise InputError("'model.options' shape a new model. Add model.pretrained=null, or leave them out.")
        free = {key: value for key, value in SHAPE.items() if key not in _FROM_DATA}
        for key, value in (options or {}).items():
            if key not in free:
                raise InputError(f"Unknown key 'model.options.{key}'. {suggest(key, free, 'model.options.')}")
            coerce(value, PositiveInt if type(free[key]) is int else type(free[key]), f"model.options.{key}")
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
        """`missing` chooses each sample's prompts: 0 is complete, 1 lacks its text, and 2 its image."""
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
        """The last layer's state for each token. `first_only` computes only the text's class token."""
        if not torch.jit.is_tracing() and min(pixel_values.shape[2:]) < self.backbone.patch_size:
            raise InputError(f"'data.image_size' must be at least the model's patch size, {self.backbone.patch_size}.")
        pixel_mask = torch.ones_like(pixel_values[:, 0]) if pixel_mask is None else pixel_mask
        tokens, prompts = self.backbone.embed(input_ids, attention_mask, pixel_values, pixel_mask), None
        if self.prompts is not None:
            codes = torch.zeros_like(input_ids[:, 0]) if missing is None else missing
            # Indexing would add up the gradients in an order that varies from run to run.
            prompts = nn.functional.embedding(codes, self.prompts.flatten(1)).unflatten(1, self.prompts.shape[1:])
        states = self.backbone(tokens, prompts, self.in_attention, first_only)
        return Tokens(states, tokens.mask[:, :1] if first_only else tokens.mask)


def _needed_by(info: DataInfo | None) -> dict[str, int]:
    if info is None:
        return {}
    if (wanted := info.preprocessing).get("type") != "image_text":
        raise InputError("model=vilt needs pairs of an image and a text, as from data=image_text_table.")
    return dict(
        zip(_FROM_DATA, (wanted["tokenizer"]["vocab_size"], wanted["max_length"], wanted["channels"]), strict=True)
    )


def _require_fit(shape: Mapping[str, Any], needed: Mapping[str, int], name: str) -> None:
    if needed and needed["vocab_size"] != shape["vocab_size"]:
        raise InputError(
            f"The data's tokenizer has {needed['vocab_size']:,} tokens, but the model from {name} has "
            f"{shape['vocab_size']:,}. Set data.tokenizer to the model's own, such as google-bert/bert-base-uncased."
        )
    if needed and needed["num_channels"] != shape["num_channels"]:
        raise InputError(f"'data.channels' must be {shape['num_channels']} for {name}.")


def _prompts(layers: int, length: int, width: int, in_attention: bool) -> nn.Parameter:
    prompts = torch.zeros(len(_MARKED), layers, length, width)
    for code, token in enumerate(_MARKED):
        prompts[code, :, token :: length // 2 if in_attention else length] = 1
    return nn.Parameter(prompts)


def _head(width: int, classes: int) -> nn.Module:
    first, last = nn.Linear(width, 2 * width), nn.Linear(2 * width, classes)
    for layer in (first, last):
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(first, nn.LayerNorm(2 * width), nn.GELU(), last)
