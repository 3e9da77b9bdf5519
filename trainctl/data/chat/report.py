"""What `check` and the start of a run say about a chat file."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.data.chat.packing import ChatSample, TokenSequence
from trainctl.data.chat.tokenizing import CachedDialogues
from trainctl.utils.errors import abridge
from trainctl.utils.text import plural, printable

_SHOWN_CHARACTERS = 600  # of each trained or untrained part


def describe_omissions(metadata: Mapping[str, Any], path: Path, length: int) -> Iterator[str]:
    """Yield a line for the rows that are cut, and one for each reason why rows are left out."""
    if metadata["cut"]:
        count, first = metadata["cut"]
        yield f"{path}: {plural(count, 'row')} cut to data.sequence_length={length} tokens. The first is {first}."
    for reason, (count, first) in metadata["left_out"].items():
        yield f"{path}: {plural(count, 'row')} left out for having {reason}. The first is {first}."


def describe_file(metadata: Mapping[str, Any]) -> Iterator[str]:
    """Yield the counts of rows that are cut or left out, and the columns that are not read."""
    cut = metadata["cut"][0] if metadata["cut"] else 0
    left_out = sum(count for count, _ in metadata["left_out"].values())
    yield f"{plural(cut, 'row')} cut, and {plural(left_out, 'row')} left out with nothing to learn"
    if metadata["unread"]:
        yield f"columns that are not read: {abridge(map(repr, metadata['unread']), 8)}"


def describe_lengths(cached: CachedDialogues, indices: np.ndarray) -> str:
    """Summarise the lengths of some samples."""
    records = cached.samples[indices]
    lengths = records["stop"] - records["start"]
    median, high = np.percentile(lengths, [50, 95])
    return (
        f"{plural(len(lengths), 'row')} with {lengths.sum():,} tokens, {records['trained'].sum():,} of them "
        f"trained. Tokens in a row: median {median:,.0f}, 95th percentile {high:,.0f}, most {lengths.max():,}"
    )


def show_sample(sample: ChatSample, backend: Any, is_preference: bool) -> Iterator[str]:
    """Yield the lines of a sample as the model reads it."""
    yield "The first training sample, with its trained tokens between ⟦ and ⟧:"
    for sequence in sample.sequences:
        if is_preference:
            yield "  rejected:" if sequence.side else "  chosen:"
        for line in _marked(sequence, backend).split("\n"):
            yield f"  | {printable(line)}"


def _marked(sequence: TokenSequence, backend: Any) -> str:
    parts = []
    shown = ""
    stop = 0
    for is_trained, tokens in groupby(sequence.trained.tolist()):
        stop += len(list(tokens))
        # Some tokenizers drop the space that starts a text, so each part is decoded behind those before it.
        whole = backend.decode(sequence.ids[:stop].tolist(), skip_special_tokens=False)
        text = whole[len(shown) :]
        shown = whole
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(parts)
