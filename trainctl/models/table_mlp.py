"""A multilayer perceptron for the rows of a table."""

import math

import torch
from torch import nn

from trainctl.core.schema import Count, Fraction, NonNegative, PositiveInt
from trainctl.utils.errors import InputError

_FREQUENCIES = 8  # of each number's embedding
_TINY_ROWS = 1_000
_SMALL_ROWS = 10_000


class TableMLP(nn.Module):
    """An embedding for each category and for each number, and a multilayer perceptron on all of them.

    Args:
        num_classes: The number of outputs.
        num_numbers: How many numbers a row has.
        category_sizes: For each column of categories, how many indices it takes. The first is for an unseen category.
        num_rows: The number of training rows, which the defaults follow, since a small table is soon overfitted.
        width: The size of a hidden layer. None is 128, or 32 for fewer than 1,000 rows.
        depth: The number of hidden layers.
        embedding_size: The size of a category's embedding, and of a number's.
        frequency_scale: The standard deviation of the numbers' starting frequencies. With 0, they have no embedding.
            None is 5, or 0 for fewer than 10,000 rows.
        dropout: The dropout rate after each hidden layer.
    """

    def __init__(
        self,
        num_classes: PositiveInt,
        num_numbers: Count | None = None,
        category_sizes: list[int] | None = None,
        num_rows: PositiveInt = _SMALL_ROWS,
        width: PositiveInt | None = None,
        depth: PositiveInt = 2,
        embedding_size: PositiveInt = 8,
        frequency_scale: NonNegative | None = None,
        dropout: Fraction = 0.2,
    ) -> None:
        super().__init__()
        if not num_numbers and not category_sizes:
            raise InputError("model=table_mlp needs data=table, or 'model.num_numbers' and 'model.category_sizes'.")
        if width is None:
            width = 32 if num_rows < _TINY_ROWS else 128
        if frequency_scale is None:
            frequency_scale = 0 if num_rows < _SMALL_ROWS else 5
        inputs = num_numbers or 0
        self.periodic = None
        if num_numbers and frequency_scale:
            self.periodic = PeriodicEmbedding(num_numbers, embedding_size, frequency_scale)
            inputs += num_numbers * embedding_size
        self.embedding = None
        if category_sizes:
            self.embedding = nn.Embedding(sum(category_sizes), embedding_size)
            nn.init.normal_(self.embedding.weight, std=0.1)  # a rare category should have little effect at first
            inputs += len(category_sizes) * embedding_size
        layers: list[nn.Module] = []
        for size in [inputs, *[width] * (depth - 1)]:
            layers += [nn.Linear(size, width), nn.ReLU(), nn.Dropout(dropout)]
        self.hidden = nn.Sequential(*layers)
        self.head = nn.Linear(width, num_classes)

    def forward(self, numbers: torch.Tensor | None = None, categories: torch.Tensor | None = None) -> torch.Tensor:
        """Compute the outputs for a batch of rows.

        Args:
            numbers: (batch, num_numbers) scaled numbers.
            categories: (batch, len(category_sizes)) indices, numbered through all columns.

        Returns:
            (batch, num_classes) logits or values.
        """
        features = [] if numbers is None else [numbers]
        if self.periodic is not None:
            features.append(self.periodic(numbers))
        if self.embedding is not None:
            features.append(self.embedding(categories).flatten(1))
        return self.head(self.hidden(torch.cat(features, 1)))


class PeriodicEmbedding(nn.Module):
    """Embeds each number by a linear map of cosines with learned frequencies (arXiv 2203.05556).

    It lets a perceptron learn the steps and spikes that decision trees find easily.
    """

    def __init__(self, count: int, size: int, frequency_scale: float) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(frequency_scale * torch.randn(count, _FREQUENCIES, 1))
        self.phases = nn.Parameter(2 * math.pi * torch.rand(count, _FREQUENCIES, 1))
        self.weight = nn.Parameter(torch.zeros(count, size, _FREQUENCIES))  # so that the model starts smooth

    def forward(self, numbers: torch.Tensor) -> torch.Tensor:
        """Map (batch, count) numbers to (batch, count * size) features."""
        angles = 2 * math.pi * self.frequencies * numbers.T[:, None] + self.phases
        return torch.bmm(self.weight, angles.cos()).flatten(0, 1).T
