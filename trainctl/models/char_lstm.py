"""An LSTM that predicts the next token."""

import torch
from torch import nn

from trainctl.core.schema import Fraction, PositiveInt


class CharLSTM(nn.Module):
    """From tokens (batch, time) and a state to logits (batch, time, vocab_size) and the next state.

    The state has shape (batch, layers, 2, hidden_size). None means zeros.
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
        self.vocab_size, self.embedding_size = vocab_size, embedding_size
        self.hidden_size, self.layers = hidden_size, layers
        self.embedding = nn.Embedding(vocab_size, embedding_size)
        # A module for each layer: the dropout inside cuDNN's stack keeps a generator of its own, which no save has.
        widths = [embedding_size] + [hidden_size] * (layers - 1)
        self.lstms = nn.ModuleList(nn.LSTM(width, hidden_size, batch_first=True) for width in widths)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden_size, vocab_size)

    def forward(self, tokens: torch.Tensor, state: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        features, states = self.embedding(tokens), []
        for index, lstm in enumerate(self.lstms):
            before = None if state is None else state[:, index].transpose(0, 1).to(features.dtype).contiguous().split(1)
            with torch.autocast("cpu", enabled=False):  # oneDNN has no 16-bit LSTM for many processors
                features, after = lstm(features, before)
            features = self.dropout(features)
            states.append(torch.cat(after).transpose(0, 1))
        return self.head(features), torch.stack(states, dim=1)
