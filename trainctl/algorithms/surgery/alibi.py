"""Attention with linear biases, or ALiBi (arXiv 2108.12409).

It is registered with `transformers` as an attention function, so one piece of code serves many architectures.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import nn

from trainctl.algorithms.batches import input_tensors
from trainctl.algorithms.surgery.layers import cannot_undo
from trainctl.core.batch import Batch, columns, map_columns
from trainctl.core.draws import Draws
from trainctl.core.hooks import Algorithm
from trainctl.core.schema import PositiveInt, Range
from trainctl.core.state import State
from trainctl.core.task import IGNORE_INDEX
from trainctl.utils.errors import InputError
from trainctl.utils.extras import require

_ATTENTION = "trainctl_alibi"
_LEARNED_POSITIONS = ("wpe", "position_embeddings")
_ROTARY_POSITIONS = "rotary_emb"


class NoPositions(nn.Module):
    """What stands in for a table of position embeddings."""

    def forward(self, position_ids: torch.Tensor) -> torch.Tensor:
        """Map (batch, length) positions to (batch, length, 1) integer zeros, which change no sum and not its type."""
        return torch.zeros_like(position_ids)[..., None]


class Alibi(Algorithm):
    """ALiBi: position embeddings give way to a penalty on attention that grows linearly with distance.

    It takes Hugging Face text models with learned positions, such as GPT-2 and BERT, or with rotary ones, such as
    Llama. An encoder's penalty is the same in both directions. Paper: Press, Smith and Lewis, ICLR 2022.

    Args:
        max_sequence_length: The most tokens that the model is to accept. None keeps the model's own limit.
        train_sequence_length_scaling: Cut each training sequence into rows of this fraction of the data's length.
            Evaluation keeps whole sequences. Below 1 it needs a label for each token.
        allow_pretrained: Start from weights that were trained without it, although they lose their positions.
    """

    rank = 12

    def __init__(
        self,
        max_sequence_length: PositiveInt | None = None,
        train_sequence_length_scaling: Annotated[float, Range(0, 1, above=True)] = 1.0,
        allow_pretrained: bool = False,
    ) -> None:
        self.max_sequence_length = max_sequence_length
        self.train_sequence_length_scaling = train_sequence_length_scaling
        self.allow_pretrained = allow_pretrained
        self.spoils_pretrained = None if allow_pretrained else "removes the model's position embeddings"
        self.drops_samples = train_sequence_length_scaling < 1  # a row is no longer a sample

    def modify_model(self, model: nn.Module) -> None:
        networks = [network for network in _transformers_in(model) if _is_suitable(network)]
        if not networks:
            raise InputError(
                f"alibi finds no position embeddings to replace in {type(model).__name__}. It needs a Hugging Face "
                "text encoder or decoder, such as BERT, GPT-2 or Llama."
            )
        transformers = require("transformers", "finetune")
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        transformers.AttentionMaskInterface.register(_ATTENTION, _mask)
        for network in networks:
            for name, module in _position_modules(network).items():
                if isinstance(module, nn.Embedding):
                    network.set_submodule(name, NoPositions())
                    self._lengthen_buffers(network.get_submodule(name.rpartition(".")[0]))
                else:
                    module.register_forward_hook(_without_rotation)
            network.config._attn_implementation = _ATTENTION
            if self.max_sequence_length:
                network.config.max_position_embeddings = self.max_sequence_length

    def undo_surgery(self, model: nn.Module) -> None:
        raise cannot_undo("alibi")

    def start(self, state: State) -> None:
        if self.train_sequence_length_scaling == 1:
            return
        key = "algorithm.alibi.train_sequence_length_scaling"
        shape: tuple[int, ...] = getattr(next(iter(input_tensors(state.example)), None), "shape", ())
        if len(shape) != 2 or any(getattr(column, "shape", None) != shape for column in columns(state.example)):
            raise InputError(f"'{key}' cuts sequences apart, so it needs rows of tokens with a label for each.")
        full_length = (state.info.input_shape or shape[1:])[0]
        self._length = int(full_length * self.train_sequence_length_scaling + 1e-9)
        if self._length < 2:
            raise InputError(f"'{key}' leaves fewer than 2 of a sequence's {full_length} tokens. Raise it.")

    def transform_batch(self, state: State, batch: Batch, draws: Draws) -> Batch:
        """Cut the rows at multiples of the training length. What fills up the last piece counts for nothing."""
        if self.train_sequence_length_scaling == 1:
            return batch
        inputs = input_tensors(batch)

        def cut(column: torch.Tensor) -> torch.Tensor:
            filling = 0 if any(column is tensor for tensor in inputs) else IGNORE_INDEX
            return F.pad(column, (0, -column.shape[1] % self._length), value=filling).reshape(-1, self._length)

        return map_columns(cut, batch)

    def _lengthen_buffers(self, embeddings: nn.Module) -> None:
        """Lengthen the default positions and token types that BERT and its kin hold for the longest sequence."""
        for name, buffer in list(embeddings.named_buffers(recurse=False)):
            if name in ("position_ids", "token_type_ids") and self.max_sequence_length:
                # RoBERTa's positions start after its padding index.
                length = self.max_sequence_length + (getattr(embeddings, "padding_idx", None) or 0) + 1
                positions = torch.arange(length, device=buffer.device)[None]
                setattr(embeddings, name, positions if name == "position_ids" else torch.zeros_like(positions))


def slopes(heads: int, device: torch.device) -> torch.Tensor:
    """Return each head's penalty per token of distance.

    For a power of two they fall geometrically to 1/256. Further heads take every other slope of the next power.
    """
    power = 1 << (heads.bit_length() - 1)
    index = torch.arange(heads, device=device)
    steps = torch.where(index < power, index + 1.0, index - power + 0.5)
    return 2 ** (steps * (-8 / power))


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Take tensors of shape (batch, heads, tokens, size), and return one of shape (batch, tokens, heads, size)."""
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise InputError("alibi needs plain softmax attention, and this model's has a cap or sinks.")
    heads = int(query.shape[1])
    if (sharing := heads // int(key.shape[1])) > 1:
        key, value = (tensor.repeat_interleave(sharing, dim=1) for tensor in (key, value))
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    queries = query.shape[2]
    keys = key.shape[2]
    # The queries are the last tokens, after those of a cache. Only a prompt in a preallocated cache comes first.
    first = 0 if is_causal and attention_mask is None and queries > 1 else keys - queries
    distances = (torch.arange(queries, device=query.device) + first)[:, None] - torch.arange(keys, device=query.device)
    bias = (-slopes(heads, query.device)[:, None, None] * distances.abs()).to(query.dtype)[None]
    if attention_mask is None and is_causal:
        attention_mask = distances >= 0
    if attention_mask is not None and attention_mask.dtype is torch.bool:
        bias = torch.where(attention_mask, bias, torch.finfo(bias.dtype).min)
    elif attention_mask is not None:
        bias = bias + attention_mask.to(bias.dtype)
    attended = F.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scaling)
    return attended.transpose(1, 2).contiguous(), None


def _mask(*arguments: Any, **options: Any) -> Any:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    return ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](*arguments, **options)


def _without_rotation(module: nn.Module, inputs: Any, outputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Replace the cosines and sines of rotary embeddings with those of the angle 0."""
    if not isinstance(outputs, tuple):
        raise InputError(f"alibi cannot switch off {type(module).__name__}, which gives no cosines and sines.")
    cosines, sines = outputs
    return torch.ones_like(cosines), torch.zeros_like(sines)


def _transformers_in(module: nn.Module) -> Iterator[Any]:
    """Yield the module if it is a Hugging Face model, and otherwise the outermost ones within it."""
    if hasattr(module, "_supports_attention_backend"):
        yield module
    else:
        for child in module.children():
            yield from _transformers_in(child)


def _is_suitable(network: Any) -> bool:
    """Return whether all of the model's attention is among the tokens of one text, and can be exchanged."""
    config = network.config
    attends_to_more = config.is_encoder_decoder or getattr(config, "add_cross_attention", False) or config.sub_configs
    is_exchangeable = network._supports_attention_backend and network._supports_sdpa
    is_text = network.main_input_name == "input_ids"
    return is_text and is_exchangeable and not attends_to_more and bool(_position_modules(network))


def _position_modules(network: nn.Module) -> dict[str, nn.Module]:
    found = {}
    for name, module in network.named_modules():
        own_name = name.rpartition(".")[2]
        if own_name == _ROTARY_POSITIONS or (own_name in _LEARNED_POSITIONS and type(module) is nn.Embedding):
            found[name] = module
    return found
