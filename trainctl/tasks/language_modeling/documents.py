"""Running a causal model on windows that hold several documents, so that none attends to another."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

# Rounding stays far below this share of what context changes, even in 16 bits. A leak is of that change's own size.
_TOLERANCE = 0.05
_WINDOW_OPTIONS = ("sliding_window", "attention_chunk_size", "window_size")


def document_mask(position_ids: torch.Tensor) -> torch.Tensor:
    """Make an additive attention mask, of shape (batch, 1, time, time), from positions that restart at 0."""
    documents = (position_ids == 0).cumsum(1)
    allowed = (documents[:, :, None] == documents[:, None, :]).tril()
    return torch.where(allowed, 0.0, -torch.inf)[:, None]


def each_document_alone(
    logits_of: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor, position_ids: torch.Tensor
) -> torch.Tensor:
    """Give each document a row of its own, which is right for any causal model. It reads the positions on the host.

    Args:
        logits_of: Runs the model on tokens that are padded on the right.
        tokens: The windows, of shape (batch, time).
        position_ids: Each token's position in its document, of the same shape. Padding has 0.

    Returns:
        Logits of shape (batch, time, vocabulary).
    """
    starts = position_ids == 0
    starts[:, 0] = True
    edges = starts.flatten().nonzero()[:, 0].tolist()
    documents = tokens.flatten().tensor_split(edges[1:])
    # Documents of a similar length share a pass, or padding could be most of the work.
    by_length: dict[int, list[int]] = {}
    for index, document in enumerate(documents):
        by_length.setdefault(len(document).bit_length(), []).append(index)
    logits: dict[int, torch.Tensor] = {}
    for indices in by_length.values():
        rows = logits_of(pad_sequence([documents[index] for index in indices], batch_first=True))
        logits |= {index: row[: len(documents[index])] for index, row in zip(indices, rows, strict=True)}
    return torch.cat([logits[index] for index in range(len(documents))]).unflatten(0, tuple(tokens.shape))


def attention_span(model: Any) -> float:
    """Return how many tokens the most local of a Hugging Face model's layers attends to."""
    windows = [getattr(model.config, name, None) for name in _WINDOW_OPTIONS]
    return min((window for window in windows if isinstance(window, int) and window > 0), default=torch.inf)


def agrees(candidate: torch.Tensor, reference: torch.Tensor, in_other_context: torch.Tensor) -> bool:
    """Return whether `candidate` differs from `reference` by far less than another context makes it differ."""
    error = (candidate.float() - reference.float()).nan_to_num(torch.inf).abs().mean()
    return bool(error <= _TOLERANCE * (in_other_context.float() - reference.float()).abs().mean())
