"""The choice of the turns of a chat that the model reads."""

import sys
from bisect import bisect_left
from functools import cache
from typing import NamedTuple

from trainctl.data.text.codec import TextCodec
from trainctl.data.text.messages import Message, turn
from trainctl.serving.options import MAX_CHAT_TOKENS, MAX_EXCHANGES
from trainctl.utils.errors import InputError

Exchange = tuple[str, str]
"""A user's message and the model's reply."""


class ChatPrompt(NamedTuple):
    """The input for one reply.

    Attributes:
        tokens: The turns that fit, through the chat template.
        left_out: How many of the oldest exchanges do not fit.
        max_new_tokens: The length that was asked for, or less if the model's context ends sooner.
    """

    tokens: list[int]
    left_out: int
    max_new_tokens: int


class ChatWindow:
    """Fits a chat into a model's context by leaving out its oldest exchanges.

    Cutting tokens instead would lose the system prompt, and start the prompt in the middle of a turn.

    Args:
        codec: That of a model that chats.
        context_length: The most tokens that the model can read at once, if it has such a limit.
    """

    def __init__(self, codec: TextCodec, context_length: int | None) -> None:
        self._codec = codec
        self._context_length = context_length or sys.maxsize
        codec.encode("Hello")  # loads the template, so that no request waits for that

    def prompt(self, system: str, history: list[Exchange], message: str, max_new_tokens: int) -> ChatPrompt:
        """Return the prompt with as many of the latest exchanges as leave room for the reply.

        That room is `max_new_tokens`, but at most a quarter of the context. A blank `system` gives no system turn.

        Raises:
            InputError: The message and the system prompt alone are too long.
        """

        @cache
        def tokens_without(left_out: int) -> list[int]:
            return self._codec.encode_dialogue(_turns(system, history[left_out:], message))

        shortest = len(tokens_without(len(history)))
        limit = min(MAX_CHAT_TOKENS, self._context_length - 1)
        if shortest > limit:
            subject = "The message and the system prompt have" if system.strip() else "The message has"
            raise InputError(f"{subject} {shortest:,} tokens with the chat template, and the limit is {limit:,}.")

        reply_room = min(max_new_tokens, self._context_length // 4)
        room = min(limit, self._context_length - reply_room)
        fewest = max(0, len(history) - MAX_EXCHANGES)
        left_out = bisect_left(range(len(history)), True, lo=fewest, key=lambda n: len(tokens_without(n)) <= room)
        tokens = tokens_without(left_out)
        return ChatPrompt(tokens, left_out, min(max_new_tokens, self._context_length - len(tokens)))


def _turns(system: str, history: list[Exchange], message: str) -> list[Message]:
    turns = [turn("system", system)] if system.strip() else []
    for earlier, reply in history:
        turns += [turn("user", earlier), turn("assistant", reply)]
    return [*turns, turn("user", message)]
