"""Scoring one image against all the captions of a split."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainctl.models.vilt.backbone import Tokens, without_padding

_TOKENS_PER_PASS = {"cpu": 2048}  # which keeps the activations in the processor's cache
_TOKENS_PER_DEVICE_PASS = 65536


class Gallery:
    """Texts that have been embedded once, and are batched by length so that none is padded.

    It holds for the weights that the model has now.

    Args:
        model: A `ViltForRetrieval`.
        texts: The token ids of each text.
        device: The model's device.
    """

    def __init__(self, model: Any, texts: Sequence[list[int]], device: torch.device) -> None:
        self._model = model
        self._tokens_per_pass = _TOKENS_PER_PASS.get(device.type, _TOKENS_PER_DEVICE_PASS)
        by_length: dict[int, list[int]] = defaultdict(list)
        for index, tokens in enumerate(texts):
            by_length[len(tokens)].append(index)
        self._groups: list[Tokens] = []
        for indices in by_length.values():
            ids = torch.tensor([texts[index] for index in indices]).to(device, non_blocking=True)
            self._groups.append(model.backbone.embed_text(ids, torch.ones_like(ids)))
        grouped_order = torch.tensor([index for indices in by_length.values() for index in indices])
        self._original_order = grouped_order.argsort().to(device, non_blocking=True)

    def scores(self, image: Tokens) -> Tensor:
        """Return the score of each text, of shape (texts,), with one embedded image: a batch of one."""
        image = without_padding(image)
        scores = []
        for group in self._groups:
            pass_size = max(1, self._tokens_per_pass // (group.mask.shape[1] + image.mask.shape[1]))
            for states, mask in zip(group.states.split(pass_size), group.mask.split(pass_size), strict=True):
                repeated = Tokens(image.states.expand(len(mask), -1, -1), image.mask.expand(len(mask), -1))
                scores.append(self._model.score(Tokens(states, mask), repeated, padded=False))
        return torch.cat(scores)[self._original_order]
