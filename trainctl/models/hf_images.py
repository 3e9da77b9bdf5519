"""What Hugging Face's image classifiers need besides the steps that they share with text models."""

from functools import partial
from typing import Any

import torch
from torch import nn

from trainctl.core.info import DataInfo
from trainctl.models.hub import transformers
from trainctl.utils.calling import parameters
from trainctl.utils.errors import InputError
from trainctl.utils.messages import log

IMAGE_CLASSIFIER = "AutoModelForImageClassification"

_RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}


def takes_only_images(info: DataInfo) -> bool:
    """Return whether the data's inputs are images without a text."""
    return "tokenizer" not in info.preprocessing and len(info.input_shape or ()) == 3


def fit_to_images(config: Any, name: str, pretrained: bool, info: DataInfo) -> None:
    """Give a new model's config the images' channels and size, and refuse what a pretrained one cannot take."""
    if type(config) not in getattr(transformers(), IMAGE_CLASSIFIER)._model_mapping:
        raise InputError(f"The data is images, and '{name}' is no image model. Try facebook/dinov2-small.")
    assert info.input_shape is not None
    channels, height, width = info.input_shape
    if not pretrained:
        config.num_channels = channels
        if hasattr(config, "image_size"):
            config.image_size = height if height == width else [height, width]
    elif channels != getattr(config, "num_channels", channels):
        raise InputError(f"'{name}' takes images with {config.num_channels} channels. Set data.channels to that.")


def guard_image_size(model: Any) -> None:
    """Have a model whose position embeddings fix the image size, such as ViT, name the key for a wrong one."""
    embeddings: Any = getattr(model.base_model, "embeddings", None)
    has_positions = getattr(embeddings, "position_embeddings", None) is not None
    if has_positions and "interpolate_pos_encoding" in parameters(model.forward):
        size = model.config.image_size
        embeddings.register_forward_pre_hook(partial(_require_size, [size, size] if isinstance(size, int) else size))


def _require_size(size: list[int], module: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
    if arguments and not torch.jit.is_tracing() and list(arguments[0].shape[2:]) != list(size):
        advice = "Leave out data.image_size, and any algorithm that resizes."
        raise InputError(f"The model takes only images of {size[0]}x{size[1]}. {advice}")


def image_processor(info: DataInfo) -> Any:
    """Return an image processor of `transformers` that does what the run's preprocessing does, or None if none can."""
    settings = info.preprocessing
    if "mean" not in settings:
        return None
    height, width = settings["size"]
    ratio = settings.get("crop_ratio", 1.0)
    mode = settings.get("crop_mode", "center")
    if mode == "border" or (mode == "center" and height != width):
        log.warning("The folder has no image processor: those of transformers cannot crop images as this run did.")
        return None
    scaled = {"height": int(height / ratio), "width": int(width / ratio)}
    return transformers().BitImageProcessor(
        size=scaled if mode == "squash" else {"shortest_edge": scaled["height"]},
        crop_size={"height": height, "width": width},
        resample=_RESAMPLING[settings.get("interpolation", "bilinear")],
        image_mean=settings["mean"],
        image_std=settings["std"],
        do_convert_rgb=settings["channels"] == 3,
    )
