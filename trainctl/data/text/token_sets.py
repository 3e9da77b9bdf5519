"""Datasets for a language model, cut from cached tokens. A sample is `(tokens, targets)`, each of shape (length,)."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from trainctl.core.task import IGNORE_INDEX
from trainctl.data.text.token_cache import CachedTokens

Sample = tuple[torch.Tensor, torch.Tensor]


class PackedDataset(Dataset[Sample]):
    """Windows over tokens `start` to `stop`, in which each token but the first is a target once.

    A window reads `context` tokens before its first target. The last one may be short.
    """

    def __init__(self, tokens: CachedTokens, start: int, stop: int, length: int, context: int = 0) -> None:
        self._tokens = tokens
        self._start = start
        self._stop = stop
        self._length = length
        self._context = context

    def __len__(self) -> int:
        return max(0, math.ceil((self._stop - self._start - 1) / self._length))

    def __getitem__(self, index: int) -> Sample:
        window_start = self._start + index * self._length
        context_start = max(self._start, window_start - self._context)
        stop = min(self._stop, window_start + self._length + 1)
        return _make_sample(self._tokens.ids[context_start:stop], context=window_start - context_start)

    def report(self) -> str:
        return f"{self._stop - self._start:,} tokens in {len(self):,} windows"


class PromptResponseDataset(Dataset[Sample]):
    """Prompts with their responses, of which only the responses are targets."""

    def __init__(self, tokens: CachedTokens, indices: np.ndarray, length: int) -> None:
        assert tokens.pairs is not None
        self._tokens = tokens
        self._spans = np.asarray(tokens.pairs[indices])
        self._length = length

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Sample:
        """Return one pair.

        If it is too long, its prompt is truncated on the left, down to half of the length, and then its response on
        the right.
        """
        start, response_start, stop = self._spans[index].tolist()
        min_prompt_length = max(1, self._length // 2)
        start = max(start, min(stop - self._length - 1, response_start - min_prompt_length))
        stop = min(stop, start + self._length + 1)
        return _make_sample(self._tokens.ids[start:stop], context=max(0, response_start - start - 1))

    @property
    def too_long(self) -> int:
        """The number of pairs that are truncated."""
        return int((self._spans[:, 2] - self._spans[:, 0] > self._length + 1).sum())

    def report(self) -> str:
        prompts, responses = np.diff(self._spans).sum(0).tolist()
        return f"{len(self):,} pairs, with {prompts:,} tokens in prompts and {responses:,} in responses"


def collate(samples: list[Sample], pad: int) -> Any:
    """Pad the samples on the right to the longest, with the token id `pad`.

    Returns:
        A dict of `input_ids` and `attention_mask`, and the targets. Each has the shape (batch, length).
    """
    tokens, targets = map(list, zip(*samples, strict=True))
    mask = pad_sequence([torch.ones_like(ids) for ids in tokens], batch_first=True)
    inputs = {"input_ids": pad_sequence(tokens, batch_first=True, padding_value=pad), "attention_mask": mask}
    return inputs, pad_sequence(targets, batch_first=True, padding_value=IGNORE_INDEX)


def _make_sample(ids: np.ndarray, context: int) -> Sample:
    """Return the inputs and their next-token targets, of which the first `context` are ignored."""
    tokens = torch.from_numpy(ids.astype(np.int64))
    targets = tokens[1:].clone()
    targets[:context] = IGNORE_INDEX
    return tokens[:-1], targets
