"""Datasets for a language model, cut from cached tokens. A sample is `(tokens, targets)`, each of shape (length,)."""

from array import array
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from trainctl.core.task import IGNORE_INDEX
from trainctl.data.text.token_cache import CachedTokens
from trainctl.utils.text import plural

Sample = tuple[torch.Tensor, ...]


class PackedDataset(Dataset[Sample]):
    """Windows over tokens `start` to `stop`, in which each token but a document's first is a target once.

    A document that fits a window is never cut, and several may share one. A window reads up to `context` tokens of its
    first document before its first target.
    """

    def __init__(self, tokens: CachedTokens, start: int, stop: int, length: int, context: int = 0) -> None:
        self._tokens = tokens
        self._context = context
        self._size = stop - start
        ends = tokens.document_ends
        self._edges = np.concatenate([[start], ends[(ends > start) & (ends < stop)], [stop]]).astype(np.int64)
        # Windows are measured in targets, of which a document has one fewer than tokens.
        self._targets_before = np.concatenate([[0], np.cumsum(np.maximum(np.diff(self._edges) - 1, 0))])
        self._windows = _window_edges(self._targets_before, length)
        self.has_documents = len(self._edges) > 2

    def __len__(self) -> int:
        return len(self._windows) - 1

    def __getitem__(self, index: int) -> Sample:
        """Return one window. If documents may share it, it also has each token's position in its own document."""
        first, stop = self._windows[[index, index + 1]].tolist()
        parts = []
        while first < stop:
            document = int(np.searchsorted(self._targets_before, first, side="right")) - 1
            skipped = first - self._targets_before[document]
            count = min(stop, self._targets_before[document + 1]) - first
            context = min(skipped, self._context)
            start = self._edges[document] + skipped
            parts.append(_make_sample(self._tokens.ids[start - context : start + count + 1], context))
            first += count
        if not self.has_documents:
            return parts[0]
        positions = torch.cat([torch.arange(len(ids)) for ids, _ in parts])
        return *map(torch.cat, zip(*parts, strict=True)), positions

    def report(self) -> str:
        return f"{self._size:,} tokens in {plural(len(self), 'window')}"


def _window_edges(targets_before: np.ndarray, length: int) -> np.ndarray:
    """Divide the targets into windows of at most `length`, and cut only those documents that are longer than that."""
    total = int(targets_before[-1])
    if len(targets_before) == 2:
        return np.append(np.arange(0, total, length), total)
    edges = array("q", [0])
    while edges[-1] + length < total:
        stop = edges[-1] + length
        document = int(targets_before.searchsorted(stop, side="right")) - 1
        start, end = targets_before[document : document + 2].tolist()
        edges.append(start if end - start <= length else stop)
    return np.append(np.array(edges), total) if total else np.array(edges)


class PromptResponseDataset(Dataset[Sample]):
    """Prompts with their responses, of which only the responses are targets."""

    def __init__(self, tokens: CachedTokens, indices: np.ndarray, length: int, start_ids: list[int]) -> None:
        assert tokens.pairs is not None
        self._tokens = tokens
        self._spans = np.asarray(tokens.pairs[indices])
        self._length = length
        self._start_ids = start_ids

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Sample:
        """Return one pair.

        If it is too long, its prompt is truncated on the left, down to half of the length, and then its response on
        the right. It keeps its start tokens.
        """
        start, response_start, stop = self._spans[index].tolist()
        min_prompt_length = max(1, self._length // 2)
        opening = self._tokens.ids[start : start + len(self._start_ids)]
        start = max(start, min(stop - self._length - 1, response_start - min_prompt_length))
        stop = min(stop, start + self._length + 1)
        ids = np.array(self._tokens.ids[start:stop])
        if opening.tolist() == self._start_ids and len(opening) <= response_start - start:
            ids[: len(opening)] = opening
        return _make_sample(ids, context=max(0, response_start - start - 1))

    @property
    def too_long(self) -> int:
        """The number of pairs that are truncated."""
        return int((self._spans[:, 2] - self._spans[:, 0] > self._length + 1).sum())

    def report(self) -> str:
        prompts, responses = np.diff(self._spans).sum(0).tolist()
        return f"{plural(len(self), 'pair')}, with {prompts:,} tokens in prompts and {responses:,} in responses"


def collate(samples: list[Sample], pad: int) -> Any:
    """Pad the samples on the right to the longest, with the token id `pad`.

    Returns:
        A dict of `input_ids` and `attention_mask`, and the targets. Each has the shape (batch, length). Where
        documents share a window, the dict also has `position_ids`, which start from 0 for each.
    """
    tokens, targets, *positions = map(list, zip(*samples, strict=True))
    mask = pad_sequence([torch.ones_like(ids) for ids in tokens], batch_first=True)
    inputs = {"input_ids": pad_sequence(tokens, batch_first=True, padding_value=pad), "attention_mask": mask}
    if positions:
        inputs["position_ids"] = pad_sequence(positions[0], batch_first=True)
    return inputs, pad_sequence(targets, batch_first=True, padding_value=IGNORE_INDEX)


def _make_sample(ids: np.ndarray, context: int) -> Sample:
    """Return the inputs and their next-token targets, of which the first `context` are ignored."""
    tokens = torch.from_numpy(ids.astype(np.int64))
    targets = tokens[1:].clone()
    targets[:context] = IGNORE_INDEX
    return tokens[:-1], targets
