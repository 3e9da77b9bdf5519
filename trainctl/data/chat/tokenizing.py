"""Tokenizing a chat file into the disk cache, and reading its samples back."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from trainctl.data.chat.packing import ChatSample, TokenSequence
from trainctl.data.io.hashing import hash_bytes, hash_text
from trainctl.data.text.cache_entry import CacheEntry, batched, digest_of, entry_name, token_dtype
from trainctl.data.text.chat_template import ChatTemplate, Rendered, trained_tokens
from trainctl.data.text.dialogues import Dialogue, DialogueLayout, located, read_dialogues
from trainctl.data.text.lm_tokenizer import backend_of
from trainctl.data.text.messages import UNTRAINED, Message
from trainctl.utils.errors import InputError
from trainctl.utils.text import plural

MAX_ROW_CHARACTERS = 2_000_000

_VERSION = 2  # of the files and of how a dialogue becomes tokens
# The bits of each token's flags
_TRAINED = 1
_STARTS_SEQUENCE = 2
_REJECTED = 4
_NO_REPLY = "no reply to learn"


@dataclass(frozen=True)
class Rules:
    """All that decides a file's tokens.

    Attributes:
        tokenizer: The result of `lm_tokenizer`.
        layout: How to read the file.
        length: The most tokens of a sequence.
        preferences: Whether each row is a pair of replies.
        strict: Whether the file must have the columns that `layout` names.
    """

    tokenizer: Mapping[str, Any]
    layout: DialogueLayout
    length: int
    preferences: bool
    strict: bool = True


class CachedDialogues(CacheEntry):
    """One chat file in the cache.

    Its metadata has the rows that are `cut` and, by reason, those `left_out`, each as a count and the place of the
    first. It also has the columns that are `unread`, and the length of the `longest` sequence.
    """

    @cached_property
    def flags(self) -> np.ndarray:
        return np.memmap(self.folder / "flags.bin", np.uint8, "r")

    @cached_property
    def samples(self) -> np.ndarray:
        """A record for each sample: its `row` in the file, its tokens' `start`, `stop` and `trained`, and its `key`."""
        names = ("row", "start", "stop", "trained", "key")
        return np.fromfile(self.folder / "samples.bin", [(name, "<i8") for name in names])

    def sample(self, index: int) -> ChatSample:
        _, start, stop, _, key = self.samples[index].tolist()
        ids = np.array(self.ids[start:stop], dtype=np.int64)
        flags = np.array(self.flags[start:stop])
        edges = np.flatnonzero(flags & _STARTS_SEQUENCE)[1:]
        sequences = [
            TokenSequence(part, (part_flags & _TRAINED) > 0, side=1 if part_flags[0] & _REJECTED else 0)
            for part, part_flags in zip(np.split(ids, edges), np.split(flags, edges), strict=True)
        ]
        return ChatSample(sequences, key)


def load_or_tokenize(path: Path, key: str, rules: Rules) -> CachedDialogues:
    """Return a file's samples from the cache, tokenizing it first if they are not there. `key` names its option."""
    if not path.is_file():
        raise InputError(f"'{key}': {path} {'is a folder. Name one file' if path.is_dir() else 'does not exist'}.")
    tokenizer = {name: value for name, value in rules.tokenizer.items() if name != "name"}
    name = entry_name([path], key, ["chat", _VERSION, asdict(replace(rules, tokenizer=tokenizer))])
    return CachedDialogues.load_or_write(name, path, partial(_write, path, rules))


class _LeftOut(Exception):
    """A row that is well formed, but that nothing can be learnt from. The message says why."""


class _Tally:
    """Counts rows by a reason, and remembers where the first of each is, without the file's name."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, reason: str, dialogue: Dialogue) -> None:
        self._counts[reason] += 1
        self._first.setdefault(reason, dialogue.place.rpartition(", ")[2])

    def as_dict(self) -> dict[str, tuple[int, str]]:
        return {reason: (count, self._first[reason]) for reason, count in self._counts.items()}


def _write(path: Path, rules: Rules, folder: Path) -> dict[str, Any]:
    """Tokenize a file into a cache entry in `folder`, and return its metadata."""
    dtype = token_dtype(rules.tokenizer["vocab_size"])
    left_out = _Tally()
    cut = _Tally()
    unread: dict[str, None] = {}
    samples = array("q")
    prompt_hashes = array("Q")
    count = 0
    longest = 0
    with (folder / "tokens.bin").open("wb") as tokens_file, (folder / "flags.bin").open("wb") as flags_file:
        for row, dialogue, whole in _tokenized(path, rules, left_out):
            unread |= dict.fromkeys(dialogue.unread)
            try:
                sequences = _truncated(whole, rules)
            except _LeftOut as reason:
                left_out.add(str(reason), dialogue)
                continue
            if any(len(sequence.ids) > rules.length for sequence in whole):
                cut.add("cut", dialogue)
            ids = np.concatenate([sequence.ids for sequence in sequences]).astype(dtype)
            flags = np.concatenate([_flags(sequence) for sequence in sequences])
            tokens_file.write(ids.tobytes())
            flags_file.write(flags.tobytes())
            key = hash_bytes(ids.tobytes() + flags.tobytes()) >> 1  # torch's integers have a sign
            samples.extend([row, count, count + len(ids), int(np.count_nonzero(flags & _TRAINED)), key])
            prompt_hashes.append(hash_text(dialogue.opening()))
            count += len(ids)
            longest = max(longest, *(len(sequence.ids) for sequence in sequences))
    if not count:
        reasons = "".join(
            f" {plural(number, 'row')} left out for having {reason}."
            for reason, (number, _) in left_out.as_dict().items()
        )
        if _NO_REPLY in left_out.as_dict() and not rules.preferences:
            reasons += "\nName the column of replies with data.response_column. For plain text, use +recipe=gpt2_text."
        raise InputError(f"{path} has no rows to learn from.{reasons}")
    np.array(samples, "<i8").tofile(folder / "samples.bin")
    np.array(prompt_hashes, "<u8").tofile(folder / "prompts.bin")
    return {
        "dtype": dtype,
        "digest": digest_of(folder / "tokens.bin", folder / "flags.bin"),
        "longest": longest,
        "cut": cut.as_dict().get("cut"),
        "left_out": left_out.as_dict(),
        "unread": list(unread)[:50],
    }


def _tokenized(path: Path, rules: Rules, left_out: _Tally) -> Iterator[tuple[int, Dialogue, list[TokenSequence]]]:
    """Yield the index of each row that has something to learn, the row, and its sequences at their full length."""
    template = ChatTemplate(rules.tokenizer)
    backend = backend_of(rules.tokenizer)
    render = _preference_texts if rules.preferences else _dialogue_texts
    for batch in batched(enumerate(read_dialogues(path, rules.layout, rules.strict)), 128):
        rendered = []
        for row, dialogue in batch:
            try:
                with located(dialogue.place):
                    _refuse_huge(dialogue)
                    rendered.append((row, dialogue, render(template, dialogue)))
            except _LeftOut as reason:
                left_out.add(str(reason), dialogue)
        tokens = trained_tokens(backend, [text for _, _, sides in rendered for texts in sides for text in texts])
        for row, dialogue, sides in rendered:
            sequences = [TokenSequence(*next(tokens), side) for side, texts in enumerate(sides) for _ in texts]
            yield row, dialogue, sequences


def _refuse_huge(dialogue: Dialogue) -> None:
    size = sum(len(message["content"]) for message in dialogue.whole() + (dialogue.rejected or []))
    if size > MAX_ROW_CHARACTERS:
        raise InputError(f"the row has {size:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}")


def _dialogue_texts(template: ChatTemplate, dialogue: Dialogue) -> list[list[Rendered]]:
    if dialogue.undesirable:
        raise _LeftOut("the label false")
    messages = [message | {UNTRAINED: True} if _is_empty(message) else message for message in dialogue.whole()]
    texts = template.training_texts(messages, dialogue.tools)
    if not texts:
        raise _LeftOut(_NO_REPLY)
    return [texts]


def _preference_texts(template: ChatTemplate, dialogue: Dialogue) -> list[list[Rendered]]:
    """Render the chosen side, and then the rejected one."""
    if dialogue.chosen is None or dialogue.rejected is None:
        raise InputError(
            "a preference needs 'chosen' and 'rejected'. Name other columns with data.chosen_column and "
            "data.rejected_column. For single replies, use +recipe=chat_sft, or with eval task=chat data=dialogues"
        )
    sides = (dialogue.chosen, dialogue.rejected)
    has_prompt = any(message["role"] != "system" for message in dialogue.messages)
    if not has_prompt and all(side and side[0]["role"] == "assistant" for side in sides):
        raise InputError("the row has no prompt. Name its column with data.prompt_column")
    if any(side and side[0]["role"] != "assistant" for side in sides):
        raise _LeftOut("sides that answer different prompts")
    if any(all(map(_is_empty, side)) for side in sides):
        raise _LeftOut("an empty side")
    prompt = [message | {UNTRAINED: True} for message in dialogue.messages]
    texts = [template.training_texts(prompt + side, dialogue.tools) for side in sides]
    if not all(texts):
        raise _LeftOut(_NO_REPLY)
    if texts[0] == texts[1]:
        raise _LeftOut("equal sides")
    return texts


def _is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _truncated(sequences: list[TokenSequence], rules: Rules) -> list[TokenSequence]:
    """Keep each sequence's beginning, up to the last trained token that fits. A reply that is cut gets no end token."""
    kept = []
    for ids, trained, side in sequences:
        positions = np.flatnonzero(trained[: rules.length])
        if len(positions):
            kept.append(TokenSequence(ids[: positions[-1] + 1], trained[: positions[-1] + 1], side))
    sides = [[sequence.ids.tobytes() for sequence in kept if sequence.side == side] for side in (0, 1)]
    if not sides[0] or (rules.preferences and (not sides[1] or sides[0] == sides[1])):
        raise _LeftOut(f"nothing to learn within data.sequence_length={rules.length}")
    return kept


def _flags(sequence: TokenSequence) -> np.ndarray:
    flags = np.where(sequence.trained, _TRAINED, 0).astype(np.uint8)
    flags[0] |= _STARTS_SEQUENCE | (_REJECTED if sequence.side else 0)
    return flags
