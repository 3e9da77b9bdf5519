"""An LSTM that predicts the next token."""

import torch
from torch import nn

from trainctl.core.schema import Fraction, PositiveInt


class CharLSTM(nn.Module):
    """An LSTM over tokens, for `task=recurrent_language_modeling`.

    Args:
        vocab_size: The number of tokens.
        embedding_size: The size of a token's embedding.
        hidden_size: Units in each layer.
        layers: The number of stacked LSTMs.
        dropout: The dropout rate after each layer.
    """

    def __init__(
        self,
        vocab_size: PositiveInt,
        embedding_size: PositiveInt = 64,
        hidden_size: PositiveInt = 256,
        layers: PositiveInt = 2,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.embedding_size = embedding_size
        self.hidden_size = hidden_size
        self.layers = layers
        self.embedding = nn.Embedding(vocab_size, embedding_size)
        # A module for each layer: the dropout inside cuDNN's stack has its own RNG, which no checkpoint holds.
        widths = [embedding_size] + [hidden_size] * (layers - 1)
        self.lstms = nn.ModuleList(nn.LSTM(width, hidden_size, batch_first=True) for width in widths)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden_size, vocab_size)

    def forward(self, tokens: torch.Tensor, state: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Predict the next token at each position.

        Args:
            tokens: (batch, time) token ids.
            state: The (batch, layers, 2, hidden_size) hidden and cell states. None means zeros.

        Returns:
            (batch, time, vocab_size) logits, and the state after the last token.
        """
        features = self.embedding(tokens)
        states = []
        for index, lstm in enumerate(self.lstms):
            initial_state = None
            if state is not None:
                initial_state = state[:, index].transpose(0, 1).to(features.dtype).contiguous().split(1)
            with torch.autocast("cpu", enabled=False):  # oneDNN has no 16-bit LSTM for many processors
                features, final_state = lstm(features, initial_state)
            features = self.dropout(features)
            states.append(torch.cat(final_state).transpose(0, 1))
        return self.head(features), torch.stack(states, dim=1)
