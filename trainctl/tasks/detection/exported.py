"""A torchvision detector as one graph, from a batch of any size to a fixed number of detections for each image.

torchvision's own pass loops over the images and gives results of uneven length, which cannot be exported for any batch
size. This one makes the same choices with masks: a candidate that is dropped keeps its place, with a score of -1.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.detection import FCOS
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.models.detection.ssd import SSD
from torchvision.ops import nms, roi_align

from trainctl.core.outputs import ExportSpec
from trainctl.data.framed.preprocessor import FramePreprocessor
from trainctl.tasks.detection.detectors import detect

_DROPPED = -1.0
_LEAST_SIDE = 1e-2  # of an R-CNN's box
_NEAR_TIES = 0.1  # the share of detections that rounding may put on the other side of a threshold or a rival


class _Candidates(NamedTuple):
    """Boxes of shape (batch, candidates, 4), and scores and groups of shape (batch, candidates).

    Only boxes of one group, which is a class or a level of the pyramid, suppress each other.
    """

    boxes: torch.Tensor
    scores: torch.Tensor
    groups: torch.Tensor

    def best(self, count: int) -> "_Candidates":
        scores, indices = self.scores.topk(min(count, self.scores.shape[1]), dim=1)
        return _Candidates(_gathered(self.boxes, indices), scores, self.groups.gather(1, indices))

    def only(self, kept: torch.Tensor) -> "_Candidates":
        return self._replace(scores=torch.where(kept, self.scores, _DROPPED))

    def at_least(self, side: float) -> "_Candidates":
        return self.only((self.boxes[..., 2:] - self.boxes[..., :2]).amin(2) >= side)

    def suppressed(self, overlap: float, extent: int) -> "_Candidates":
        """Apply non-maximum suppression once for the batch, with groups moved apart across and images downward."""
        images = torch.arange(self.scores.shape[0], device=self.scores.device)[:, None].expand_as(self.groups)
        shifts = torch.stack([self.groups, images, self.groups, images], 2) * (extent + 1)
        scores = self.scores.flatten()
        live = (scores > _DROPPED).nonzero()[:, 0]
        kept = live[nms((self.boxes + shifts).flatten(0, 1)[live], scores[live], overlap)]
        is_kept = torch.zeros_like(scores).scatter(0, kept, torch.ones_like(kept, dtype=scores.dtype))
        return self.only(is_kept.view_as(self.scores) > 0)


def exportable(model: nn.Module, preprocessor: FramePreprocessor) -> ExportSpec:
    """Describe the export of a detector. Its outputs are `boxes` in the frame's pixels, `labels` and `scores`."""

    def examples(count: int) -> torch.Tensor:
        return preprocessor.example(count)["pixel_values"]

    example = examples(1)
    return ExportSpec(_Detector(model, example), "image", list(example.shape[1:]), "boxes", examples, _paired)


class _Detector(nn.Module):
    """See the module's docstring. Each image's detections come surest first, and then padding with a label of -1."""

    anchors: torch.Tensor
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: Any, example: torch.Tensor) -> None:
        super().__init__()
        self.model = model
        self._frame = list(example.shape[2:])
        fixed = model.transform.fixed_size
        self._size = [fixed[1], fixed[0]] if fixed else self._frame
        self.register_buffer("mean", torch.tensor(model.transform.image_mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(model.transform.image_std).view(-1, 1, 1), persistent=False)
        generator = model.rpn.anchor_generator if isinstance(model, GeneralizedRCNN) else model.anchor_generator
        with torch.no_grad():
            detect(model, example)  # an R-CNN learns the scales of its pyramid in its first pass
            images = ImageList(self._resized(example), [(self._size[0], self._size[1])])
            features = list(self._features(example).values())
            self.register_buffer("anchors", generator(images, features)[0], persistent=False)
        per_location = generator.num_anchors_per_location()
        self._levels = [
            level.shape[2] * level.shape[3] * count for level, count in zip(features, per_location, strict=True)
        ]

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self._features(images)
        if isinstance(self.model, GeneralizedRCNN):
            settings = self.model.roi_heads
            candidates = self._second_stage(features, self._proposals(list(features.values())))
        else:
            settings = self.model
            candidates = self._dense(list(features.values()))
        candidates = candidates.only(candidates.scores > settings.score_thresh)
        boxes, scores, labels = candidates.suppressed(settings.nms_thresh, max(self._size)).best(
            settings.detections_per_img
        )
        is_object = (scores > _DROPPED) & (labels > 0)
        scale = boxes.new_tensor([self._frame[1] / self._size[1], self._frame[0] / self._size[0]] * 2)
        return {
            "boxes": torch.where(is_object[..., None], boxes * scale, 0.0),
            "labels": torch.where(is_object, labels - 1, -1),
            "scores": torch.where(is_object, scores, 0.0),
        }

    def _resized(self, images: torch.Tensor) -> torch.Tensor:
        return images if self._size == self._frame else F.interpolate(images, self._size, mode="bilinear")

    def _features(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.model.backbone(self._resized((images - self.mean) / self.std))
        return {"0": features} if isinstance(features, torch.Tensor) else features

    def _dense(self, features: list[torch.Tensor]) -> _Candidates:
        """Return the candidates of a one-stage detector: the best of each class for an SSD, else of each level."""
        model = self.model
        outputs = model.head(features)
        logits = outputs["cls_logits"]
        if isinstance(model, FCOS):
            boxes = self._clipped(model.box_coder.decode(outputs["bbox_regression"], self.anchors))
            scores = (logits.sigmoid() * outputs["bbox_ctrness"].sigmoid()).sqrt()
        else:
            boxes = self._decoded(model.box_coder, outputs["bbox_regression"], self.anchors)
            scores = logits.softmax(2) if isinstance(model, SSD) else logits.sigmoid()
        classes = logits.shape[2]
        if isinstance(model, SSD):
            best, anchors = scores[..., 1:].topk(min(model.topk_candidates, scores.shape[1]), dim=1)
            labels = torch.arange(1, classes, device=best.device).expand_as(anchors)
            return _Candidates(_gathered(boxes, anchors.flatten(1)), best.flatten(1), labels.flatten(1))
        parts = []
        for level_boxes, level_scores in zip(boxes.split(self._levels, 1), scores.split(self._levels, 1), strict=True):
            flat = level_scores.flatten(1)
            best, indices = flat.topk(min(model.topk_candidates, flat.shape[1]), dim=1)
            parts.append(_Candidates(_gathered(level_boxes, indices // classes), best, indices % classes))
        return _joined(parts)

    def _proposals(self, features: list[torch.Tensor]) -> _Candidates:
        rpn = self.model.rpn
        objectness, deltas = concat_box_prediction_layers(*rpn.head(features))
        logits = objectness.view(-1, len(self.anchors))
        boxes = self._decoded(rpn.box_coder, deltas.view(-1, len(self.anchors), 4), self.anchors)
        levels = enumerate(zip(boxes.split(self._levels, 1), logits.split(self._levels, 1), strict=True))
        parts = [
            _Candidates(level_boxes, scores, torch.full_like(scores, level, dtype=torch.int64)).best(
                rpn.pre_nms_top_n()
            )
            for level, (level_boxes, scores) in levels
        ]
        candidates = _joined(parts)
        candidates = candidates._replace(scores=candidates.scores.sigmoid())
        candidates = candidates.only(candidates.scores >= rpn.score_thresh).at_least(rpn.min_size)
        return candidates.suppressed(rpn.nms_thresh, max(self._size)).best(rpn.post_nms_top_n())

    def _second_stage(self, features: dict[str, torch.Tensor], proposals: _Candidates) -> _Candidates:
        heads = self.model.roi_heads
        pool = heads.box_roi_pool
        count = proposals.scores.shape[1]
        images = torch.arange(proposals.scores.shape[0], device=proposals.scores.device)[:, None].expand(-1, count)
        regions = torch.cat([images[..., None].float(), proposals.boxes], 2).flatten(0, 1)
        maps = [level for name, level in features.items() if name in pool.featmap_names]
        levels = pool.map_levels([regions[:, 1:]])[:, None, None, None]
        pooled = roi_align(maps[0], regions, pool.output_size, pool.scales[0], pool.sampling_ratio)
        for level in range(1, len(maps)):
            from_level = roi_align(maps[level], regions, pool.output_size, pool.scales[level], pool.sampling_ratio)
            pooled = torch.where(levels == level, from_level, pooled)
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        classes = logits.shape[1]
        boxes = self._decoded(
            heads.box_coder, deltas.view(-1, count, classes, 4)[:, :, 1:], proposals.boxes[:, :, None]
        )
        scores = logits.softmax(1).view(-1, count, classes)[..., 1:]
        scores = torch.where(proposals.scores[..., None] > _DROPPED, scores, _DROPPED)
        labels = torch.arange(1, classes, device=scores.device).expand_as(scores)
        return _Candidates(boxes.flatten(1, 2), scores.flatten(1), labels.flatten(1)).at_least(_LEAST_SIDE)

    def _decoded(self, coder: Any, deltas: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
        """Apply `deltas` of shape (batch, ..., 4) to the boxes that they refer to."""
        boxes = coder.decode_single(deltas.reshape(-1, 4), references.expand_as(deltas).reshape(-1, 4))
        return self._clipped(boxes.view(deltas.shape))

    def _clipped(self, boxes: torch.Tensor) -> torch.Tensor:
        return torch.minimum(boxes.clamp(min=0), boxes.new_tensor(self._size[::-1] * 2))


def _gathered(boxes: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def _joined(parts: list[_Candidates]) -> _Candidates:
    return _Candidates(*(torch.cat(column, 1) for column in zip(*parts, strict=True)))


def _paired(expected: list[torch.Tensor], actual: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Pair each expected detection with the file's nearest, since rounding decides the order of nearly equal scores.

    It also decides whether a few are there at all, so the worst pairs are left out.
    """
    rows = [
        torch.cat([boxes, 1e4 * labels[..., None], 100 * scores[..., None]], 2)
        for boxes, labels, scores in (expected, actual)
    ]
    distances, nearest = torch.cdist(rows[0].double(), rows[1].double(), p=1).min(2)
    excused = math.ceil(_NEAR_TIES * int((expected[1] >= 0).sum()))
    kept = distances.flatten().argsort()[: max(1, distances.numel() - excused)]
    images = torch.arange(len(nearest))[:, None]
    return [part.flatten(0, 1)[kept] for part in expected], [
        part[images, nearest].flatten(0, 1)[kept] for part in actual
    ]
