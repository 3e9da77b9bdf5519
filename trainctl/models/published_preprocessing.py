"""The preprocessing that a pretrained image model was published with, read from the model's own library."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from trainctl.models.hub import quietly, transformers
from trainctl.utils.messages import log

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


def attach_preprocessing(model: nn.Module, node: Mapping[str, Any]) -> None:
    """Give the model a `preprocessing` attribute, if it has none and its weights' publisher states one.

    Args:
        model: The model.
        node: Its config, which says whether timm or torchvision gave it pretrained weights.
    """
    if hasattr(model, "preprocessing"):
        return
    target = str(node.get("_target_"))
    settings = None
    if target.startswith("timm.") and node.get("pretrained"):
        settings = timm_preprocessing(model, node.get("img_size"))
    elif target.startswith("torchvision.models.") and isinstance(node.get("weights"), str):
        import torchvision

        published = torchvision.models.get_model_weights(node.get("name") or target.rpartition(".")[2])
        settings = torchvision_preprocessing(published.verify(node["weights"]))  # type: ignore[attr-defined]
    elif node.get("pretrained", True):
        vision_model = next(filter(_is_pretrained_vision_model, model.modules()), None)
        if vision_model is not None:
            settings = _transformers_preprocessing(vision_model)
    if settings:
        model.preprocessing = settings  # type: ignore[assignment]


def timm_preprocessing(model: Any, size: Any = None, channels: int = 3) -> dict[str, Any]:
    """Return a timm model's preprocessing. `size` overrides its published image size."""
    import timm

    config = timm.data.resolve_data_config(pretrained_cfg=model.pretrained_cfg)
    size = size or config["input_size"][1:]
    size = [size, size] if isinstance(size, int) else size
    settings = _preprocessing(
        size, config["crop_pct"], config["interpolation"], config["mean"], config["std"], channels
    )
    return settings | {"crop_mode": config["crop_mode"]}


def torchvision_preprocessing(weights: Any, channels: int = 3) -> dict[str, Any]:
    """Return the preprocessing of a member of one of torchvision's weights enums."""
    transforms = weights.transforms()
    side = transforms.crop_size[0]
    ratio = side / transforms.resize_size[0]
    return _preprocessing(
        [side, side], ratio, transforms.interpolation.value, transforms.mean, transforms.std, channels
    )


def _preprocessing(
    size: Sequence[int],
    crop_ratio: float,
    interpolation: str,
    mean: Sequence[float],
    std: Sequence[float],
    channels: int,
) -> dict[str, Any]:
    """Build a `preprocessing` attribute, with the statistics spread over `channels` as the first filters are."""

    def spread(values: Sequence[float]) -> list[float]:
        return [sum(values) / len(values)] if channels == 1 else [values[c % len(values)] for c in range(channels)]

    return {
        "size": list(size),
        "crop_ratio": crop_ratio,
        "interpolation": interpolation,
        "mean": spread(mean),
        "std": spread(std),
    }


def _is_pretrained_vision_model(module: nn.Module) -> bool:
    return getattr(module, "main_input_name", None) == "pixel_values" and bool(getattr(module, "name_or_path", None))


def _transformers_preprocessing(model: Any) -> dict[str, Any] | None:
    """Return the preprocessing that a Hugging Face model's image processor states, or None if it is unknown."""
    try:
        with quietly():
            processor = transformers().AutoImageProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):
        log.warning(f"{model.name_or_path} does not state its preprocessing. Set data.mean and data.std to match it.")
        return None
    config = processor.to_dict()
    size = {key: value for key, value in dict(config.get("size") or {}).items() if value}
    crop = dict(config.get("crop_size") or {}) if config.get("do_center_crop") else {}
    if "shortest_edge" in size:
        side = size["shortest_edge"]
        sides = [crop.get("height") or side, crop.get("width") or side]
        ratio = sides[0] / side
        mode = "center"
        if config.get("crop_pct"):  # ConvNeXt's way, which has no crop from 384 pixels on
            ratio = config["crop_pct"] if side < 384 else 1.0
            mode = "center" if side < 384 else "squash"
    elif "height" in size:
        sides = [crop.get("height") or size["height"], crop.get("width") or size["width"]]
        ratio = sides[0] / size["height"]
        mode = "squash"
    else:
        return None
    # trainctl's mean and standard deviation apply to pixels from 0 to 1.
    scale = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    normalises = config.get("do_normalize", True)
    raw_mean = _per_channel(config["image_mean"]) if normalises else [0.0]
    raw_std = _per_channel(config["image_std"]) if normalises else [1.0]
    mean = [value / scale for value in raw_mean]
    std = [value / scale for value in raw_std]
    interpolation = _RESAMPLING[int(config.get("resample", 2))]
    return _preprocessing(sides, ratio, interpolation, mean, std, 3) | {"crop_mode": mode}


def _per_channel(values: Any) -> list[float]:
    return [values] if isinstance(values, int | float) else list(values)
