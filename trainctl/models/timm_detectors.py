"""torchvision's FCOS, RetinaNet and Faster R-CNN on a feature pyramid over any timm backbone."""

from collections import OrderedDict
from functools import partial
from typing import Annotated, Any, Literal

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

from trainctl.core.schema import PositiveInt, Range
from trainctl.models.timm_backbones import check_backbone, fetching_backbone
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

Architecture = Literal["fcos", "retinanet", "faster_rcnn"]

_STRIDES = (8, 16, 32)
_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_GROUPS = 32  # of the GroupNorm in torchvision's heads
_POOLED_SIDE = 7
_WIDEST_BOX_HEAD = 1024
# With torchvision's 2,000 proposals and 512 samples an image, the second stage takes longer than a small backbone.
_FEWER_PROPOSALS = {
    "rpn_pre_nms_top_n_train": 300,
    "rpn_post_nms_top_n_train": 200,
    "rpn_pre_nms_top_n_test": 300,
    "rpn_post_nms_top_n_test": 300,
    "box_batch_size_per_image": 96,
    "box_positive_fraction": 0.5,
}
_FIRST_DISTANCE = 2.0  # from a location to its box's sides, in strides


class Pyramid(nn.Module):
    """A backbone's features at strides 8, 16 and 32, each with the same number of channels.

    Args:
        body: A timm model that was made with `features_only`.
        channels: The width of each level.
    """

    def __init__(self, body: Any, channels: int) -> None:
        super().__init__()
        reductions = body.feature_info.reduction()
        self._levels = [reductions.index(stride) for stride in _STRIDES]
        self._channels_come_last = getattr(body, "output_fmt", None) == "NHWC"
        self.body = body
        self.fpn = FeaturePyramidNetwork([body.feature_info.channels()[level] for level in self._levels], channels)
        self.out_channels = channels

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.body(images)
        levels = [features[level] for level in self._levels]
        if self._channels_come_last:
            levels = [level.permute(0, 3, 1, 2) for level in levels]
        return self.fpn(OrderedDict((str(index), level) for index, level in enumerate(levels)))


def timm_detector(
    num_classes: PositiveInt,
    name: Architecture = "faster_rcnn",
    backbone: str = "mobilenetv3_large_100.ra_in1k",
    pretrained: bool = True,
    channels: Annotated[int, Range(_GROUPS)] = 64,
    options: dict[str, Any] | None = None,
    restored: bool = False,
) -> nn.Module:
    """Build a torchvision detector on a timm backbone.

    Args:
        num_classes: The number of classes, with one for the background.
        name: The kind of detector.
        backbone: A timm model with features at strides 8, 16 and 32.
        pretrained: Download the backbone's weights. The rest starts at random.
        channels: The width of the pyramid and the heads, a multiple of 32.
        options: Further arguments for torchvision's class, such as `box_nms_thresh`.
        restored: The model is about to be given a checkpoint's weights, so none are downloaded.
    """
    _check_config(backbone, pretrained, channels)
    timm = require("timm", "vision")
    downloads = pretrained and not restored
    with fetching_backbone(backbone, downloads):
        body = timm.create_model(backbone, pretrained=downloads, features_only=True)
    if not set(_STRIDES) <= set(body.feature_info.reduction()):
        raise InputError(f"'model.backbone': {backbone} has no features at strides 8, 16 and 32, as a pyramid needs.")
    statistics = {"image_mean": list(body.pretrained_cfg["mean"]), "image_std": list(body.pretrained_cfg["std"])}
    build = {"fcos": _fcos, "retinanet": _retinanet, "faster_rcnn": _faster_rcnn}[name]
    return build(Pyramid(body, channels), num_classes, statistics | (options or {}))


def _fcos(pyramid: Pyramid, num_classes: int, options: dict[str, Any]) -> nn.Module:
    anchors = AnchorGenerator([(stride,) for stride in _STRIDES], [(1.0,)] * len(_STRIDES))
    head = FCOSHead(pyramid.out_channels, 1, num_classes, num_convs=2)
    # The distances pass a ReLU. From torchvision's start at 0, half of them would get no gradient.
    nn.init.constant_(head.regression_head.bbox_reg.bias, _FIRST_DISTANCE)
    return detection.FCOS(pyramid, num_classes, anchor_generator=anchors, head=head, **{"score_thresh": 0.05} | options)


def _retinanet(pyramid: Pyramid, num_classes: int, options: dict[str, Any]) -> nn.Module:
    anchors = _anchors()
    per_location = anchors.num_anchors_per_location()[0]
    head = RetinaNetHead(pyramid.out_channels, per_location, num_classes, partial(nn.GroupNorm, _GROUPS))
    return detection.RetinaNet(pyramid, num_classes, anchor_generator=anchors, head=head, **options)


def _faster_rcnn(pyramid: Pyramid, num_classes: int, options: dict[str, Any]) -> nn.Module:
    pool = MultiScaleRoIAlign(
        [str(level) for level in range(len(_STRIDES))], output_size=_POOLED_SIDE, sampling_ratio=2
    )
    width = min(8 * pyramid.out_channels, _WIDEST_BOX_HEAD)
    parts = {
        "rpn_anchor_generator": _anchors(),
        "box_roi_pool": pool,
        "box_head": TwoMLPHead(pyramid.out_channels * _POOLED_SIDE**2, width),
        "box_predictor": FastRCNNPredictor(width, num_classes),
    }
    return detection.FasterRCNN(pyramid, **parts | _FEWER_PROPOSALS | options)


def _anchors() -> AnchorGenerator:
    """Return anchors from 16 to 512 pixels, since the pyramid has three levels where torchvision's has five."""
    return AnchorGenerator([(16, 24, 36), (48, 72, 108), (160, 280, 512)], [_ASPECT_RATIOS] * len(_STRIDES))


def _check_config(
    backbone: str = "mobilenetv3_large_100.ra_in1k", pretrained: bool = True, channels: int = 64, **_: Any
) -> None:
    check_backbone(backbone, pretrained)
    if channels % _GROUPS:
        raise InputError(f"'model.channels' must be a multiple of {_GROUPS}, not {channels}.")


timm_detector.check_config = _check_config  # type: ignore[attr-defined]
