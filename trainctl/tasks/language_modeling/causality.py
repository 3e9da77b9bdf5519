"""A check that a language model's output at a position does not depend on the tokens after it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from trainctl.core.batch import Batch
from trainctl.utils.errors import InputError

# Relative to the change at the altered positions. A causal model's earlier logits move only by rounding, if at all.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 3e-2


def require_causal(model: nn.Module, tokens: torch.Tensor, forward: Callable[[Batch], torch.Tensor]) -> None:
    """Alter a sequence from some position on, and refuse the model if its logits before that position change.

    Args:
        model: The language model.
        tokens: A real sample, of shape (1, time).
        forward: Returns the logits of a batch, in evaluation mode.
    """
    time = tokens.shape[1]
    if tokens.is_meta or time < 2:
        return
    other_tokens = (tokens + 1) % max(2, int(tokens.max()) + 1)
    with _without_zero_matrices(model):
        logits = forward((tokens, tokens))
        tolerance = _TOLERANCE if logits.element_size() >= 4 else _HALF_PRECISION_TOLERANCE
        for position in sorted({1, time // 2, time - 1}):
            altered = torch.cat([tokens[:, :position], other_tokens[:, position:]], dim=1)
            change = (forward((altered, altered)).float() - logits.float()).nan_to_num(0, 0, 0).abs()
            if change[:, :position].max() > tolerance * change.max():
                raise InputError(
                    f"{type(model).__name__} is not causal: its output at a position changes with the tokens after "
                    "it, so it would see the answers. Use a decoder, such as GPT-2 or Llama. An encoder such as BERT "
                    "can be made one with model.options.is_decoder=true."
                )


@contextmanager
def _without_zero_matrices(model: nn.Module) -> Iterator[None]:
    """Fill all-zero weight matrices with random values for the duration of the block.

    A layer that is initialised to zero would hide a leak until the first step.
    """
    matrices = [weight.data for weight in model.parameters() if type(weight) is nn.Parameter and weight.ndim > 1]
    zeros = [matrix for matrix in matrices if not matrix[0].any() and not matrix.any()]
    for matrix in zeros:
        matrix.normal_(std=matrix[0].numel() ** -0.5)
    try:
        yield
    finally:
        for matrix in zeros:
            matrix.zero_()
