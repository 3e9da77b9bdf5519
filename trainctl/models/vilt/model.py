"""ViLT, its prompts and its head."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from trainctl.core.info import DataInfo
from trainctl.core.schema import Fraction, PositiveInt, Range, coerce
from trainctl.models.hub import transformers
from trainctl.models.vilt.backbone import Backbone, HiddenPatches, Tokens, joined
from trainctl.models.vilt.hugging_face import hugging_face_parts
from trainctl.models.vilt.sources import SHAPE, Pretrained, Weights, load_pretrained, read_pretrained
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

    images_per_sample: ClassVar[int] = 1
    hugging_face_class: ClassVar[str] = "ViltForQuestionAnswering"
    """The class of `transformers` that has the same head."""
    hugging_face_head: ClassVar[str] = "classifier"
    """What that class calls the head."""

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
        source: Pretrained | None = None
        if architecture is None:
            needed = _config_from_data(data_info, self.images_per_sample)
            if pretrained:
                source = read_pretrained(pretrained, text_embeddings, data_info)
                shape = source.shape
                _require_fit(shape, needed, pretrained)
            else:
                shape = SHAPE | (options or {})
            modalities = max(shape["modality_type_vocab_size"], 1 + self.images_per_sample)
            architecture = shape | needed | {"modality_type_vocab_size": modalities}
        self.architecture = architecture
        width = architecture["hidden_size"]
        depth = architecture["num_hidden_layers"]
        prompted = prompts in ("input", "attention")
        if prompted and prompt_layers > depth:
            raise InputError(f"'model.prompt_layers' is {prompt_layers}, but the model has only {depth} layers.")

        library = transformers()
        vilt = library.ViltModel(library.ViltConfig(**architecture, hidden_dropout_prob=dropout))
        if source is None:  # `transformers` leaves these at zero
            nn.init.normal_(vilt.embeddings.position_embeddings, std=0.02)
        else:
            load_pretrained(vilt, source.weights, str(pretrained))
        self.pretrained_heads: Weights = {}
        """The weights of the published pre-training heads, for a pre-training objective to take."""
        if source and not num_classes:
            heads = source.weights.items()
            self.pretrained_heads = {key: value.clone() for key, value in heads if key.startswith(("mlm_", "itm_"))}
        self.in_attention = prompts == "attention"
        self.backbone = Backbone(vilt)
        self.prompts = _prompts(prompt_layers, prompt_length, width, self.in_attention) if prompted else None
        if prompts == "input":
            # A new prompt has no variance, so its gradient goes as 1 / sqrt(eps). The hub's 1e-12 would overflow fp16.
            for layer in vilt.encoder.layer[:prompt_layers]:
                layer.layernorm_before.eps = max(layer.layernorm_before.eps, SHAPE["layer_norm_eps"])
        self.pooler = vilt.pooler
        self.head = self._build_head(num_classes, source, data_info)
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
        hidden: HiddenPatches | None = None,
    ) -> Tokens:
        """Return the last layer's (batch, tokens, hidden_size) states, with their mask.

        The inputs are those of `forward`. `first_only` computes only the text's class token, and `hidden` replaces
        some of the patches.
        """
        image = self.backbone.embed_image(pixel_values, pixel_mask, hidden=hidden)
        return self.encode_tokens(self.backbone.embed_text(input_ids, attention_mask), image, missing, first_only)

    def encode_tokens(
        self, text: Tokens, image: Tokens, missing: Tensor | None = None, first_only: bool = False, padded: bool = True
    ) -> Tokens:
        """Do as `encode`, for texts and images that the backbone has embedded. `padded=False` promises no padding."""
        tokens = joined(text, image)
        prompts = None
        if self.prompts is not None:
            codes = torch.zeros_like(text.mask[:, 0], dtype=torch.int64) if missing is None else missing
            # Indexing would add up the gradients in an order that varies from run to run.
            prompts = nn.functional.embedding(codes, self.prompts.flatten(1)).unflatten(1, self.prompts.shape[1:])
        states = self.backbone(tokens, prompts, self.in_attention, first_only, padded)
        return Tokens(states, tokens.mask[:, :1] if first_only else tokens.mask)

    def to_hugging_face(self, info: DataInfo) -> list[Any]:
        """Return this model as one of `transformers`, and then its image processor, for `export --format hf`."""
        if self.prompts is not None:
            raise InputError("The ViLT of transformers has no prompts. Use onnx, pt2, torchscript or safetensors.")
        if isinstance(self.head, nn.Identity):
            return hugging_face_parts(self, "ViltModel", None, info)
        return hugging_face_parts(self, self.hugging_face_class, self.hugging_face_head, info)

    def _build_head(self, num_classes: int | None, pretrained: Pretrained | None, info: DataInfo | None) -> nn.Module:
        """Return the module that follows the pooler. `pretrained` is None for random or restored weights."""
        return classifier(self.architecture["hidden_size"], 2, num_classes) if num_classes else nn.Identity()


def _config_from_data(info: DataInfo | None, images_per_sample: int) -> dict[str, int]:
    """Return the entries of `ViltConfig` that the data decides."""
    if info is None:
        return {}
    preprocessing = info.preprocessing
    if not {"tokenizer", "channels"} <= preprocessing.keys():
        raise InputError("model=vilt needs pairs of an image and a text, as from data=image_text_table.")
    has_two_images = preprocessing["type"] == "image_pair_text"
    if has_two_images != (images_per_sample == 2):
        raise InputError("Two images with a text take data=image_pairs and model=vilt_visual_reasoning together.")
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


def classifier(width: int, growth: int, classes: int) -> nn.Sequential:
    """Return a new head with one hidden layer, which is `growth` times as wide as its input."""
    first = nn.Linear(width, growth * width)
    last = nn.Linear(growth * width, classes)
    for layer in (first, last):
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(first, nn.LayerNorm(growth * width), nn.GELU(), last)
