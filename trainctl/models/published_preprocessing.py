"""The pixels that a pretrained image model wants, where it was made by its own library and not by trainctl."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainctl.models.hub import quietly, transformers
from trainctl.models.pretrained import preprocessing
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
    found = None
    if target.startswith("timm.") and node.get("pretrained"):
        found = of_timm(model, node.get("img_size"))
    elif target.startswith("torchvision.models.") and isinstance(node.get("weights"), str):
        import torchvision

        published = torchvision.models.get_model_weights(node.get("name") or target.rpartition(".")[2])
        found = of_torchvision(published.verify(node["weights"]))  # type: ignore[attr-defined]
    elif (vision := next(filter(_is_pretrained_vision_model, model.modules()), None)) is not None:
        found = _of_transformers(vision)
    if found:
        model.preprocessing = found  # type: ignore[assignment]


def of_timm(model: Any, size: Any = None, channels: int = 3) -> dict[str, Any]:
    import timm

    known = timm.data.resolve_data_config(pretrained_cfg=model.pretrained_cfg)
    size = size or known["input_size"][1:]
    size = [size, size] if isinstance(size, int) else size
    found = preprocessing(size, known["crop_pct"], known["interpolation"], known["mean"], known["std"], channels)
    return found | {"crop_mode": known["crop_mode"]}


def of_torchvision(weights: Any, channels: int = 3) -> dict[str, Any]:
    known = weights.transforms()
    side = known.crop_size[0]
    ratio = side / known.resize_size[0]
    return preprocessing([side, side], ratio, known.interpolation.value, known.mean, known.std, channels)


def _is_pretrained_vision_model(module: nn.Module) -> bool:
    return getattr(module, "main_input_name", None) == "pixel_values" and bool(getattr(module, "name_or_path", None))


def _of_transformers(model: Any) -> dict[str, Any] | None:
    try:
        with quietly():
            processor = transformers().AutoImageProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):
        log.warning(f"{model.name_or_path} does not state its preprocessing. Set data.mean and data.std to match it.")
        return None
    stated = processor.to_dict()
    size = {key: value for key, value in dict(stated.get("size") or {}).items() if value}
    crop = dict(stated.get("crop_size") or {}) if stated.get("do_center_crop") else {}
    if "shortest_edge" in size:
        side = size["shortest_edge"]
        sides = [crop.get("height") or side, crop.get("width") or side]
        ratio, mode = sides[0] / side, "center"
        if stated.get("crop_pct"):  # ConvNeXt's way, which has no crop from 384 pixels on
            ratio, mode = (stated["crop_pct"], "center") if side < 384 else (1.0, "squash")
    elif "height" in size:
        sides = [crop.get("height") or size["height"], crop.get("width") or size["width"]]
        ratio, mode = sides[0] / size["height"], "squash"
    else:
        return None
    # trainctl's mean and deviation apply to pixels from 0 to 1.
    scale = 255 * stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 255
    normalises = stated.get("do_normalize", True)
    mean = [value / scale for value in (_per_channel(stated["image_mean"]) if normalises else [0.0])]
    std = [value / scale for value in (_per_channel(stated["image_std"]) if normalises else [1.0])]
    interpolation = _RESAMPLING[int(stated.get("resample", 2))]
    return preprocessing(sides, ratio, interpolation, mean, std, 3) | {"crop_mode": mode}


def _per_channel(values: Any) -> list[float]:
    return [values] if isinstance(values, int | float) else list(values)
