"""Causal attention over a packed row, in which each sequence attends only to itself.

It is registered with `transformers` as an attention function. A forward pass that is given no `packed_batch` gets the
library's own SDPA, so generation is unchanged.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from trainctl.data.chat.packing import PackedBatch
from trainctl.utils.extras import require

Attend = Callable[..., torch.Tensor]

_NAME = "trainctl_packed"
_BLOCK = 128  # queries in one call on the CPU
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")


def use_packed_attention(model: Any) -> bool:
    """Switch a model to packed attention, and return whether it is of a kind that can take that."""
    config = model.config
    if config._attn_implementation not in ("sdpa", _NAME) or not getattr(model, "_supports_attention_backend", False):
        return False
    if getattr(model, "_is_stateful", False):
        return False
    transformers = require("transformers", "finetune")
    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    config._attn_implementation = _NAME
    return True


def use_own_attention(model: Any) -> None:
    """Undo `use_packed_attention`."""
    if model.config._attn_implementation == _NAME:
        model.config._attn_implementation = "sdpa"


def packed_inputs(batch: PackedBatch) -> dict[str, Any]:
    """Return a model's arguments for a packed row. A mask with four dimensions keeps the library from making one."""
    return {
        "input_ids": batch.input_ids[None],
        "position_ids": batch.position_ids[None],
        "attention_mask": batch.input_ids.new_ones((1, 1, 1, 1), dtype=torch.bool),
        "packed_batch": batch,
    }


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    packed_batch: PackedBatch | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Take tensors of shape (1, heads, tokens, size), and return one of shape (1, tokens, heads, size)."""
    if packed_batch is None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if any(options.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("The model's attention is more than a softmax of scaled products.")
    attend = partial(
        F.scaled_dot_product_attention, dropout_p=options.get("dropout", 0.0), scale=options.get("scaling")
    )
    layout = _in_blocks if query.is_cpu and not torch.compiler.is_compiling() else _padded
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return layout(attend, query, key, value, packed_batch)[None], None


def _padded(
    attend: Attend, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, batch: PackedBatch
) -> torch.Tensor:
    """Attend in one call, with a padded row for each sequence. The tensors have the shape (tokens, heads, size)."""
    unpack = batch.unpack
    sequences = [
        tensor.index_select(0, unpack.flatten()).unflatten(0, tuple(unpack.shape)).transpose(1, 2)
        for tensor in (query, key, value)
    ]
    shares_heads = query.shape[1] != key.shape[1]
    if shares_heads and query.dtype is torch.float32 and not query.is_cpu:  # a GPU's fused kernels need 16 bits for it
        sequences[1:] = [tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in sequences[1:]]
        shares_heads = False
    attended = attend(*sequences, is_causal=True, enable_gqa=shares_heads)
    return attended.transpose(1, 2).flatten(0, 1).index_select(0, batch.repack)


def _in_blocks(
    attend: Attend, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, batch: PackedBatch
) -> torch.Tensor:
    """Attend from a block of one sequence's tokens at a time. The tensors have the shape (tokens, heads, size).

    Torch's CPU kernel would also work on padding, on shared tokens again, and on much that the causal mask hides.
    """
    lengths = [batch.lengths[index] for index, _ in batch.segments]
    places = torch.cat([batch.unpack[index, : batch.lengths[index]] for index, _ in batch.segments])
    keys, values = (tensor.index_select(0, places).transpose(0, 1)[None].split(lengths, 2) for tensor in (key, value))
    queries = query.transpose(0, 1)[None].split([batch.lengths[index] - shared for index, shared in batch.segments], 2)
    # Its last rows and columns are the causal mask of any block, so the backward pass keeps no other.
    longest = max(lengths)
    mask = query.new_full((_BLOCK, longest), -torch.inf).triu(longest - _BLOCK + 1)
    attended = []
    for (_, shared), own_queries, own_keys, own_values in zip(batch.segments, queries, keys, values, strict=True):
        seen = shared
        for block in own_queries.tensor_split(-(-own_queries.shape[2] // _BLOCK), 2):
            count = block.shape[2]
            seen += count
            visible = (own_keys[:, :, :seen], own_values[:, :, :seen])
            attended.append(attend(block, *visible, mask[-count:, -seen:], enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(attended)


def _mask(*arguments: Any, **options: Any) -> Any:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    return ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](*arguments, **options)
