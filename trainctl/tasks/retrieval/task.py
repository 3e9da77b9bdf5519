"""The task of ranking images for a text, and texts for an image."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainctl.core.batch import Batch, rows
from trainctl.core.info import DataInfo
from trainctl.core.outputs import OutputSpec
from trainctl.core.task import Loss, Passes, Task
from trainctl.data.captions.dataset import Candidates
from trainctl.distributed.shards import is_sharded
from trainctl.models.vilt.backbone import Tokens
from trainctl.tasks.retrieval.gallery import Gallery
from trainctl.utils.errors import InputError
from trainctl.utils.messages import human_time, log

_PROGRESS_SECONDS = 30
_TEXT_KEYS = ("input_ids", "attention_mask")


class Retrieval(Task):
    """Image-text retrieval. The loss is the cross-entropy of an image's true caption among false ones.

    Evaluation scores every image of a split against every caption. An image is scored by the rank that gets its first
    sample, so the engine's sharding spreads the images over the ranks, each once.

    Args:
        model: A `ViltForRetrieval`.
    """

    monitor = ("val/recall_ir1_plus_tr1", "max")
    loss_decomposes = True
    takes_bare_inputs = True
    measures_samples_apart = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        if not hasattr(model, "score"):
            raise InputError(f"task=retrieval needs model=vilt_retrieval, not a {type(model).__name__}.")
        self._sources: dict[str, Callable[[], Candidates]] = {}
        self._ranking: _SplitRanking | None = None
        self._autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    def setup(self, info: DataInfo, outputs: Any) -> None:
        if any(map(is_sharded, self.parameters())):
            raise InputError("task=retrieval gives each rank other images to score, so it needs strategy=ddp.")

    def precompute(self, passes: Passes) -> None:
        """Note which samples each split has. Its candidates are listed when it is evaluated."""
        datasets = passes.data.datasets
        self._sources = {split: partial(datasets[split].candidates, used) for split, used in passes.used.items()}
        if passes.data.evaluates_train:  # its recall could take weeks
            self._sources.pop("train", None)

    def networks(self) -> list[nn.Module]:
        return [self.model.get_submodule("backbone")]  # training calls `score`, not `forward`

    def forward(self, batch: Batch) -> Tensor:
        """Score each image with its caption and, unless the batch has no second part, with its false captions.

        Returns:
            Scores of shape (batch, 1 + false captions), with the true caption's first.
        """
        inputs, extras = batch
        if extras is None:
            return self.model(**inputs)
        if not isinstance(extras, Mapping) or "false_captions" not in extras:
            raise InputError("task=retrieval needs images with their captions, as from data=captions.")
        if not self.training:
            self._autocast = _current_autocast(inputs["input_ids"].device)  # for `measure`, which runs outside it
        model: Any = self.model
        ids, mask = (_with_first(inputs[name], extras["false_captions"][name]) for name in _TEXT_KEYS)
        captions = ids.shape[1]
        image = model.backbone.embed_image(inputs["pixel_values"], inputs.get("pixel_mask"))
        repeated = Tokens(*(part[:, None].expand(-1, captions, *part.shape[1:]).flatten(0, 1) for part in image))
        text = model.backbone.embed_text(ids.flatten(0, 1), mask.flatten(0, 1))
        return model.score(text, repeated).view(-1, captions)

    def loss(self, outputs: Tensor, batch: Batch) -> Loss:
        """An image that has every caption of its split has no false one, and does not count."""
        counted = batch[1]["has_false"]
        return Loss(-(outputs.float().log_softmax(1)[:, 0] * counted).sum(), counted.sum())

    def metrics(self) -> dict[str, Any]:
        from trainctl.tasks.retrieval.recall import Recall  # `predict` needs no torchmetrics

        self._ranking = None  # an evaluation begins, with other weights or another split
        return {"recall": Recall()}

    def measure(self, outputs: Tensor, batch: Batch, metrics: Mapping[str, Any]) -> None:
        """Score the images whose first samples are in the batch against all the captions of their split."""
        inputs, extras = batch
        split = extras["split"][0]
        if split not in self._sources:  # as in a trial, before `precompute`
            return
        with self._autocast():
            if self._ranking is None:
                self._ranking = _SplitRanking(self.model, split, self._sources[split](), outputs.device)
            for row, position in enumerate(extras["position"]):
                self._ranking.add(position, rows(inputs, row, row + 1), metrics["recall"])

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        """Add nothing, but free the embedded captions, since the evaluation has ended."""
        self._ranking = None
        return {}

    def count_tokens(self, batch: Batch) -> int:
        return int(batch[0]["attention_mask"].sum())

    def predict(self, outputs: Tensor, top_k: int = 1) -> list[dict[str, Any]]:
        """Return each pair's score. It has a meaning only beside other scores: the higher, the better the match."""
        return [{"prediction": score} for score in outputs[:, 0].tolist()]

    def output_spec(self) -> OutputSpec:
        return OutputSpec(ranks=True)


class _SplitRanking:
    """One evaluation of a split on this rank."""

    def __init__(self, model: Any, split: str, candidates: Candidates, device: torch.device) -> None:
        self._model = model
        self._split = split
        self._image_at = candidates.image_at
        self._gallery = Gallery(model, candidates.texts, device)
        self._texts = torch.from_numpy(candidates.caption_texts.copy()).to(device, non_blocking=True)
        self._images = torch.from_numpy(candidates.caption_images.copy()).to(device, non_blocking=True)
        self._started = self._last_logged = time.monotonic()

    def add(self, position: int, inputs: Mapping[str, Tensor], recall: Any) -> None:
        """Update `recall` with the image of the sample at `position`, if that is the image's first sample."""
        image = self._image_at.get(position)
        if image is None:
            return
        embedded = self._model.backbone.embed_image(inputs["pixel_values"], inputs.get("pixel_mask"))
        scores = self._gallery.scores(embedded)
        is_own = self._images == image
        # Another image's caption with the very words of an own one is no rival to it.
        own_counts = torch.zeros_like(scores).index_add_(0, self._texts, is_own.to(scores.dtype))
        recall.update(scores[self._texts], is_own, own_counts[self._texts] == 0)
        self._show_progress(image + 1)

    def _show_progress(self, done: int) -> None:
        """The ranks go through the split together, so this one's latest image tells how far all have come."""
        now = time.monotonic()
        if now - self._last_logged < _PROGRESS_SECONDS:
            return
        self._last_logged = now
        total = len(self._image_at)
        left = human_time((now - self._started) * (total - done) / done)
        log.info(
            f"  {self._split}: {done:,} of {total:,} images scored with {len(self._texts):,} captions, {left} left"
        )


def _with_first(true: Tensor, false: Tensor) -> Tensor:
    """Join tensors of shape (batch, length) and (batch, count, length), padding the shorter with zeros."""
    length = max(true.shape[1], false.shape[2])
    return torch.cat([F.pad(part, (0, length - part.shape[2])) for part in (true[:, None], false)], 1)


def _current_autocast(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Return what makes a context with the mixed precision that is in force now."""
    if not torch.is_autocast_enabled(device.type):
        return nullcontext
    return partial(torch.autocast, device.type, torch.get_autocast_dtype(device.type))
