"""The optimal transport distance between a text's words and an image's patches, as in UNITER (arXiv 1909.11740)."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BETA = 0.5
_ITERATIONS = 50


def transport_distance(words: Tensor, patches: Tensor, is_word: Tensor, is_patch: Tensor) -> Tensor:
    """Compute each sample's transport distance, with cosine cost and uniform weights.

    Args:
        words: The text's hidden states, of shape (batch, words, hidden).
        patches: The image's hidden states, of shape (batch, patches, hidden).
        is_word: A mask of the real words, of shape (batch, words).
        is_patch: A mask of the real patches, of shape (batch, patches).

    Returns:
        The distances, of shape (batch,). That of a text without words is 0.
    """
    device_type = "cpu"
    if words.is_cuda:
        device_type = "cuda"
    elif words.is_mps:
        device_type = "mps"
    with torch.autocast(device_type, enabled=False):
        cost = 1 - F.normalize(words.float(), dim=2) @ F.normalize(patches.float(), dim=2).transpose(1, 2)
        plan = _transport_plan(cost.detach(), is_word[:, :, None], is_patch[:, None])
        return (cost * plan).sum((1, 2))


def _transport_plan(cost: Tensor, row_mask: Tensor, column_mask: Tensor) -> Tensor:
    """Solve for the plan, of shape (batch, words, patches), by inexact proximal points (IPOT, arXiv 1802.04307)."""
    plan = (row_mask & column_mask).float()
    kernel = (-cost / _BETA).exp()
    # These are added to the denominators below, so that masked rows and columns do not divide by zero.
    unused_rows = ~plan.any(2, keepdim=True)
    unused_columns = ~plan.any(1, keepdim=True)
    word_count = row_mask.sum(1, keepdim=True)
    patch_count = column_mask.sum(2, keepdim=True)
    row_scale = row_mask / word_count.clamp(min=1)
    for _ in range(_ITERATIONS):
        plan = kernel * plan
        column_scale = 1 / (patch_count * (plan * row_scale).sum(1, keepdim=True) + unused_columns)
        row_scale = 1 / (word_count * (plan * column_scale).sum(2, keepdim=True) + unused_rows)
        plan = plan * row_scale * column_scale
    return plan
