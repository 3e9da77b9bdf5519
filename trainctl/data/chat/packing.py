"""A batch of dialogues as one row of tokens, with no padding and nothing computed twice.

Sequences that begin alike, as with one system prompt or the two sides of a preference, share the tokens of that
beginning. A causal model gives those tokens the same states in each sequence, so the result is unchanged.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch


class TokenSequence(NamedTuple):
    """Tokens that the model reads from position 0, of shape (length,), and which of them are trained."""

    ids: np.ndarray
    trained: np.ndarray
    side: int = 0
    """1 if it belongs to the rejected side of a preference."""


class ChatSample(NamedTuple):
    """A dialogue or a preference, and a hash of its tokens."""

    sequences: list[TokenSequence]
    key: int


@dataclass(frozen=True)
class PackedBatch:
    """Samples whose sequences are joined into one row of `tokens` tokens.

    Attributes:
        input_ids: The row, of shape (tokens,).
        position_ids: Each token's position in its sequence, of shape (tokens,).
        unpack: Where each sequence's tokens are in the row, of shape (sequences, longest). Padding points at 0.
        repack: Where each token of the row is in `unpack.flatten()`, of shape (tokens,).
        lengths: The number of tokens that the model reads of each sequence.
        segments: The row's parts in order, each as the index of a sequence and the number of first tokens that it
            shares. The part holds the rest of that sequence.
        predictors: The token of the row that predicts each target, of shape (targets,).
        targets: The trained tokens, of shape (targets,).
        target_groups: Twice the index of each target's sample, plus its side, of shape (targets,).
        keys: Each sample's hash, of shape (samples,).
        last_replies: For each sample, the index of the sequence with its last reply (the chosen one, of a preference),
            the length of that reply's prompt, and the start and stop of its `targets`.
    """

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    unpack: torch.Tensor
    repack: torch.Tensor
    lengths: list[int]
    segments: list[list[int]]
    predictors: torch.Tensor
    targets: torch.Tensor
    target_groups: torch.Tensor
    keys: torch.Tensor
    last_replies: list[list[int]]

    def prompts_and_replies(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the tokens before each sample's last reply, and those of that reply."""
        sequences = self.input_ids[self.unpack].tolist()
        targets = self.targets.tolist()
        for sequence, prompt_length, start, stop in self.last_replies:
            yield sequences[sequence][:prompt_length], targets[start:stop]


def pack(samples: list[ChatSample]) -> PackedBatch:
    """Join samples into a batch."""
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    owners = [index for index, sample in enumerate(samples) for _ in sample.sequences]
    inputs = [sequence.ids[:-1] for sequence in sequences]
    unpack, repack, segments = _share_beginnings(inputs)
    longest = unpack.shape[1]
    padded = np.zeros_like(unpack)
    predictors = []
    groups = []
    last_replies: dict[int, list[int]] = {}
    target_count = 0
    for index, (sequence, owner) in enumerate(zip(sequences, owners, strict=True)):
        padded[index, : len(inputs[index])] = inputs[index]
        positions = np.flatnonzero(sequence.trained[1:])
        predictors.append(unpack[index, positions])
        groups.append(np.full(len(positions), 2 * owner + sequence.side))
        target_count += len(positions)
        if not sequence.side:
            prompt_length = int(np.flatnonzero(~sequence.trained)[-1]) + 1
            reply_length = len(sequence.ids) - prompt_length
            last_replies[owner] = [index, prompt_length, target_count - reply_length, target_count]
    return PackedBatch(
        input_ids=torch.from_numpy(padded.ravel()[repack]),
        position_ids=torch.from_numpy(repack % longest),
        unpack=torch.from_numpy(unpack),
        repack=torch.from_numpy(repack),
        lengths=[len(ids) for ids in inputs],
        segments=segments,
        predictors=torch.from_numpy(np.concatenate(predictors)),
        targets=torch.from_numpy(np.concatenate([sequence.ids[sequence.trained] for sequence in sequences])),
        target_groups=torch.from_numpy(np.concatenate(groups)),
        keys=torch.tensor([sample.key for sample in samples]),
        last_replies=list(last_replies.values()),
    )


def _share_beginnings(inputs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, list[list[int]]]:
    """Return `unpack`, `repack` and `segments`. Once sorted, a sequence shares the most with the one before it."""
    longest = max(map(len, inputs))
    unpack = np.zeros((len(inputs), longest), dtype=np.int64)
    repack = []
    segments = []
    count = 0
    previous = None
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        length = len(inputs[index])
        shared = 0
        if previous is not None:
            shared = _shared_length(inputs[previous], inputs[index])
            unpack[index, :shared] = unpack[previous, :shared]
        unpack[index, shared:length] = np.arange(count, count + length - shared)
        repack.append(index * longest + np.arange(shared, length))
        if length > shared:
            segments.append([index, shared])
        count += length - shared
        previous = index
    return unpack, np.concatenate(repack), segments


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
