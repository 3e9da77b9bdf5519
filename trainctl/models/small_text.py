"""A text classifier that needs nothing downloaded."""

import torch
from torch import nn

from trainctl.core.schema import Fraction, PositiveInt
from trainctl.models.small_cnn import SmallCNN
from trainctl.utils.errors import InputError


class SmallText(nn.Module):
    """Embeddings and one convolution, pooled over the text. Where the data has images too, a `SmallCNN` reads them.

    Args:
        num_classes: The number of outputs.
        vocab_size: The number of tokens.
        in_channels: The images' channels, or None for text alone.
        width: The size of an embedding.
        dropout: The dropout rate on the embeddings and before the head.
        text_pairs: Add an embedding that tells the two texts of a pair apart.
    """

    def __init__(
        self,
        num_classes: PositiveInt,
        vocab_size: PositiveInt | None = None,
        in_channels: PositiveInt | None = None,
        width: PositiveInt = 64,
        dropout: Fraction = 0.3,
        text_pairs: bool = False,
    ) -> None:
        super().__init__()
        if vocab_size is None:
            raise InputError("model=small_text needs data with text, such as data=text_table, or 'model.vocab_size'.")
        self.embedding = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=0.1)  # a rare word should have little effect at first
        self.phrases = nn.Conv1d(width, width, 3, padding=1)
        self.image = SmallCNN(width, in_channels) if in_channels else None
        self.segments = nn.Embedding(2, width) if text_pairs else None
        if self.segments is not None:
            nn.init.normal_(self.segments.weight, std=0.1)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width * (3 if in_channels else 2), num_classes)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Classify a batch of texts.

        Args:
            input_ids: (batch, length) token ids.
            attention_mask: (batch, length), 0 for padding.
            pixel_values: (batch, in_channels, height, width) images, for a model with `in_channels`.
            token_type_ids: (batch, length), 0 for the first text of a pair and 1 for the second.

        Returns:
            (batch, num_classes) logits.
        """
        # Padding is zeroed before and after the convolution, so a text's logits do not depend on its batch.
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).unsqueeze(1)
        embedded = self.embedding(input_ids)
        if self.segments is not None and token_type_ids is not None:
            embedded = embedded + self.segments(token_type_ids)
        words = self.dropout(embedded).transpose(1, 2) * mask
        mean_word = words.sum(2) / mask.sum(2).clamp(min=1)
        strongest_phrase = (self.phrases(words).relu() * mask).amax(2)
        features = [mean_word, strongest_phrase]
        if self.image is not None:
            features.append(self.image(pixel_values).relu())
        return self.head(self.dropout(torch.cat(features, 1)))
