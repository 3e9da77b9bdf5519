"""The models of segmentation-models-pytorch, on any timm backbone."""

from typing import Any

from torch import nn

from trainctl.core.schema import PositiveInt
from trainctl.models.timm_backbones import check_backbone, fetching_backbone
from trainctl.utils.errors import InputError, suggest
from trainctl.utils.extras import require

_DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    # At the library's widths the decoder takes several times as long as a small backbone.
    "fpn": {"decoder_pyramid_channels": 64, "decoder_segmentation_channels": 32, "decoder_dropout": 0.0},
}


def smp_model(
    num_classes: PositiveInt,
    name: str = "fpn",
    backbone: str = "mobilenetv3_large_100.ra_in1k",
    pretrained: bool = True,
    options: dict[str, Any] | None = None,
    restored: bool = False,
) -> nn.Module:
    """Build a segmentation model, which has an `encoder`, a `decoder` and a `segmentation_head`.

    Args:
        num_classes: The number of classes.
        name: The decoder, such as `fpn`, `unet`, `deeplabv3plus` or `segformer`.
        backbone: The timm model that is the encoder.
        pretrained: Download the backbone's weights, and take their preprocessing. The rest starts at random.
        options: Further arguments for the library's class, such as `decoder_channels`.
        restored: The model is about to be given a checkpoint's weights, so none are downloaded.

    Returns:
        A model that maps (batch, 3, height, width) images to (batch, num_classes, height, width) logits.
    """
    _check_config(name, backbone, pretrained)
    smp = require("segmentation_models_pytorch", "vision")
    downloads = pretrained and not restored
    arguments = _DEFAULT_OPTIONS.get(name.lower(), {}) | (options or {})
    with fetching_backbone(backbone, downloads):
        model = smp.create_model(name, f"tu-{backbone}", downloads or None, classes=num_classes, **arguments)
    if pretrained:
        published = model.encoder.model.pretrained_cfg
        model.preprocessing = {"mean": list(published["mean"]), "std": list(published["std"])}
    return model


def _check_config(
    name: str = "fpn", backbone: str = "mobilenetv3_large_100.ra_in1k", pretrained: bool = True, **_: Any
) -> None:
    names = require("segmentation_models_pytorch", "vision").MODEL_ARCHITECTURES_MAPPING
    if name.lower() not in names:
        raise InputError(f"'model.name': there is no '{name}'. {suggest(name, names)}")
    check_backbone(backbone, pretrained)


smp_model.check_config = _check_config  # type: ignore[attr-defined]
