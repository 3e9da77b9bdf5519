"""Samples for a language model, cut from cached tokens. A sample is its tokens and the target after each."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from trainctl.data.text.token_cache import Tokens

IGNORED = -100
Sample = tuple[torch.Tensor, torch.Tensor]


class Packed(Dataset[Sample]):
    """Windows over tokens `start` to `stop`, in which each token but the first is a target once.

    A window reads `context` tokens before its first target. The last one may be short.
    """

    def __init__(self, tokens: Tokens, start: int, stop: int, length: int, context: int = 0) -> None:
        self._tokens, self._start, self._stop, self._length, self._context = tokens, start, stop, length, context

    def __len__(self) -> int:
        return max(0, -((self._start + 1 - self._stop) // self._length))

    def __getitem__(self, index: int) -> Sample:
        first = self._start + index * self._length
        read = max(self._start, first - self._context)
        return _shifted(self._tokens.ids[read : min(self._stop, first + self._length + 1)], first - read)

    def report(self) -> str:
        return f"{self._stop - self._start:,} tokens in {len(self):,} windows"


class Pairs(Dataset[Sample]):
    """Prompts with their responses, of which only the responses are targets."""

    def __init__(self, tokens: Tokens, chosen: np.ndarray, length: int) -> None:
        assert tokens.pairs is not None
        self._tokens, self._spans, self._length = tokens, np.asarray(tokens.pairs[chosen]), length

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Sample:
        """One that is too long loses the start of its prompt, down to half of the length, and then its own end."""
        start, response, stop = self._spans[index].tolist()
        start = max(start, min(stop - self._length - 1, response - max(1, self._length // 2)))
        return _shifted(self._tokens.ids[start : min(stop, start + self._length + 1)], max(0, response - start - 1))

    @property
    def too_long(self) -> int:
        return int((self._spans[:, 2] - self._spans[:, 0] > self._length + 1).sum())

    def report(self) -> str:
        prompts, responses = np.diff(self._spans).sum(0).tolist()
        return f"{len(self):,} pairs, with {prompts:,} tokens in prompts and {responses:,} in responses"


def collate(samples: list[Sample], pad: int) -> Any:
    """Padded on the right, to the longest."""
    tokens, targets = map(list, zip(*samples, strict=True))
    mask = pad_sequence([torch.ones_like(each) for each in tokens], batch_first=True)
    inputs = {"input_ids": pad_sequence(tokens, batch_first=True, padding_value=pad), "attention_mask": mask}
    return inputs, pad_sequence(targets, batch_first=True, padding_value=IGNORED)


def _shifted(ids: np.ndarray, unscored: int) -> Sample:
    tokens = torch.from_numpy(ids.astype(np.int64))
    targets = tokens[1:].clone()
    targets[:unscored] = IGNORED
    return tokens[:-1], targets
