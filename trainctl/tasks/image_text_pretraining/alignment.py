"""The cost of moving a text's words onto an image's patches, as in UNITER (arXiv 1909.11740)."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BETA, _ITERATIONS = 0.5, 50


def transport_distance(words: Tensor, patches: Tensor, is_word: Tensor, is_patch: Tensor) -> Tensor:
    """For each sample, at cosine cost and with even weights. 0 for a text without words."""
    with torch.autocast("cuda" if words.is_cuda else "mps" if words.is_mps else "cpu", enabled=False):
        cost = 1 - F.normalize(words.float(), dim=2) @ F.normalize(patches.float(), dim=2).transpose(1, 2)
        return (cost * _plan(cost.detach(), is_word[:, :, None], is_patch[:, None])).sum((1, 2))


def _plan(cost: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """By inexact proximal points (IPOT, arXiv 1802.04307)."""
    plan = (rows & columns).float()
    kernel, unused_rows, unused_columns = (-cost / _BETA).exp(), ~plan.any(2, True), ~plan.any(1, True)
    words, patches = rows.sum(1, keepdim=True), columns.sum(2, keepdim=True)
    across = rows / words.clamp(min=1)
    for _ in range(_ITERATIONS):
        plan = kernel * plan
        down = 1 / (patches * (plan * across).sum(1, keepdim=True) + unused_columns)
        across = 1 / (words * (plan * down).sum(2, keepdim=True) + unused_rows)
        plan = plan * across * down
    return plan
