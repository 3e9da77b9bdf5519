"""Running torchvision's detectors so that their loss is a sum, and their sampling follows from each sample's seed.

A detector divides its losses by counts within one forward pass, and draws from the global RNG. Either would make the
update depend on how a step is split into microbatches and ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from trainctl.core.draws import address
from trainctl.utils.errors import InputError
from trainctl.utils.tree import map_tensors

Targets = list[dict[str, torch.Tensor]]
Detections = list[dict[str, torch.Tensor]]


class SummedLosses(NamedTuple):
    """A detector's losses by name, each a sum over `count` images or matched anchors."""

    sums: dict[str, torch.Tensor]
    count: torch.Tensor | int  # type: ignore[assignment]


def prepare_detector(model: nn.Module) -> None:
    """Refuse a model that is no torchvision detector, and take away the heads that need more than boxes to train."""
    if not isinstance(model, GeneralizedRCNN | RetinaNet | FCOS | SSD):
        raise InputError(
            f"task=detection needs one of torchvision's detectors, not a {type(model).__name__}. "
            "Use model=timm_detector or model=torchvision_detector."
        )
    if isinstance(model, GeneralizedRCNN):
        for kind in ("mask", "keypoint"):
            for part in ("roi_pool", "head", "predictor"):
                setattr(model.roi_heads, f"{kind}_{part}", None)


def count_outputs(model: Any) -> int | None:
    """Return how many classes a detector tells apart, with the background, or None if its head does not say."""
    if isinstance(model, GeneralizedRCNN):
        return getattr(getattr(model.roi_heads.box_predictor, "cls_score", None), "out_features", None)
    head = getattr(model.head, "classification_head", None)
    return getattr(head, "num_classes", None) or getattr(head, "num_columns", None)


def detect(model: Any, images: torch.Tensor) -> Detections:
    """Return the objects that a detector in evaluation mode finds in each image."""
    keep_size(model, images.shape[2:])
    with _coordinates_in_fp32(model):
        return model(list(images.unbind()))


def summed_losses(model: Any, images: torch.Tensor, targets: Targets, seeds: Sequence[int]) -> SummedLosses:
    """Return a detector's losses. In evaluation mode its layers stay in that mode.

    One pass on a whole step gives torchvision's own losses, unless an R-CNN has too few proposals to fill its samples.
    """
    keep_size(model, images.shape[2:])

    def run() -> dict[str, torch.Tensor]:
        return model(list(images.unbind()), targets)

    with _coordinates_in_fp32(model), ExitStack() as stack:
        stages = [model.rpn, model.roi_heads] if isinstance(model, GeneralizedRCNN) else []
        for module in (model, *stages):
            stack.enter_context(_replaced(module, "training", True))
        if isinstance(model, GeneralizedRCNN):
            return _over_samples(model, run, seeds)
        if isinstance(model, RetinaNet):  # it takes the mean over images of each one's own mean
            return SummedLosses({name: loss * len(images) for name, loss in run().items()}, len(images))
        return _over_matches(model if isinstance(model, SSD) else model.head, run)


@contextmanager
def sharing_features(model: Any) -> Iterator[None]:
    """Let a second pass on the same images reuse what the backbone and the dense head computed in the first."""
    head = model.rpn.head if isinstance(model, GeneralizedRCNN) else model.head
    with (
        _replaced(model.backbone, "forward", _once(model.backbone.forward)),
        _replaced(head, "forward", _once(head.forward)),
    ):
        yield


def keep_size(model: Any, size: Sequence[int]) -> None:
    """Stop the detector from scaling images to its own 800 pixels. An SSD keeps the fixed size of its anchors."""
    model.transform.min_size = (min(size),)
    model.transform.max_size = max(size)


@contextmanager
def _coordinates_in_fp32(model: Any) -> Iterator[None]:
    """Keep anchors and boxes out of mixed precision, in which a coordinate of 600 would be a multiple of 4.

    torchvision makes anchors of the features' type, and decodes boxes in that of the heads' outputs.
    """
    if isinstance(model, GeneralizedRCNN):
        generator = model.rpn.anchor_generator
        heads = [model.rpn.head, model.roi_heads.box_predictor]
    else:
        generator = model.anchor_generator
        heads = [model.head]

    def as_shapes(_: nn.Module, arguments: tuple[Any, list[torch.Tensor]]) -> tuple[Any, list[torch.Tensor]]:
        images, features = arguments
        return images, [level.new_empty((0, 0, *level.shape[2:]), dtype=torch.float32) for level in features]

    with ExitStack() as hooks:
        hooks.enter_context(generator.register_forward_pre_hook(as_shapes))
        for head in heads:
            hooks.enter_context(
                head.register_forward_hook(lambda _, __, result: map_tensors(torch.Tensor.float, result))
            )
        yield


def _over_matches(owner: Any, run: Callable[[], dict[str, torch.Tensor]]) -> SummedLosses:
    """Undo the division by the number of anchors that match a box, which FCOS and SSD make."""
    compute_loss = owner.compute_loss
    counts = []

    def counting(targets: Any, head_outputs: Any, anchors: Any, matched: list[torch.Tensor]) -> Any:
        counts.append((torch.cat(matched) >= 0).sum())
        return compute_loss(targets, head_outputs, anchors, matched)

    with _replaced(owner, "compute_loss", counting):
        losses = run()
    (count,) = counts
    return SummedLosses({name: loss * count.clamp(min=1) for name, loss in losses.items()}, count)


def _over_samples(model: Any, run: Callable[[], dict[str, torch.Tensor]], seeds: Sequence[int]) -> SummedLosses:
    """Count each stage of an R-CNN in full samples, of which an image gives at most one."""
    anchors = _SeededSampler(model.rpn.fg_bg_sampler, seeds, "anchors")
    proposals = _SeededSampler(model.roi_heads.fg_bg_sampler, seeds, "proposals")
    with _replaced(model.rpn, "fg_bg_sampler", anchors), _replaced(model.roi_heads, "fg_bg_sampler", proposals):
        losses = run()
    first_stage = ("loss_objectness", "loss_rpn_box_reg")
    sums = {name: loss * (anchors if name in first_stage else proposals).full_samples for name, loss in losses.items()}
    return SummedLosses(sums, len(seeds))


class _SeededSampler:
    """Calls torchvision's sampler of positives and negatives on one image at a time, under that image's seed."""

    def __init__(self, sampler: Any, seeds: Sequence[int], stage: str) -> None:
        self._sampler = sampler
        self._seeds = [address(seed, stage) for seed in seeds]
        self.full_samples = 0.0

    def __call__(self, labels: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        positives = []
        negatives = []
        with torch.random.fork_rng(devices=[]):
            for image_labels, seed in zip(labels, self._seeds, strict=True):
                torch.default_generator.manual_seed(seed)
                (positive,), (negative,) = self._sampler([image_labels.cpu()])
                self.full_samples += int(positive.sum() + negative.sum()) / self._sampler.batch_size_per_image
                positives.append(positive.to(image_labels.device))
                negatives.append(negative.to(image_labels.device))
        return positives, negatives


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that every call returns the result of the first."""
    results: list[Any] = []

    def first_result(*arguments: Any) -> Any:
        if not results:
            results.append(function(*arguments))
        return results[0]

    return first_result


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object's attribute another value for now. It may be a method of the object's class."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
