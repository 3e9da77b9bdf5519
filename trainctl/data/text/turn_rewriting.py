"""Rewriting a dialogue with only what a chat template renders, so that nothing in it is dropped or refused."""

import json
import re
from collections.abc import Callable
from itertools import groupby

from trainctl.data.text.messages import REASONING, REASONING_KEYS, UNTRAINED, Message, Tools, turn
from trainctl.utils.errors import InputError

MARK = "Zq7MARKq7Z"
"""A text to look for in what a template writes."""
USER = turn("user", "Hello")

_CALL = {"id": "123456789", "type": "function", "function": {"name": MARK, "arguments": {"a": 1}}}
_TOOL = {"name": MARK, "description": "A tool", "parameters": {"type": "object", "properties": {}, "required": []}}
_TAGGED_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


class TurnRewriter:
    """Finds out what a template takes, and writes the rest, such as tools or a system turn, into the text of turns.

    Args:
        render: Applies the template to turns and tools, with or without the generation prompt.
        end_of_turn: The token that the template writes after a reply.

    Attributes:
        drops_reasoning: Whether the template removes all up to `</think>` even from the last reply.
    """

    def __init__(self, render: Callable[[list[Message], Tools, bool], str], end_of_turn: str) -> None:
        self._render = render
        self._end_of_turn = end_of_turn
        calling = turn("assistant", "") | {"tool_calls": [_CALL]}
        other_call = turn("assistant", "") | {"tool_calls": [_CALL | {"function": {"name": "f", "arguments": {}}}]}
        result = turn("tool", MARK) | {"name": "f", "tool_call_id": _CALL["id"]}
        reply = turn("assistant", "Hi")
        self._takes_system = self._shows_mark([turn("system", MARK), USER])
        self._takes_tools = self._shows_mark([USER], [{"type": "function", "function": _TOOL}])
        self._takes_calls = self._shows_mark([USER, calling])
        self._takes_results = self._shows_mark([USER, other_call, result])
        self._takes_any_order = self._shows_mark([turn("user", MARK), USER])
        self._reasoning_keys = [key for key in REASONING_KEYS if self._shows_mark([USER, reply | {key: MARK}])]
        self.drops_reasoning = not self._shows_mark([USER, turn("assistant", f"<think>{MARK}</think>Hi")])

    def rewrite(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Return the turns and the tools to give to the template."""
        messages = [self._rewrite_turn(message) for message in messages]
        system = [messages.pop(0)] if messages and messages[0]["role"] == "system" else []
        if not self._takes_any_order:
            messages = _alternating(messages)
        if tools and not self._takes_tools:
            described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            system = [_joined([*system, turn("system", f"You can call these tools:\n{described}")])]
            tools = None
        if system and messages and not self._takes_system:
            return [_joined([*system, messages[0]]), *messages[1:]], tools
        return system + messages, tools

    def without_end(self, reply: str) -> str:
        """Remove an end token that a reply has already, since the template adds it."""
        stripped = reply.rstrip()
        return stripped.removesuffix(self._end_of_turn) if stripped.endswith(self._end_of_turn) else reply

    def _rewrite_turn(self, message: Message) -> Message:
        content = message["content"]
        if message["role"] == "tool" and not self._takes_results:
            return turn("user", f"<tool_response>\n{content}\n</tool_response>")
        if message["role"] != "assistant":
            return message
        message = message | {"content": self.without_end(content)}
        if "tool_calls" in message and not self._takes_calls:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls")]
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            message["content"] = "\n".join(filter(None, parts))
        self._place_reasoning(message)
        return message

    def _place_reasoning(self, message: Message) -> None:
        """Put a reply's reasoning under the template's key for it, or else between tags at the start of its text."""
        reasoning = message.pop(REASONING, None)
        tagged = _TAGGED_REASONING.match(message["content"])
        if tagged and self._reasoning_keys:
            message[self._reasoning_keys[0]] = tagged[1].strip("\n")
            message["content"] = tagged[2]
        elif reasoning and self._reasoning_keys:
            message[self._reasoning_keys[0]] = reasoning
        elif reasoning and not tagged:
            message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"

    def _shows_mark(self, messages: list[Message], tools: Tools = None) -> bool:
        try:
            return MARK in self._render(messages, tools, messages[-1]["role"] != "assistant")
        except InputError:
            return False


def _alternating(messages: list[Message]) -> list[Message]:
    """Join the turns that one side takes in a row, and let the user begin."""
    result = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        turns = list(group)
        is_text = role != "tool" and not any("tool_calls" in message for message in turns[:-1])
        result += [_joined(turns)] if is_text else turns
    if result and result[0]["role"] == "assistant":
        return [turn("user", ""), result[0] | {UNTRAINED: True}, *result[1:]]
    return result


def _joined(turns: list[Message]) -> Message:
    """Return the last turn, with the texts of the others before its own. It is trained only if all of them are."""
    joined = turns[-1] | {"content": "\n\n".join(filter(None, (message["content"] for message in turns)))}
    return joined | {UNTRAINED: True} if any(message.get(UNTRAINED) for message in turns) else joined
