"""One encoder for text and image tokens.

The layers and their names are those of Hugging Face's `ViltModel`. The pass through them is ours, since theirs has no
place for prompts, no fused attention, a loop over the images, and shuffles the patches even in evaluation.
"""

from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Tokens(NamedTuple):
    """The text's tokens, then the image's class token, then its patches row by row."""

    states: Tensor  # (batch, tokens, width)
    mask: Tensor  # (batch, tokens), false for padding


class Block(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layernorm_before, self.attention = layer.layernorm_before, layer.attention
        self.layernorm_after, self.intermediate, self.output = layer.layernorm_after, layer.intermediate, layer.output

    def forward(self, states: Tensor, mask: Tensor, prefix: Tensor | None = None, only: int | None = None) -> Tensor:
        """The halves of `prefix` go before the keys and the values. `only` is the one position whose result is used."""
        own, normed = self.attention.attention, self.layernorm_before(states)
        keys, values = own.key(normed), own.value(normed)
        if prefix is not None:
            before_keys, before_values = prefix.to(keys.dtype).chunk(2, 1)
            keys, values = torch.cat([before_keys, keys], 1), torch.cat([before_values, values], 1)
            mask = _unmasked_before(mask, before_keys.shape[1])
        if only is not None:
            states, normed = states[:, only : only + 1], normed[:, only : only + 1]
        queries, keys, values = (
            part.unflatten(2, (own.num_attention_heads, -1)).transpose(1, 2)
            for part in (own.query(normed), keys, values)
        )
        dropout = own.dropout.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask[:, None, None], dropout)
        states = states + self.attention.output(mixed.transpose(1, 2).flatten(2), states)
        return self.output(self.intermediate(self.layernorm_after(states)), states)


class Backbone(nn.Module):
    drop_padding = True
    """Whether to close the gaps that padding leaves. It changes the speed, and the result only by rounding."""

    def __init__(self, vilt: Any) -> None:
        super().__init__()
        self.patch_size: int = vilt.config.patch_size
        self._grid_side: int = vilt.config.image_size // self.patch_size
        self.embeddings = vilt.embeddings
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(map(Block, vilt.encoder.layer))})
        self.layernorm = vilt.layernorm

    def embed(self, input_ids: Tensor, attention_mask: Tensor, pixel_values: Tensor, pixel_mask: Tensor) -> Tokens:
        own, side = self.embeddings, self.patch_size
        patches = own.patch_embeddings.projection(pixel_values).flatten(2).transpose(1, 2)
        real = pixel_mask[:, side - 1 :: side, side - 1 :: side] != 0
        positions = own.position_embeddings[0]
        first = (own.cls_token + positions[:1]).expand(patches.shape[0], -1, -1)
        image = own.dropout(torch.cat([first, patches + _grid_positions(positions[1:], self._grid_side, real)], 1))
        kinds = own.token_type_embeddings.weight
        states = torch.cat([own.text_embeddings(input_ids) + kinds[0], image + kinds[1]], 1)
        return Tokens(states, torch.cat([attention_mask != 0, _unmasked_before(real.flatten(1), 1)], 1))

    def forward(
        self, tokens: Tokens, prompts: Tensor | None = None, in_attention: bool = False, first_only: bool = False
    ) -> Tensor:
        """A state for each token, or only for the first. `prompts` has shape (batch, layers, length, width)."""
        (states, mask), places, added = tokens, None, 0
        if self.drop_padding and not (states.is_meta or torch.compiler.is_exporting() or torch.jit.is_tracing()):
            (states, mask), places = _close_gaps(tokens)
        layers: Any = self.encoder["layer"]
        for index, (layer, prompt) in enumerate(zip_longest(layers, () if prompts is None else prompts.unbind(1))):
            if prompt is not None and not in_attention:
                states, mask = torch.cat([prompt, states], 1), _unmasked_before(mask, prompt.shape[1])
                added += prompt.shape[1]
            only = added if first_only and index == len(layers) - 1 else None
            states = layer(states, mask, prompt if in_attention else None, only)
        if not first_only:
            states = states[:, added:] if places is None else _take(states[:, added:], places)
        return self.layernorm(states)


def _close_gaps(tokens: Tokens) -> tuple[Tokens, Tensor]:
    """Each sample's real tokens moved to the front and cut to the longest, and where each token went.

    Reading that length makes a GPU finish what it has queued. It is worth it: a batch of upright and wide photos is
    padded both ways, and a microbatch has the text length of its whole batch.
    """
    kept = _unmasked_before(tokens.mask[:, 1:], 1)  # the first is pooled, even if the text is empty
    places = torch.arange(kept.shape[1], device=kept.device)
    order = (places + len(places) * ~kept).argsort(1)  # with no ties, which devices break differently
    length = int(kept.sum(1).max())
    front = order[:, :length]
    return Tokens(_take(tokens.states, front), tokens.mask.gather(1, front)), order.argsort(1).clamp(max=length - 1)


def _take(states: Tensor, places: Tensor) -> Tensor:
    return states.gather(1, places[..., None].expand(-1, -1, states.shape[2]))


def _unmasked_before(mask: Tensor, count: int) -> Tensor:
    return torch.cat([mask.new_ones(mask.shape[0], count), mask], 1)


def _grid_positions(table: Tensor, side: int, real: Tensor) -> Tensor:
    """The square grid `table`, interpolated to each image's own rows and columns: bilinear, with corners aligned."""

    def weights(inside: Tensor) -> Tensor:
        step = (side - 1) / (inside.sum(1, keepdim=True) - 1).clamp(min=1)
        at = torch.arange(inside.shape[1], device=table.device) * step
        return (1 - (at[..., None] - torch.arange(side, device=table.device)).abs()).clamp(min=0).to(table.dtype)

    rows, columns = weights(real[:, :, 0]), weights(real[:, 0])
    return (rows[:, :, None, :, None] * columns[:, None, :, None, :]).flatten(3).flatten(1, 2) @ table
