"""One encoder for text and image tokens.

The layers and their names are those of Hugging Face's `ViltModel`. The forward pass is ours, since theirs has no
place for prompts, no fused attention, a loop over the images, and shuffles the patches even in evaluation.
"""

from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainctl.utils.errors import InputError


class Tokens(NamedTuple):
    """The text's tokens, then the image's class token, then its patches row by row."""

    states: Tensor  # (batch, tokens, width)
    mask: Tensor  # (batch, tokens), false for padding


class HiddenPatches(NamedTuple):
    """Patches whose contents a learned token replaces. They keep their positions."""

    mask: Tensor  # (batch, patches), true for those to hide
    token: Tensor  # (width,)


class Block(nn.Module):
    """A pre-norm transformer block, made of the modules of a Hugging Face `ViltLayer`."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layernorm_before = layer.layernorm_before
        self.attention = layer.attention
        self.layernorm_after = layer.layernorm_after
        self.intermediate = layer.intermediate
        self.output = layer.output

    def forward(
        self, states: Tensor, mask: Tensor | None, prefix: Tensor | None = None, only: int | None = None
    ) -> Tensor:
        """Run attention and the MLP.

        Args:
            states: (batch, tokens, width).
            mask: (batch, tokens), false for padding. None means no padding, which allows the fastest kernels.
            prefix: (batch, length, width). Its first half goes before the keys, and its second before the values.
            only: The one position whose result is used, so that no other is computed.

        Returns:
            (batch, tokens, width), or (batch, 1, width) with `only`.
        """
        attention = self.attention.attention
        normed = self.layernorm_before(states)
        keys = attention.key(normed)
        values = attention.value(normed)
        if prefix is not None:
            prefix_keys, prefix_values = prefix.to(keys.dtype).chunk(2, 1)
            keys = torch.cat([prefix_keys, keys], 1)
            values = torch.cat([prefix_values, values], 1)
            mask = None if mask is None else _prepend_unmasked(mask, prefix_keys.shape[1])
        if only is not None:
            states = states[:, only : only + 1]
            normed = normed[:, only : only + 1]
        queries, keys, values = (
            part.unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2)
            for part in (attention.query(normed), keys, values)
        )
        dropout = attention.dropout.p if self.training else 0.0
        key_mask = None if mask is None else mask[:, None, None]
        attended = F.scaled_dot_product_attention(queries, keys, values, key_mask, dropout)
        states = states + self.attention.output(attended.transpose(1, 2).flatten(2), states)
        return self.output(self.intermediate(self.layernorm_after(states)), states)


class Backbone(nn.Module):
    """The embeddings and the encoder of a Hugging Face `ViltModel`, with support for prompts."""

    drop_padding = True
    """Whether to remove padding before the encoder. It changes the speed, and the result only by rounding."""

    def __init__(self, vilt: Any) -> None:
        super().__init__()
        self.patch_size: int = vilt.config.patch_size
        self._grid_side: int = vilt.config.image_size // self.patch_size
        self.embeddings = vilt.embeddings
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(map(Block, vilt.encoder.layer))})
        self.layernorm = vilt.layernorm

    def embed_text(self, input_ids: Tensor, attention_mask: Tensor) -> Tokens:
        """Embed texts, given as (batch, length) token ids and their mask."""
        states = self.embeddings.text_embeddings(input_ids) + self.embeddings.token_type_embeddings.weight[0]
        return Tokens(states, attention_mask != 0)

    def embed_image(
        self, pixel_values: Tensor, pixel_mask: Tensor | None, modality: int = 1, hidden: HiddenPatches | None = None
    ) -> Tokens:
        """Embed images as a class token and their patches.

        Args:
            pixel_values: (batch, channels, height, width).
            pixel_mask: (batch, height, width), 0 for padding. None means no padding.
            modality: The row of the modality embeddings to add. The second image of a pair has its own.
            hidden: The patches to hide, if any.
        """
        if not torch.jit.is_tracing() and min(pixel_values.shape[2:]) < self.patch_size:
            raise InputError(f"'data.image_size' must be at least the model's patch size, {self.patch_size}.")
        embeddings = self.embeddings
        patches = embeddings.patch_embeddings.projection(pixel_values).flatten(2).transpose(1, 2)
        if hidden is not None:
            patches = torch.where(hidden.mask[..., None], hidden.token, patches)
        patch_mask = real_patches(pixel_values, pixel_mask, self.patch_size)
        positions = embeddings.position_embeddings[0]
        class_token = (embeddings.cls_token + positions[:1]).expand(patches.shape[0], -1, -1)
        patches = patches + _grid_positions(positions[1:], self._grid_side, patch_mask)
        states = embeddings.dropout(torch.cat([class_token, patches], 1))
        states = states + embeddings.token_type_embeddings.weight[modality]
        return Tokens(states, _prepend_unmasked(patch_mask.flatten(1), 1))

    def forward(
        self,
        tokens: Tokens,
        prompts: Tensor | None = None,
        in_attention: bool = False,
        first_only: bool = False,
        padded: bool = True,
    ) -> Tensor:
        """Encode the embedded tokens.

        Args:
            tokens: A text's tokens, `joined` with an image's.
            prompts: (batch, layers, length, width) prompts for the first layers.
            in_attention: Use the prompts as extra keys and values, not as extra tokens.
            first_only: Compute the last layer for the first token only.
            padded: False promises that no token is padding.

        Returns:
            (batch, tokens, width) states, or (batch, 1, width) with `first_only`.
        """
        states, mask = tokens
        positions = None  # where each token is once the padding has been removed
        added = 0  # prompt tokens in front of the sequence
        is_traced = states.is_meta or torch.compiler.is_exporting() or torch.jit.is_tracing()
        if padded and self.drop_padding and not is_traced:
            (states, mask), positions = _remove_padding(tokens)
        layers: Any = self.encoder["layer"]
        layer_prompts = () if prompts is None else prompts.unbind(1)
        for index, (layer, prompt) in enumerate(zip_longest(layers, layer_prompts)):
            if prompt is not None and not in_attention:
                states = torch.cat([prompt, states], 1)
                mask = _prepend_unmasked(mask, prompt.shape[1])
                added += prompt.shape[1]
            only = added if first_only and index == len(layers) - 1 else None
            states = layer(states, mask if padded else None, prompt if in_attention else None, only)
        if not first_only:
            states = states[:, added:] if positions is None else _gather_tokens(states[:, added:], positions)
        return self.layernorm(states)


def joined(text: Tokens, image: Tokens) -> Tokens:
    """Return each text and its image as one sequence."""
    return Tokens(torch.cat([text.states, image.states], 1), torch.cat([text.mask, image.mask], 1))


def real_patches(pixel_values: Tensor, pixel_mask: Tensor | None, side: int) -> Tensor:
    """Return a (batch, rows, columns) mask of the patches that hold no padding."""
    pixel_mask = torch.ones_like(pixel_values[:, 0]) if pixel_mask is None else pixel_mask
    return pixel_mask[:, side - 1 :: side, side - 1 :: side] != 0


def without_padding(tokens: Tokens) -> Tokens:
    """Return the real tokens of a batch of one."""
    return _remove_padding(tokens)[0]


def _remove_padding(tokens: Tokens) -> tuple[Tokens, Tensor]:
    """Move each sample's real tokens to the front, and cut the batch to the longest sample.

    Reading that length synchronises with the GPU. It is worth it: a batch of upright and wide photos is padded both
    ways, and a microbatch has the text length of its whole batch.

    Returns:
        The shorter tokens, and the (batch, tokens) position that each original token went to.
    """
    kept = _prepend_unmasked(tokens.mask[:, 1:], 1)  # the first is pooled, even if the text is empty
    positions = torch.arange(kept.shape[1], device=kept.device)
    order = (positions + len(positions) * ~kept).argsort(1)  # with no ties, which devices break differently
    length = int(kept.sum(1).max())
    front = order[:, :length]
    return Tokens(_gather_tokens(tokens.states, front), tokens.mask.gather(1, front)), order.argsort(1).clamp(
        max=length - 1
    )


def _gather_tokens(states: Tensor, positions: Tensor) -> Tensor:
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[2]))


def _prepend_unmasked(mask: Tensor, count: int) -> Tensor:
    return torch.cat([mask.new_ones(mask.shape[0], count), mask], 1)


def _grid_positions(table: Tensor, side: int, patch_mask: Tensor) -> Tensor:
    """Interpolate the square grid of position embeddings to each image's own rows and columns.

    The interpolation is bilinear, with corners aligned.

    Args:
        table: The (side * side, width) embeddings.
        side: The side of their grid.
        patch_mask: (batch, rows, columns), false for padding.

    Returns:
        (batch, rows * columns, width) embeddings.
    """

    def weights(inside: Tensor) -> Tensor:
        step = (side - 1) / (inside.sum(1, keepdim=True) - 1).clamp(min=1)
        coordinates = torch.arange(inside.shape[1], device=table.device) * step
        distances = (coordinates[..., None] - torch.arange(side, device=table.device)).abs()
        return (1 - distances).clamp(min=0).to(table.dtype)

    rows = weights(patch_mask[:, :, 0])
    columns = weights(patch_mask[:, 0])
    return (rows[:, :, None, :, None] * columns[:, None, :, None, :]).flatten(3).flatten(1, 2) @ table
