"""torchvision's detectors, by name."""

from typing import Any

import torchvision
from torch import nn

from trainctl.core.schema import PositiveInt
from trainctl.models.torchvision_models import load_fitting, published_weights
from trainctl.utils.errors import InputError, suggest


def torchvision_detector(
    name: str,
    num_classes: PositiveInt,
    pretrained: bool | str = True,
    options: dict[str, Any] | None = None,
    restored: bool = False,
) -> nn.Module:
    """Build a torchvision detector. Of Mask R-CNN and Keypoint R-CNN, only the boxes are trained.

    Args:
        name: The architecture, such as `fasterrcnn_resnet50_fpn_v2`.
        num_classes: The number of classes, with one for the background.
        pretrained: True downloads the default COCO weights, and a string names others. The layers that depend on the
            classes start at random.
        options: Further arguments for torchvision's builder, such as `box_detections_per_img`.
        restored: The model is about to be given a checkpoint's weights, so none are downloaded.
    """
    _check_config(name, pretrained, options)
    try:
        model = torchvision.models.get_model(name, num_classes=num_classes, weights_backbone=None, **options or {})
    except TypeError as error:
        raise InputError(f"'model.options' do not fit {name}: {error}") from None
    weights = published_weights(name, pretrained)
    if weights and not name.endswith("_v2") and not name.startswith("ssd"):
        _freeze_batchnorms(model)
    if weights and not restored:
        load_fitting(model, name, weights)
    return model


def _freeze_batchnorms(module: nn.Module) -> None:
    """Give the model the frozen statistics that these weights were trained with, as their own builder would."""
    for name, layer in module.named_children():
        if isinstance(layer, nn.BatchNorm2d):
            setattr(module, name, torchvision.ops.FrozenBatchNorm2d(layer.num_features, layer.eps))
        else:
            _freeze_batchnorms(layer)


def _check_config(name: str, pretrained: bool | str = True, options: dict[str, Any] | None = None, **_: Any) -> None:
    names = torchvision.models.list_models(torchvision.models.detection)
    if name not in names:
        raise InputError(f"'model.name': torchvision has no detector '{name}'. {suggest(name, names)}")
    if {"weights", "weights_backbone", "pretrained"} & set(options or {}):
        raise InputError("'model.options' cannot choose weights. Set model.pretrained to true, or to their name.")
    published_weights(name, pretrained)


torchvision_detector.check_config = _check_config  # type: ignore[attr-defined]
